"""What a programmer in another language gets from /openapi.json."""

import json
import re
import shutil
import subprocess

import pytest

from fairlane._http.descriptions import event_schema
from fairlane._http.openapi import document
from fairlane._http.routes import ROUTES
from tests.project.test_docs import PAGES, ROOT, samples

DOCUMENT = document(ROUTES)
SCHEMAS = DOCUMENT["components"]["schemas"]
OPERATIONS = [each for methods in DOCUMENT["paths"].values() for each in methods.values()]


@pytest.mark.parametrize("schemas", [SCHEMAS, event_schema()["$defs"]], ids=["openapi", "events"])
def test_every_property_has_a_description(schemas):
    bare = [
        f"{title}.{name}"
        for title, schema in schemas.items()
        for name, field in schema["properties"].items()
        if not field.get("description")
    ]
    assert not bare, f"give each of these fields a comment: {bare}"


def test_every_call_and_parameter_has_one_too():
    assert all(each["summary"] for each in OPERATIONS)
    assert all(x["description"] for each in OPERATIONS for x in each["parameters"])


def test_a_description_is_the_comment_beside_or_above_its_field():
    def text(title, name):
        return SCHEMAS[title]["properties"][name]["description"]

    assert text("Lease", "attempt") == "Counts from 1."
    assert text("LeaseRequest", "busy").startswith("For reserved slots")
    assert text("AccountStatus", "weight") == "Its share against its siblings."  # inherited
    assert text("LeaseRequest", "max") == "At most this many leases. By default, 1."


def test_no_field_that_may_be_left_out_looks_required_to_a_generator():
    for title in ("Enqueue", "EventsRequest", "LeaseRequest", "Result", "Throttle", "Lease"):
        assert not [name for name, x in SCHEMAS[title]["properties"].items() if "default" in x]


def manual_requests():
    """Each with its schema: the bodies that curl sends, and the events that stand alone."""
    for page in PAGES:
        for sample in samples(page, "sh"):
            calls = re.findall(
                r"(/v1/\w+)[\s\\]+-d '(\{.*\})'", sample.replace("'\"$token\"'", "t")
            )
            for path, body in calls:
                content = DOCUMENT["paths"][path]["post"]["requestBody"]["content"]
                yield content["application/json"]["schema"]["$ref"].rpartition("/")[2], body
        for sample in samples(page, "json") + samples(page, "jsonl"):
            for event in re.findall(r'^\{"(?:type|account)".*\}$', sample, re.MULTILINE):
                yield "EventsRequest", f'{{"events": [{event}]}}'


@pytest.mark.skipif(
    not (shutil.which("openapi-typescript") and shutil.which("tsc")),
    reason="no `openapi-typescript` and `tsc` on PATH",
)
def test_generated_types_accept_the_manuals_requests(tmp_path):
    requests = list(manual_requests())
    assert {title for title, _ in requests} >= {"EventsRequest", "LeaseRequest", "ResultRequest"}
    (source,) = samples(ROOT / "docs/other-languages.md", "ts")
    for number, (title, body) in enumerate(requests):
        source += f'const request{number}: Schemas["{title}"] = {body};\n'
    source += 'const set: Schemas["AccountStatus"]["settings"] = { weight: 2 };\n'
    for wrong in ('{ account: "a" }', '{ account: "a", function: "f", dely: 1 }'):
        source += (
            f'// @ts-expect-error\n({{ events: [{wrong}] }}) satisfies Schemas["EventsRequest"];\n'
        )
    (tmp_path / "requests.ts").write_text(source)
    (tmp_path / "openapi.json").write_text(json.dumps(DOCUMENT))
    for line in (
        "openapi-typescript openapi.json -o fairlane.d.ts",
        "tsc --strict --noEmit --lib es2022 requests.ts",
    ):
        done = subprocess.run(line.split(), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

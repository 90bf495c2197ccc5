"""Lists the installed Fairlane's public surface, one fact to a line.

An addition only adds lines. `released_surface.txt` is this file's output with the last release
installed, so it uses nothing that the release lacks:

    python tests/project/surface.py > tests/project/released_surface.txt
"""

import inspect
import json
import socket
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import click
import urllib3
from prometheus_client.parser import text_string_to_metric_families

import fairlane
import fairlane.testing


def surface(folder):
    (script,) = entry_points(group="console_scripts", name="fairlane")
    openapi, metrics = _served(folder)
    return {
        *python_names(fairlane),
        *python_names(fairlane.testing),
        *_reports(),
        *commands(script.load()),
        *routes(json.loads(openapi)),
        *_metrics(metrics),
    }


def python_names(module):
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield f"export {path}"
        if callable(value):
            yield from _signature(path, value)
        if inspect.isclass(value):
            yield from _members(path, value)


def _members(path, kind):
    for base in kind.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"export {path} is a {base.__name__}"
    inherited = set(dir(Exception))
    for name in dir(kind):
        if name in ("__enter__", "__aenter__") or not (name.startswith("_") or name in inherited):
            yield f"export {path}.{name}"
            if inspect.isfunction(member := getattr(kind, name)):
                yield from _signature(f"{path}.{name}", member)


def _signature(path, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # an exception that has the built-in constructor
        return
    parameters = [each for each in parameters if each.name != "self"]
    named = [
        each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    ]
    required = [each.name for each in named if each.default is each.empty]
    verb = "await" if inspect.iscoroutinefunction(function) else "call"
    yield f"{verb} {path} requires ({', '.join(required)})"
    for place, each in enumerate(parameters):
        if each not in named:
            yield f"{verb} {path} takes any {each.kind.description}"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{verb} {path} takes {each.name} at {place}"
        if each.kind is not each.POSITIONAL_ONLY:
            default = "" if each.default is each.empty else _shown(each.default)
            yield f"{verb} {path} takes {each.name}={default}"


def _shown(default):
    plain = isinstance(default, str | int | float | tuple | list | None)
    return repr(default) if plain else "..."


def _reports():
    for name, kind in vars(fairlane.reports).items():
        if inspect.isclass(kind) and kind.__module__.startswith(fairlane.reports.__name__):
            members = (each for each in dir(kind) if not each.startswith("_"))
            if not name.startswith("_"):
                yield from (f"export fairlane.reports.{name}.{each}" for each in members)


def commands(group):
    for name, command in group.commands.items():
        required = [each.opts[0] for each in command.params if each.required]
        yield f"command {name} requires ({', '.join(required)})"
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        for place, each in enumerate(arguments):
            yield f"command {name} takes {each.name} at {place}"
        for each in command.params:
            if isinstance(each, click.Option):
                form = "flag" if each.is_flag else "values" if each.multiple else "value"
                default = each.to_info_dict()["default"]
                for flag in each.opts + each.secondary_opts:
                    yield f"command {name} {flag}: {form}, default {_shown(default)}"
            for choice in getattr(each.type, "choices", ()):
                yield f"command {name} {each.opts[0]} may be {choice}"


def routes(document):
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"{route} is served by {operation['tags'][0]}"
            for token in (each for way in operation["security"] for each in way.get("token", ())):
                yield f"{route} accepts the token {token}"
            parameters = operation["parameters"]
            query = {
                "properties": {each["name"]: each["schema"] for each in parameters},
                "required": [each["name"] for each in parameters if each["required"]],
            }
            yield from _fields(f"{route} query", query, schemas, sent=True)
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _fields(f"{route} body", content["schema"], schemas, sent=True)
            for status, reply in operation["responses"].items():
                where = "error" if status == "default" else f"{route} {status}"
                for media, content in reply["content"].items():
                    yield f"{where} is {media}"
                    yield from _fields(f"{where} reply", content.get("schema", {}), schemas)


def _fields(path, schema, schemas, sent=False):
    """Go by a schema's shape, since the names of its classes never reach a client."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]] | schema
    properties = schema.get("properties", {})
    if len(tags := properties.get("type", {}).get("enum", ())) == 1:
        path += f"<{tags[0]}>"
    if "type" in schema:
        yield f"{path}: {schema['type']}"
    if sent and "default" in schema:
        yield f"{path} defaults to {json.dumps(schema['default'])}"
    if sent and "properties" in schema:
        yield f"{path} requires ({', '.join(sorted(schema.get('required', ())))})"
    for value in schema.get("enum", ()):
        yield f"{path} may be {json.dumps(value)}"
    inner = [(f"{path}.{name}", each) for name, each in properties.items()]
    inner += [(path, each) for each in schema.get("anyOf", []) + schema.get("oneOf", [])]
    for key, suffix in (("items", "[]"), ("additionalProperties", "{}")):
        if isinstance(schema.get(key), dict):
            inner.append((path + suffix, schema[key]))
    for name, each in inner:
        if each.keys() <= {"description"}:
            yield f"{name}: any"
        yield from _fields(name, each, schemas, sent)


def _metrics(text):
    for family in text_string_to_metric_families(text):
        if family.name.startswith("fairlane_"):
            yield f"metric {family.name}: {family.type}"
            for sample in family.samples:
                yield from (f"metric {sample.name} has {label}" for label in sample.labels)


def _served(folder):
    """The OpenAPI document and the metrics of `fairlane dev`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    config = Path(folder, "fairlane.toml")
    config.write_text(f'server.url = "{url}"\n')
    line = [sys.executable, "-m", "fairlane", "dev", "--config", config]
    retries = urllib3.Retry(total=300, backoff_factor=0.1, backoff_max=0.2)
    with subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            return [
                urllib3.request("GET", url + path, retries=retries, timeout=30).data.decode()
                for path in ("/openapi.json", "/metrics")
            ]
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*sorted(surface(scratch)), sep="\n")

"""What type checkers make of users' programs. Each checker runs once, over all of them."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.project.test_docs import PAGES, ROOT, samples

pytestmark = pytest.mark.slow

CALLS = Path(__file__).with_name("typed") / "calls.py"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The programs, beside Fairlane as it is installed: checkers cannot follow the checkout."""
    folder = tmp_path_factory.mktemp("types")
    layout = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    for package, source in layout["package-dir"].items():
        ignore = shutil.ignore_patterns("__pycache__", "static")
        shutil.copytree(ROOT / source, folder.joinpath(*package.split(".")), ignore=ignore)
    programs = folder / "programs"
    programs.mkdir()
    shutil.copy(CALLS, programs)
    shutil.copy(ROOT / "examples/reports/app.py", programs)
    for page in PAGES:
        for number, sample in enumerate(samples(page, "python")):
            name = re.sub(r"\W", "_", f"{page.parent.name}_{page.stem}_{number}")
            sample = sample.replace("item.group.", "item.context.")  # only a `then` has a group
            (programs / f"{name}.py").write_text(sample, encoding="utf-8")
    return folder


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    options = ["--follow-imports=silent", "--check-untyped-defs", "--output=json"]
    options += ["--disable-error-code=import-untyped", "--disable-error-code=var-annotated"]
    lines = run(folder, sys.executable, "-m", "mypy", *options, "programs").splitlines()
    errors = (each for each in map(json.loads, lines) if each["severity"] == "error")
    return {(Path(each["file"]).name, each["line"]): each["message"] for each in errors}


def pyright(folder):
    if not shutil.which("pyright"):
        pytest.skip("pyright is not installed")
    text = run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable, "programs")
    errors = (x for x in json.loads(text)["generalDiagnostics"] if x["severity"] == "error")
    return {(Path(x["file"]).name, x["range"]["start"]["line"] + 1): x["message"] for x in errors}


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_wrong_calls_are_refused_and_right_ones_and_the_manual_pass(checker, project):
    lines = dict(enumerate(CALLS.read_text().splitlines(), 1))
    wrong = {(CALLS.name, number) for number, line in lines.items() if "# refused" in line}
    found = checker(project)
    faults = [f"accepted: {lines[number].strip()}" for _, number in sorted(wrong - found.keys())]
    faults += [f"{place}: {found[place]}" for place in sorted(found.keys() - wrong)]
    assert not faults, "\n".join(faults)

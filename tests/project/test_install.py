"""Fairlane as a user installs it, away from the checkout."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.deployment import FULL

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.skipif(not FULL, reason="installs from a package index; set FAIRLANE_FULL=1"),
    pytest.mark.timeout(900),
]


def run(folder, *command):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "FAIRLANE_CONFIG")}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def tracked_paths():
    """Where each committed file of the code folders belongs in an install."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    paths = {}
    for package, folder in sorted(folders["package-dir"].items(), key=lambda each: len(each[1])):
        for name in run(ROOT, "git", "ls-tree", "-r", "--name-only", "HEAD", folder).splitlines():
            paths[name] = Path(*package.split("."), Path(name).relative_to(folder))
    return paths.values()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_of_the_last_commit(tmp_path, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":  # by way of a source archive, which shows that it is complete too
        run(tmp_path, "git", "clone", "--quiet", ROOT, "clone")
        run(tmp_path, sys.executable, "-m", "build", "--outdir", "dist", "clone")
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(tmp_path, sys.executable, "-m", "venv", "venv")
    programs, elsewhere = tmp_path / "venv" / "bin", tmp_path / "elsewhere"
    elsewhere.mkdir()
    run(elsewhere, programs / "pip", "install", "--quiet", "--no-compile", requirement)

    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    assert [path for path in tracked_paths() if not (packages / path).exists()] == []
    noisy, *quiet = json.loads(run(elsewhere, programs / "fairlane", "demo", "--json"))["accounts"]
    assert 0 < max(each["items"] for each in quiet) < noisy["items"]
    assert list(elsewhere.iterdir()) == []

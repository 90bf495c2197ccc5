"""The manual, as written. Its curl and kcat samples run in test_processes.py."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import click
import pytest

from fairlane._cli import main
from fairlane.schemas.config import parse_config
from tests.servers.hosts import Process
from tests.support.running_service import serving, until

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
RECIPES = ROOT / "docs/recipes.md"  # its Python runs in test_recipes.py
PAGES = [README, *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def samples(page, language):
    found = _FENCE.findall(page.read_text(encoding="utf-8"))
    return [text for kind, text in found if kind == language]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def each_page(language=None, but=None):
    pages = [page for page in PAGES if page != but and (not language or samples(page, language))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def parse_command(words):
    """Judge what follows `fairlane` as the command would, without running it."""
    command, context = main, None
    while isinstance(command, click.Group) and words and words[0] in command.commands:
        context = click.Context(command, context)
        command, words = command.commands[words[0]], words[1:]
    assert command is not main, f"no such command: {words}"
    return command.make_context(command.name, list(words), context).params


def flags_of(command):
    own = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    return own.union({"--help"}, *map(flags_of, getattr(command, "commands", {}).values()))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("docs")) as site, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRLANE_CONFIG", str(site.config))
        yield site


def test_the_first_program_does_what_the_readme_and_the_quickstart_say(site, tmp_path):
    producing, app, _ = samples(README, "python")
    (tmp_path / "app.py").write_text(app)
    command = [sys.executable, "-u", "-m", "fairlane", "work", "app:executor"]
    executor = Process(command, tmp_path / "work.log")
    executor.start()
    try:
        for _ in range(2):
            exec(producing, {})
        until(lambda: site.item("acme", "send-email", "welcome-42").get("state") == "completed")
    finally:
        executor.stop()
    (line,) = (line for line in executor.output().splitlines() if "email to" in line)
    assert line in README.read_text(encoding="utf-8")
    assert line in spans(ROOT / "docs/quickstart.md")
    assert "attempts" not in site.run("explain", "acme", "send-email", "welcome-42").stdout


@each_page("python", but=RECIPES)
def test_python_samples_run(page, site):
    site.enqueue("acme", "build-report", page.name)  # or the sample that leases one would wait
    for sample in samples(page, "python"):
        exec(compile(sample, str(page), "exec"), {"__name__": "sample"})
    assert site.report("rejected")["rejected"] == []


@each_page("toml")
def test_toml_samples_are_configurations(page, tmp_path):
    for sample in samples(page, "toml"):
        assert parse_config(tomllib.loads(sample), tmp_path).shards()


@each_page("sh")
def test_shell_samples_give_whole_commands(page):
    script = "\n".join(samples(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"^(?:[^#\n]* )?fairlane ([^>\n]*)", script, re.MULTILINE):
        parse_command(shlex.split(line, comments=True))


@each_page()
def test_named_commands_flags_targets_and_files_exist(page):
    text = "\n".join([*spans(page), *samples(page, "sh")])
    for name, rest in re.findall(r"^fairlane ([a-z][a-z-]*)(.*)", text, re.MULTILINE):
        assert set(re.findall(r"--[a-z-]+", rest)) <= flags_of(main.commands[name]), name + rest
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^(?:\w+=\w+ )?make (\w+)", text, re.MULTILINE)) <= set(targets)
    files = re.findall(r"\b\w+/[\w/]+\.py\b", text)
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_command_reference_has_every_command_and_no_other():
    tables = prose(ROOT / "docs/cli.md").partition("## Limits")[0]
    cells = re.findall(r"^\| (`.*?) \| ", tables, re.MULTILINE)
    usages = [usage for cell in cells for usage in re.findall(r"`([^`]+)`", cell)]
    assert {usage.split()[0] for usage in usages} == set(main.commands)
    for usage in usages:
        assert set(re.findall(r"--[a-z-]+", usage)) <= flags_of(main.commands[usage.split()[0]])


@each_page()
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_lists_every_page_and_the_readme_leads_to_it():
    index = ROOT / "docs/README.md"
    listed = re.findall(r"\]\(([\w-]+\.md)\)", prose(index))
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md") if page != index)
    assert "](docs/README.md)" in prose(README)

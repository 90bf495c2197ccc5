"""The document pipeline: in the testing kit, and through real processes as its README runs it."""

import runpy
import shlex
import shutil
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from tests.project.test_docs import samples
from tests.servers.hosts import Process
from tests.support.running_service import serving, until

EXAMPLE = Path(__file__).parents[2] / "examples" / "documents"


@pytest.fixture
def executor(fairlane_queue, tmp_path):
    (path := tmp_path / "text").write_text("one two\n\nthree\n\nfour five six")
    limit = {"function": "read-page", "throttle": {"limit": 1, "period": 60}}
    producer = fairlane_queue.producer()
    producer.enqueue_many([{"type": "configure", "account": "acme"} | limit])
    producer.enqueue("acme", "document", {"path": str(path)}, id="doc-7")
    return runpy.run_path(EXAMPLE / "app.py")["executor"]


def test_an_approved_document_is_followed_up_a_day_later(fairlane_queue, executor):
    queue, producer = fairlane_queue, fairlane_queue.producer()
    queue.drain(executor, within=timedelta(days=2))
    assert queue.explain("acme", "document", "doc-7").reason == "signal"
    producer.signal("acme", "document", "doc-7", "approved", {"by": "ada"})
    approved_at = queue.now()
    queue.drain(executor, within=timedelta(days=2))
    assert producer.result("acme", "document", "doc-7") == "told ada of 6 words"
    assert queue.now() - approved_at == timedelta(days=1)


def test_with_no_approval_it_expires(fairlane_queue, executor):
    fairlane_queue.drain(executor, within=timedelta(days=4))
    assert fairlane_queue.producer().result("acme", "document", "doc-7") == "expired"


def test_one_cancel_ends_it_and_its_unread_pages(fairlane_queue, executor):
    fairlane_queue.drain(executor)
    fairlane_queue.producer().cancel("acme", "document", "doc-7")
    assert fairlane_queue.drain(executor, within=timedelta(days=9)) == []
    states = sorted(each.state for each in fairlane_queue.items("acme"))
    assert states == ["cancelled"] * 3 + ["completed"]


def test_the_commands_of_its_readme(tmp_path, monkeypatch):
    shutil.copy(EXAMPLE / "app.py", tmp_path)
    (tmp_path / "README.md").write_text("one two\n\nthree")
    monkeypatch.chdir(tmp_path)
    (script,) = samples(EXAMPLE / "README.md", "sh")
    limit, echo, publish, explain, signal, cancel = map(shlex.split, script.splitlines())
    Path(echo[-1]).write_text(echo[1])
    work = [sys.executable, "-m", "fairlane", "work", "app:executor"]
    with serving(tmp_path) as site:

        def run(words, then):
            assert site.run(*words[1:]).exit_code == 0
            until(lambda: then in (None, site.item("acme", "document", "doc-7").get("reason")))

        (worker := Process(work, tmp_path / "work.log")).start()
        try:
            run(limit, None)
            run(publish, "signal")
            shown = site.run(*explain[1:]).stdout
            assert "waits for the signal `approved`" in shown and "fetch" in shown
            run(signal, "sleeping")
            steps = site.item("acme", "document", "doc-7")["steps"]
            assert [step["value"] for step in steps[1:3]] == [[2, 1], {"by": "ada"}]
            run(cancel, "cancelled")
        finally:
            worker.stop()

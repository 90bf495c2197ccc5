"""`fairlane work --reload`."""

import itertools
import sys

from tests.servers.hosts import Process
from tests.support.running_service import serving, until

APP = """
import time
from pathlib import Path

from fairlane import Executor
from words import WORD

executor = Executor()
print("loaded", WORD, flush=True)


@executor.function("say", keep_result=True)
def say(item):
    while item.data and not Path(item.data).exists():
        time.sleep(0.02)
    return WORD
"""


def test_a_saved_file_restarts_the_executor_and_no_job_is_cut(tmp_path):
    words, ids = tmp_path / "words.py", map(str, itertools.count())
    words.write_text("WORD = (")
    (tmp_path / "app.py").write_text(APP)
    with serving(tmp_path) as site:  # which writes its databases into the watched folder
        line = [sys.executable, "-m", "fairlane", "work", "app:executor", "--reload"]
        parent = Process(line, tmp_path / "work.log")

        def result(id):
            return until(lambda: site.item("acme", "say", id)["result"])

        def say():
            site.enqueue("acme", "say", id := next(ids))
            return result(id)

        parent.start()
        try:
            until(lambda: "save to retry" in parent.output())
            assert "SyntaxError" in parent.output()
            words.write_text('WORD = "one"')
            assert say() == "one"

            site.enqueue("acme", "say", "held", data="go")
            until(lambda: site.item("acme", "say", "held")["state"] == "running")
            before = parent.output().count("reloading")
            words.write_text('WORD = "two"')
            until(lambda: parent.output().count("reloading") > before)
            (tmp_path / "go").touch()
            assert result("held") == "one"
            until(lambda: "loaded two" in parent.output())
            assert say() == "two"
        finally:
            parent.stop()
        assert parent.returncode == 0
        assert parent.output().count("loaded two") == 1  # other files restart nothing

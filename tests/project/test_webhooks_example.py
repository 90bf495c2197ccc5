"""The example's handler against its receiver, and the whole example as its README runs it."""

import importlib
import json
import shutil
import sys
import threading
from pathlib import Path

import msgspec

from fairlane.executor.jobs import Job
from fairlane.executor.registration import Handler
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.leases import Lease
from tests.servers import free_port
from tests.support.deployment import Deployment
from tests.support.scripted_service import lease_json

EXAMPLE = Path(__file__).parents[2] / "examples" / "webhooks"


def test_each_answer_gives_its_outcome(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    deliver, produce, receiver = map(importlib.import_module, ["deliver", "produce", "receiver"])

    def attempt(event, account="customer-0"):
        lease = msgspec.json.decode(lease_json(event.id), type=Lease)
        lease.account, lease.data = account, event.data
        result = Job(Handler.of(deliver.deliver), lease).run()
        return result.error, result.delay, result.fatal

    with receiver.Receiver(0, 4) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        events = produce.events(1, 10, server.server_port, "test")
        *_, steady, busy, flaky, gone = (parse_event(json.dumps(each).encode()) for each in events)
        delivered = (None, None, False)
        assert attempt(steady) == delivered
        assert [attempt(busy), attempt(busy)] == [("Retry: HTTP 429", 1, False), delivered]
        assert [attempt(flaky), attempt(flaky)] == [("Retry: HTTP 503", None, False), delivered]
        assert attempt(gone) == ("Fatal: HTTP 410", None, True)
        assert attempt(steady, "another") == ("Fatal: HTTP 401", None, True)
        assert server.done.wait(20)
        server.shutdown()


def test_the_whole_example_prints_what_its_readme_says(tmp_path):
    port = free_port()
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    with Deployment(tmp_path) as site:

        def script(name, *arguments):
            return site.spawn(name, *arguments, program=[sys.executable])

        site.spawn("dev", url=site.url)
        receiver = script("receiver.py", "--port", port, "--expect", 200)
        site.until(receiver.output, "the receiver to listen")
        deliver = script("deliver.py")
        produce = script("produce.py", "--port", port, "--customers", 20, "--events", 10)
        site.until(lambda: not receiver.running(), "the last webhook")
        site.drain()
        deliver.stop()
        produce.stop()
        assert [each.returncode for each in (receiver, deliver, produce)] == [0, 0, 0]
        assert receiver.output().splitlines()[-1] in (EXAMPLE / "README.md").read_text()
        assert [each.error for each in site.admin.dead().dead] == ["Fatal: HTTP 410"] * 20

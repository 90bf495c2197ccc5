"""What an error tracker and a log collector see of items."""

import asyncio
import json
import logging

import pytest

from fairlane import Executor, Fatal, Retry, Snooze
from fairlane.runtime.logs import _JsonFormat, _TextFormat
from tests.executor.support import program
from tests.support.scripted_service import eventually

logger = logging.getLogger("app")


def drain(queue, handler, **fields):
    executor = Executor()
    executor.function("f")(handler)
    queue.producer().enqueue("acme", "f", id="1", **fields)
    queue.drain(executor, within=60)


@pytest.mark.parametrize(
    ("error", "lines"),
    [
        (KeyError(), [("ERROR", "will be retried"), ("ERROR", "is a dead letter")]),
        (Retry(), [("INFO", "will be retried"), ("ERROR", "is a dead letter")]),
        (Fatal(), [("ERROR", "is a dead letter")]),
        (Snooze(3600), []),
    ],
)
def test_a_failure_is_logged_with_its_fate(fairlane_queue, caplog, error, lines):
    def handler(item):
        raise error

    caplog.set_level("INFO", "fairlane.executor")
    drain(fairlane_queue, handler, max_attempts=2)
    for record, (level, fate) in zip(caplog.records, lines, strict=True):
        assert record.levelname == level and fate in record.getMessage()
        assert level == "INFO" or record.exc_info[1] is error


def test_records_of_a_handler_and_its_tasks_name_the_item(fairlane_queue, caplog):
    cycle = []
    cycle.append(cycle)

    async def handler(item):
        extra = {"order": {"n": 1}, "id": 7, "level": "gold", "cycle": cycle, "nan": float("nan")}
        await asyncio.gather(asyncio.to_thread(logger.warning, "hello", extra=extra))

    drain(fairlane_queue, handler)
    logger.warning("outside")
    inside, outside = (json.loads(_JsonFormat().format(each)) for each in caplog.records)
    assert inside == {
        **{"time": inside["time"], "level": "warning", "logger": "app", "message": "hello"},
        **{"account": "acme", "env": "default", "function": "f", "id": "1", "attempt": 1},
        **{"order": {"n": 1}, "extra_id": 7, "extra_level": "gold", "cycle": "[[...]]"},
        "nan": "nan",
    }
    assert outside.keys() == {"time", "level", "logger", "message"}
    assert "hello [account='acme' env='default'" in _TextFormat().format(caplog.records[0])


APP = """
    import json, logging, sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration
    from sentry_sdk.transport import Transport
    from fairlane import Executor

    class ToFile(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                with open("events", "a") as file:
                    file.write(json.dumps(event, default=str) + "\\n")

    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=ToFile,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
        auto_enabling_integrations=False,
    )
    executor = Executor(concurrency=1)

    def charge(item):
        raise KeyError(item.id)

    executor.function("f")(charge)
    executor.function("isolated", isolate=True)(charge)
    executor.run()
"""


def test_sentry_gets_each_failure_with_its_traceback_and_item(service, tmp_path):
    service.offer("first")
    service.offer("last", function="isolated", attempt=3, last_attempt=True)
    with program(service, tmp_path, APP):
        eventually(lambda: len(service.ends()) == 2, 90)
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    expected = [("first", 1, "will be retried"), ("last", 3, "is a dead letter")]
    for event, (id, attempt, fate) in zip(events, expected, strict=True):
        (error,) = event["exception"]["values"]
        assert error["stacktrace"]["frames"][-1]["function"] == "charge"
        item = event["extra"]["fairlane"]
        assert (item["account"], item["id"], item["attempt"]) == ("acme", id, attempt)
        assert event["level"] == "error" and fate in event["logentry"]["formatted"]

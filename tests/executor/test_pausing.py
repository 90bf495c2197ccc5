"""A handler's pause reaches the service before the executor asks for another item."""

import time

from fairlane import Snooze
from tests.executor.support import executor_of, running
from tests.support.scripted_service import eventually


def test_a_result_that_pauses_keeps_its_slot_until_it_has_been_answered(service):
    heard_before_second = []

    def handler(item):
        if item.id == "first":
            raise Snooze(30, pause="key")
        heard_before_second.append(service.ends().get("first", {}).get("pause"))

    service.intercept = lambda path, body: time.sleep(0.3) if path == "/v1/results" else None
    service.offer("first", "second")
    with running(executor_of(service, handler, concurrency=1)):
        eventually(lambda: "second" in service.ends())
    assert heard_before_second == ["key"]

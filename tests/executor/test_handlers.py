import asyncio
from datetime import timedelta

import msgspec
import pytest

from fairlane.executor.handlers import Fatal, Retry, Snooze
from fairlane.executor.jobs import Job
from fairlane.executor.registration import Handler, Middleware
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.leases import Lease, Result
from fairlane.schemas.limits import MAX_ERROR_CHARS
from tests.support.scripted_service import lease_json


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def job(call, data="null", **options):
    lease = msgspec.json.decode(lease_json("t", data=data), type=Lease)
    return Job(Handler.of(call, **options), lease)


@pytest.mark.parametrize(
    ("error", "result"),
    [
        (None, Result("t", "complete")),
        (ValueError("no"), Result("t", "fail", "ValueError: no")),
        (SystemExit(3), Result("t", "fail", "SystemExit: 3")),
        (asyncio.CancelledError(), Result("t", "fail", "CancelledError")),
        (Unprintable(), Result("t", "fail", "Unprintable: <str() failed>")),
        (OSError("\udc80"), Result("t", "fail", "OSError: \\udc80")),
        (OSError("x" * 5000), Result("t", "fail", "OSError: ".ljust(MAX_ERROR_CHARS, "x"))),
        (Retry(), Result("t", "fail", "Retry")),
        (Retry("busy", after=timedelta(minutes=1)), Result("t", "fail", "Retry: busy", 60)),
        (Snooze(0), Result("t", "snooze", delay=0)),
        (ExceptionGroup("", [Snooze(2)]), Result("t", "snooze", delay=2)),
        (Fatal("gone"), Result("t", "fail", "Fatal: gone", fatal=True)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_handler_ends_alike(error, result):
    def plain(item):
        if error is not None:
            raise error

    async def coroutine(item):
        plain(item)

    async def around(item):
        yield

    for call in (plain, coroutine, lambda item: coroutine(item)):
        assert job(call).run() == result
        assert job(call, middleware=(Middleware.of(around),)).run() == result


def test_data_arrives_as_sent():
    seen = []
    job(lambda item: seen.append(item.data), f'[{2**200}, -0.5, "é", null]').run()
    assert seen == [[2**200, -0.5, "é", None]]


@pytest.mark.parametrize("data", ["1e999", "9" * 5000], ids=["float", "integer"])
def test_unreadable_data_never_reaches_the_handler(data):
    seen = []
    result = job(seen.append, data).run()
    assert (result.outcome, result.fatal, seen) == ("fail", True, [])
    assert "`data`" in result.error


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf")])
def test_a_bad_delay_fails_the_item_and_is_not_sent(delay):
    def handler(item):
        raise Retry(after=delay)

    result = job(handler).run()
    assert (result.outcome, result.delay) == ("fail", None)
    assert "duration" in result.error


def test_a_generator_is_no_handler():
    with pytest.raises(InvalidInput, match="yield"):
        Handler.of(lambda item: (yield))

"""A bad value's error says what is wrong with it, and nothing else."""

import json

import pytest

from fairlane import InvalidInput
from fairlane.ingest.encoding import to_event
from fairlane.testing import MemoryQueue
from tests.support.rig import Rig

CONFIGURE = {"type": "configure", "account": "acme", "function": "f"}
DEFAULTS = {"type": "defaults", "tier": "free", "function": "f"}


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (CONFIGURE | {"weight": 0}, "`weight`: Expected `float` >= 0.001"),
        (DEFAULTS | {"total_concurrency": -1}, "`total_concurrency`: Expected `int` >= 0"),
        (DEFAULTS | {"throttle": {"limit": 0}}, "`throttle.limit`: Expected `int` >= 1"),
    ],
)
def test_a_bad_value_s_error_does_not_speak_of_levels(event, message):
    with pytest.raises(InvalidInput) as raised:
        to_event(event)
    assert str(raised.value) == message


@pytest.mark.parametrize("event", [CONFIGURE, DEFAULTS])
@pytest.mark.parametrize(
    ("backoff", "longest"), [({"base": 11, "max": 10}, 10), ({"base": 7200}, 3600)]
)
def test_a_first_backoff_longer_than_the_longest_is_refused(event, backoff, longest):
    rig = Rig()
    with pytest.raises(InvalidInput, match=f"`backoff.base`.* longest backoff, {longest} seconds"):
        rig.publish(event | {"backoff": backoff})
    rig.publish(event | {"backoff": {"base": longest, "max": longest}})


def test_the_testing_kit_refuses_it_too():
    with pytest.raises(InvalidInput, match="longest backoff"):
        MemoryQueue().producer().enqueue_many([CONFIGURE | {"backoff": {"base": 7200}}])


def test_one_that_is_already_in_the_log_is_applied_and_waits_the_longest():
    rig = Rig()
    event = CONFIGURE | {"backoff": {"base": 600, "max": 10}}
    rig.send("free", json.dumps(event).encode(), key="acme")
    rig.enqueue("acme", id="a")
    rig.restart()
    rig.settle(rig.lease(), "fail", error="boom")
    assert rig.lease() == []
    rig.advance(11)
    assert [lease.id for lease in rig.lease()] == ["a"]

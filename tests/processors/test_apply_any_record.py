"""Whatever a record holds, its partition goes on and the service keeps leasing."""

import base64
import json
from itertools import count

import msgspec
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fairlane.schemas.levels import LEVEL_SETTINGS
from fairlane.schemas.routes import INPUT_LANES, Topic
from tests.support.deployment import FULL
from tests.support.rig import Rig

numbers = st.sampled_from([0, 1, 2, -1, 0.001, 1e-9, 10**9, 3_153_600_000, 2**63, 2**64, 1e308])
names = st.sampled_from(["a", "b", "\0", "é" * 128, "x" * 256, "\U0010ffff"])
times = st.sampled_from(
    [
        f"{day}T23:59:59{zone}"
        for day in ("0001-01-01", "1970-01-01", "9999-12-31")
        for zone in ("Z", "-23:59", "+23:59")
    ]
)
anything = st.recursive(
    st.none() | st.booleans() | numbers | names | times | st.sampled_from(["", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=3,
)
counts = st.sampled_from([1, 2, 10**9])
seconds = st.sampled_from([0, 1e-9, 0.001, 1, 31_622_400, 3_153_600_000])
throttles = st.fixed_dictionaries({"limit": counts}, optional={"period": seconds, "burst": counts})
SETTINGS = {
    "weight": st.sampled_from([0.001, 1_000_000]),
    "throttle": throttles,
    "key_throttle": throttles,
    "paused": st.booleans(),
    "ordered": st.booleans(),
    "backoff": st.fixed_dictionaries({"base": seconds, "max": seconds}),
}


def shaped(kind, required, optional):
    return st.fixed_dictionaries(
        {"type": st.just(kind), "account": names, **required}, optional=optional
    )


def configures(level, narrowed):
    changes = {name: st.none() | SETTINGS.get(name, counts) for name in LEVEL_SETTINGS[level]}
    return shaped("configure", dict.fromkeys(narrowed, names), changes)


item = {"function": names, "id": names}
tiers = st.sampled_from(["pro", "free", "pro-1", "gold"])
enqueue = {"id": names, "env": names, "key": names, "data": anything, "tier": tiers}
plausible = st.one_of(
    shaped("enqueue", {"function": names}, enqueue | {"delay": seconds, "max_attempts": counts}),
    shaped("enqueue", {"function": names, "at": times}, enqueue),
    shaped("cancel", item, {}),
    shaped("reschedule", item, {"at": times, "delay": seconds}),
    *(shaped(kind, item, {"death": names}) for kind in ("redrive", "discard")),
    shaped("move", {"to": tiers}, {"force": st.booleans()}),
    configures("account", []),
    configures("environment", ["env"]),
    configures("function", ["function"]),
    configures("key", ["function", "key"]),
)
fields = st.sampled_from(["v", "type", "account", "function", "id", "delay", "weight", "other"])
events = plausible | st.builds(lambda e, k, v: e | {k: v}, plausible, fields, anything)

stamps = st.sampled_from([bytes(22), b"\xff" * 22, b"\0\xff" * 11, b"\xe6" + bytes(21), b"short"])
routes = st.fixed_dictionaries(
    {
        "shard": st.sampled_from(["free-0", "pro-0", "unknown-0", "x" * 500]),
        "database": st.sampled_from(["free", "pro", "nowhere"]),
        "epoch": st.sampled_from([1, 1, 2, 3, 0, -1, 2**63]),
    }
)
forwarded = st.builds(
    lambda s, e: {"stamp": base64.b64encode(s).decode(), "event": e}, stamps, events
)
forwards = st.builds(
    lambda to, held: {"forward": to, "events": held}, routes, st.lists(forwarded, max_size=3)
)

common = {"account": names, "transfer": st.binary(max_size=8), "sequence": counts}
messages = st.one_of(
    st.fixed_dictionaries({"type": st.just("Fence"), "account": names, "to": routes}),
    st.fixed_dictionaries({"type": st.just("Receipt"), **common}),
    st.fixed_dictionaries(
        {"type": st.just("Parcel"), "origin": routes, "to": routes, **common},
        optional={"switched": st.booleans(), "final": st.booleans(), "running": counts},
    ),
)

texts = (events | st.lists(events | anything, max_size=4) | forwards).map(
    lambda value: json.dumps(value, separators=(",", ":")).encode()
)
damaged = st.builds(
    lambda text, at, noise: text[: at % len(text)] + noise + text[at % len(text) + 1 :],
    texts,
    st.integers(0, 500),
    st.binary(max_size=2),
)
records = st.one_of(
    st.tuples(st.sampled_from(["events", "bulk"]), texts),
    st.tuples(st.sampled_from(INPUT_LANES), st.none() | st.binary(max_size=20) | damaged),
    st.tuples(st.just("moves"), messages.map(msgspec.msgpack.encode)),
)


def route(shard, epoch=1):
    return {"shard": shard, "database": shard.partition("-")[0], "epoch": epoch}


def message(kind, **fields):
    return "moves", msgspec.msgpack.encode({"type": kind, "account": "a", **fields})


def batch(origin, to):
    return message("Parcel", origin=origin, to=to, transfer=b"t", sequence=1)


def forward(to):
    event = {
        "stamp": base64.b64encode(bytes(22)).decode(),
        "event": {"account": "a", "function": "f"},
    }
    return "events", msgspec.json.encode({"forward": to, "events": [event]})


@settings(max_examples=1_500 if FULL else 120)
@given(st.lists(records, min_size=1, max_size=5))
@example([("events", b"[" * 100_000), ("moves", b"\x91" * 100_000)])
@example([("events", b'{"account":"a","function":"f","data":' + b"9" * 5_000 + b"}")])
@example([("events", b'{"account":"\xff","function":"f"}'), ("bulk", b'["\xff"]')])
@example([("moves", b"\x82\xa4type\xa5Fence\xa7account\xa1\xff")])
@example([batch(route("free-0"), route("pro-0", 2))])
@example([batch(route("nowhere-0"), route("free-0", 2))])
@example([message("Fence", to=route("free-0", 2))])
@example([message("Fence", to=route("nowhere-0", 2))])
@example([forward(route("free-" + "0" * 500))])
def test_no_record_stalls_a_partition(sent):
    rig = Rig()
    topics, steps, step = set(rig.log._topics), count(), rig.step

    def bounded_step():
        assert next(steps) < 500, "the records go round for ever"
        return step()

    rig.step = bounded_step
    for lane, value in sent:
        rig.send("free", value, lane=lane)
    rig.pump()
    for lane in ("events", "bulk"):
        rig.send("free", [{"account": name, "function": "f"} for name in "ab"], lane=lane)
        rig.send("free", {"account": "bystander", "function": "f", "id": lane}, lane=lane)
    ran = [lease.id for lease in rig.drain() if lease.account == "bystander"]
    assert sorted(ran) == ["bulk", "events"]
    for database, processor in rig.processors.items():
        for topic in (Topic(database, lane) for lane in INPUT_LANES):
            for partition, (_, end) in enumerate(rig.log.bounds(topic)):
                assert processor.position(topic, partition) == end
    assert set(rig.log._topics) == topics  # Kafka would refuse a write to any other, for ever

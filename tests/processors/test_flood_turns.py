"""Whatever the turns and restarts, `Floods` gives out every event, in its account's order."""

import json
from collections import defaultdict
from random import Random
from types import SimpleNamespace

import pytest

from fairlane.ingest.log.seam import LogRecord
from fairlane.processors import floods, outlines, reading
from fairlane.processors.floods import Floods
from fairlane.processors.reading import Reader
from fairlane.schemas.events import Enqueue
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursor, PartitionCursors, stamp_place

READER = Reader(Topic("free", "events"), 0, bytes(7))
SIZES = [
    (reading, "_CHUNK_WEIGHT", (3, 20, 1_000)),
    (outlines, "FLOOD_WEIGHT", (1, 3)),
    (outlines, "_BATCH_BYTES", (300, 1 << 20)),
    (floods, "_NAMED_ACCOUNTS", (1, 4, 64)),
    (floods, "_MOST_SPANS", (1, 2, 16)),
    (floods, "_KEPT_BYTES", (1, 2_000, 1 << 20)),
    (floods, "_PAGE_BYTES", (1, 1_000, 1 << 20)),
]


def some_records(rng):
    """With gaps in their offsets, as Kafka's transactions leave, and a clock that goes back."""
    accounts = [f"a{rng.randrange(n + 1)}" for n in range(rng.choice((2, 8, 40)))]
    offset = 0
    for _ in range(30):
        offset += rng.choice((1, 1, 1, 3))
        events = [
            {"account": rng.choice(accounts), "function": "f", "id": "x"}
            | ({"type": "cancel"} if rng.random() < 0.1 else {})
            for _ in range(rng.choice((0, 1, 1, 5, 25)))
        ]
        yield LogRecord(offset, 5_000 + rng.randrange(900), json.dumps(events).encode())


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in (0, 40)], ids=str)
def test_every_event_is_given_out_in_order_and_the_row_never_says_too_much(seeds, monkeypatch):
    for seed in seeds:
        rng = Random(seed)
        for module, name, sizes in SIZES:
            monkeypatch.setattr(module, name, rng.choice(sizes))
        play(rng, list(some_records(rng)))


def play(rng, records):
    def read(topic, partition, offset, max_bytes=0):
        return [each for each in records if each.offset >= offset][: rng.randint(1, 6)]

    whole = [each for chunk in READER.chunks(records, Cursor()) for each in chunk.events]
    left = {each.stamp: each.event.account for each in whole}
    order, stored, log = defaultdict(list), PartitionCursors(), SimpleNamespace(read=read)
    reading_now, given, restarts = Floods(log, READER, stored), set(), rng.randrange(6)
    while (unread := read(None, 0, reading_now.head.offset)) or reading_now.behind:
        if rng.random() < 0.3:
            reading_now.load()
        if unread and not (reading_now.behind and rng.random() < 0.5):
            steps = reading_now.read_head(unread)
        else:
            steps = [reading_now.read_behind(small=rng.random() < 0.5)]
        for chunk, cursors in steps:
            assert not cursors.lowest.is_before(stored.lowest)
            stored = cursors
            for each in chunk.events:
                assert each.stamp not in given
                given.add(each.stamp)
                if left.pop(each.stamp, None) and isinstance(each.event, Enqueue):
                    order[each.event.account].append(each.stamp)
            for stamp, account in left.items():
                place = Cursor(*stamp_place(stamp)[1:])
                assert not place.is_before(stored.behind.get(account, stored.head))
            if restarts and rng.random() < 0.05:
                reading_now, given, restarts = Floods(log, READER, stored), set(), restarts - 1
                break
    assert not left
    assert given <= {each.stamp for each in whole}
    assert all(stamps == sorted(stamps) for stamps in order.values())
    assert stored == PartitionCursors(reading_now.head)

"""A round takes many small arrivals, however slow its database is."""

from itertools import chain

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival, arrival_in, read_front, write_arrivals
from fairlane.fdb_layer.round_rows import RoundRows
from tests.support.rig import Rig


def hand_over(engine, sizes):
    """An arrival of about each size, each marked with its number."""
    arrivals = [Arrival(revoked=[b"%d" % n, bytes(size)]) for n, size in enumerate(sizes)]
    for start in range(0, len(arrivals), 20):
        engine.transact(lambda tx, at=start: write_arrivals(tx, arrivals[at : at + 20], bytes(8)))


def take_front(tx):
    front = read_front(tx)
    for key, _ in chain.from_iterable(front.arrivals):
        tx.clear(key)
    return [int(arrival_in(rows).revoked[0]) for rows in front.arrivals], front.more


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([1] * 39, [39]),
        ([1] * 80, [80]),
        ([1] * 450, [200, 200, 50]),
        ([20_000] * 50, [40, 10]),
        ([1] * 79 + [2 * layout.CHUNK_BYTES] + [1] * 10, [90]),
        ([1] * 199 + [2 * layout.CHUNK_BYTES] + [1] * 10, [200, 10]),
    ],
)
def test_the_front_reads_on_through_small_arrivals_and_cuts_none(engine, sizes, counts):
    hand_over(engine, sizes)
    fronts = [engine.transact(take_front) for _ in counts]
    assert [len(numbers) for numbers, _ in fronts] == counts
    assert [more for _, more in fronts] == [True] * (len(counts) - 1) + [False]
    assert [each for numbers, _ in fronts for each in numbers] == list(range(len(sizes)))


def test_a_slow_read_ahead_does_not_cut_short_the_arrivals_that_it_serves(monkeypatch):
    rig, trips, read = Rig(), [], RoundRows._read
    rig.enqueue("acme", count=50, id="x")
    rig.service.scan()
    for number in range(50):
        rig.publish({"type": "cancel", "account": "acme", "function": "f", "id": f"x{number}"})
        rig.apply("free")
    monkeypatch.setattr(RoundRows, "_read", lambda x, y, z: trips.append(bool(y)) or read(x, y, z))
    rig.service.crew.stopwatch = lambda: 0.3 * sum(trips)
    rig.service.owners["free"].step()
    assert len(rig.engines["free"].read(read_front).arrivals) == 0
    assert rig.lease() == []

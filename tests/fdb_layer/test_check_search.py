"""The audit finds an item that search would miss, and lists it again."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.search.shelves import read_shelves
from tests.fdb_layer.test_check import clear, codes
from tests.support.moving import MovingRig
from tests.support.small_index import shrink


def lose_postings(tx):
    for shelf in read_shelves(tx):
        clear(shelf.postings.base)(tx)


def lose_all(tx):
    clear(layout.LISTED)(tx)
    clear(layout.SHELVES)(tx)


@pytest.mark.parametrize("damage", [lose_all, lose_postings])
@pytest.mark.parametrize("state", ["queued", "dead", "completed"])
def test_an_item_that_search_misses_is_found_and_listed_again(engine, state, damage, monkeypatch):
    shrink(monkeypatch)
    rig = MovingRig({"free": engine})
    for _ in range(4):
        rig.enqueue("acme", count=5, tags=["t"], delay=600 if state == "queued" else 0)
        rig.settle(rig.lease(5), **({"outcome": "fail", "fatal": True} if state == "dead" else {}))
        rig.advance(1)

    def found():
        return len(rig.operations.search(tag="t").items)

    assert (found(), rig.operations.check().problems) == (20, [])
    engine.transact(damage)
    assert found() < 20
    assert codes(rig.operations.check()) == {"unlisted"}
    assert rig.operations.check(repair=True).ok
    assert (found(), rig.operations.check().problems) == (20, [])

"""An owner reads no rows for a function that it knows to have none, and misses none that has."""

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.round_rows import RoundRows
from tests.support.rig import Rig


def test_further_new_functions_of_a_small_account_cost_no_read(monkeypatch):
    rig, spans, scan_many = Rig(), [], RoundRows.scan_many
    rig.enqueue("acme", "first")
    rig.service.scan()
    monkeypatch.setattr(
        RoundRows, "scan_many", lambda x, y, **_: spans.extend(y) or scan_many(x, y)
    )
    rig.enqueue("acme", "second")
    rig.enqueue("acme", "third")
    assert {lease.function for lease in rig.lease(10)} == {"first", "second", "third"}
    assert not [span for span in spans if span.begin.startswith(layout.FUNCTIONS)]


@pytest.mark.parametrize("count", [3, 40])
def test_a_new_owner_finds_the_settings_of_functions_that_it_reads_later(count):
    rig, names = Rig(), [f"f{number}" for number in range(count)]
    for name in names:
        rig.command("configure", "acme", function=name, concurrency=0)
    rig.restart()
    for name in ("free", *names):
        rig.enqueue("acme", name)
    assert [lease.function for lease in rig.lease(100)] == ["free"]


@pytest.mark.parametrize("restart", [False, True])
def test_many_small_arrivals_share_their_reads(monkeypatch, restart):
    rig, trips, read = Rig(), [], RoundRows._read
    rig.enqueue("acme", id="first")
    rig.service.scan()
    for number in range(15):
        rig.publish({"account": "acme", "function": "f", "id": f"new-{number}"})
        rig.publish({"type": "cancel", "account": "acme", "function": "f", "id": f"old-{number}"})
        rig.apply("free")
    if restart:
        rig.restart()
    monkeypatch.setattr(RoundRows, "_read", lambda x, y, z: trips.append(bool(y)) or read(x, y, z))
    rig.service.scan()
    assert len(rig.lease(100)) == 16
    assert sum(trips) < (30 if restart else 10)

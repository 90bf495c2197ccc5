"""The migration from format 1: what it indexes, and kills at each step."""

from contextlib import suppress

import pytest
from msgspec import Raw

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.simulated import SimulatedEngine
from fairlane.fdb_layer.meta import read_cursors
from fairlane.fdb_layer.migrations import format2, pages
from fairlane.fdb_layer.moves import transfers
from fairlane.fdb_layer.records import decode_record
from fairlane.fdb_layer.sweep_index import decode_entries
from fairlane.processors.prepare import prepare
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.messages import pack
from tests.dequeue.test_sweeper import BARE, DAY, spaces, sweep, wait_days
from tests.format1.fixture import (
    HEADER,
    WAITING,
    finish_replay,
    load,
    run_to_the_end,
)
from tests.support.moving import Killed, MovingRig, Switch, kill_points
from tests.support.stored import upgrade, wipe


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(pages, "_PAGE_ROWS", 4)


def unindexed_markers(rows):
    indexes = (layout.SWEEP_INDEX, layout.SWEEP_LATER)
    entries = {
        entry for key, row in rows.items() if key[:1] in indexes for entry in decode_entries(row)
    }
    records = {key: decode_record(row) for key, row in rows.items() if key[:1] == layout.RECORDS}
    return {
        key for key, record in records.items() if record.item is None or record.lacks_payload
    } - entries


def finish(rig):
    assert [unindexed_markers(rig.rows(name)) for name in rig.databases] == [set(), set()]
    finish_replay(rig)
    statuses = rig.reported(HEADER["tokens"])
    assert [each.status for each in statuses] == ["ok", "ok"]
    run_to_the_end(rig, WAITING)


def test_a_kill_on_either_side_of_any_commit_loses_nothing(engine):
    for switch in kill_points(11 if isinstance(engine, SimulatedEngine) else 53):
        rig = load({"free": engine})
        with suppress(Killed), rig.wired(switch):
            prepare(rig.backend)
        prepare(rig.backend)
        finish(rig)


def test_a_move_goes_on_whose_unconfirmed_batch_has_part_of_a_function(monkeypatch):
    monkeypatch.setattr(transfers, "_BATCH_ROWS", 10)
    rig, node = MovingRig(), layout.account_id("acme")
    rig.enqueue("acme", count=25, id="dead")
    rig.settle(rig.lease(25), "fail", fatal=True)
    rig.enqueue("acme", id="waiting")
    rig.ask_move("pro")

    def read(unit):
        return transfers.read_transfer(unit, node)

    def as_format_1(unit):
        """It has an end for each of four spaces, in this order."""
        transfer, spaces = read(unit), (b"f", b"k", b"d", b"y")
        for covered in transfer.covered:
            ends = {end[:1]: end for end in covered.ends}
            covered.ends = [ends[space] for space in spaces]
        transfers.write_transfer(unit, node, transfer)

    rig.step_until(lambda: getattr(rig.databases["free"].view(read), "covered", None))
    rig.databases["free"].change(as_format_1)
    rig.finish()
    assert (rig.run_all(), rig.operations.account("acme").dead) == ({"waiting": 1}, 25)


@pytest.mark.parametrize("step", range(7))
def test_one_that_the_release_of_format_2_began_goes_on(step):
    rig = load()

    def as_that_left_it(tx):
        format2.move_cursors(tx)
        page = pages.Page(rig.databases["free"], tx)
        for done in format2.STEPS[:step]:
            done.convert(page, tx.scan(layout.under(done.space, 1_000)))
        page.flush()
        if step == 6:  # in the middle of adding up accounts
            tx.add(layout.SHARD_TOTALS + b"free-0", layout.counters(7, 1, 1, 1, 1), 40)
        tx.set(layout.FORMAT, b"+2")
        tx.set(b"!migration", pack([step, b"a\x80" * (step == 6), 0, HEADER["time_ms"]]))

    rig.engines["free"].transact(as_that_left_it)
    upgrade(rig)
    assert b"!migration" not in rig.rows("free")  # with it, that release would go on too
    finish(rig)


def test_two_may_run_at_once(engine):
    rig = load({"free": engine})
    steps = []

    def overtake(*step):
        steps.append(step)
        if len(steps) == 3:
            upgrade(rig)

    upgrade(rig, progress=overtake)
    finish(rig)


def test_it_shows_its_progress_and_a_repeat_writes_nothing():
    rig, steps = load(), []
    prepare(rig.backend, lambda *step: steps.append(step))
    assert ("free", "indexing markers", 8) in steps
    assert steps[-1][0] == "pro"
    before = rig.rows("free"), len(steps)
    prepare(rig.backend, lambda *step: steps.append(step))
    assert (rig.rows("free"), len(steps)) == before


def test_its_first_commit_moves_the_cursors():
    rig = load()
    old = {key[1:] for key in rig.rows("free") if key[:1] == b"r"}
    with pytest.raises(Killed), rig.wired(Switch(1)):
        upgrade(rig)
    assert int(rig.rows("free")[layout.FORMAT]) == 3
    assert b"r" not in spaces(rig)
    assert rig.engines["free"].read(read_cursors).keys() == old != set()


@pytest.mark.parametrize(
    ("point", "advice"), [(0, "version 1; run `fairlane init`"), (3, "run `fairlane init` again")]
)
def test_the_new_release_waits_for_it_and_says_so(point, advice):
    rig = load()
    with pytest.raises(Killed), rig.wired(Switch(point)):
        upgrade(rig)
    before = rig.rows("free")
    for use in (
        lambda: rig.processors["free"].maintain(),
        lambda: rig.service.owners["free"].step(),
        lambda: rig.databases["free"].change(lambda _: None),
        lambda: replay(rig.backend, "free"),
    ):
        with pytest.raises(Unavailable, match=advice):
            use()
    statuses = rig.reported(HEADER["tokens"])
    assert [each.status for each in statuses] == ["retry", "retry"]
    assert rig.rows("free") == before


@pytest.mark.parametrize("trouble", ["down", "lost"])
def test_one_database_in_trouble_does_not_keep_the_other_in_the_old_format(trouble):
    rig = load()
    if trouble == "lost":
        wipe(rig.engines["free"])
    rig.engines["free"].down = trouble == "down"
    with pytest.raises(Unavailable if trouble == "down" else Refused):
        prepare(rig.backend)
    assert rig.rows("pro")[layout.FORMAT] == b"3"


def test_old_markers_are_swept_when_their_window_closes(engine):
    rig = load({"free": engine})
    upgrade(rig)
    finish_replay(rig)
    rig.pump()
    sweep(rig)
    assert rig.operations.explain("acme", "f", "done").state == "completed"
    # The fixture holds an event of a later release for `acme`, which would keep its markers.
    rig.engines["free"].transact(lambda tx: tx.clear_range(layout.HELD, layout.RECORDS))
    for name in rig.databases:
        take_snapshot(rig.backend, name)
    rig.advance(2 * DAY)
    sweep(rig)
    records = [row for key, row in rig.rows("free").items() if key[:1] == layout.RECORDS]
    assert {decode_record(row).id for row in records} & {"done", "cancelled", "dead"} == {"dead"}


def test_empty_functions_and_unset_settings_of_format_1_are_swept_too():
    rig = MovingRig()
    for number in range(9):
        rig.enqueue("acme", f"f{number}")
        for scope in ({"env": f"e{number}"}, {"function": "g", "key": f"k{number}"}):
            rig.command("configure", "acme", paused=None, **scope)
    rig.drain()

    def as_format_1(tx):
        tx.set(layout.FORMAT, b"1")
        for key, name in tx.scan(layout.under(layout.NAMES, 99)):
            tx.set(layout.FUNCTIONS + key[1:] + layout.INFO, pack([Raw(name), "free-0"]))
        for space in (layout.RECORDS, layout.SWEEP_INDEX):
            tx.clear_range(space, layout.end_of(space))

    rig.engines["free"].transact(as_format_1)
    prepare(rig.backend)
    wait_days(rig, 3)
    assert spaces(rig) <= BARE

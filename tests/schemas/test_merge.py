"""The merge gives one state, whatever the order and the repetition of its inputs."""

import json
from functools import partial, reduce

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fairlane.dequeue.scheduler.items import merge_copies
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import all_rows
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.merging import copy_of, merge
from fairlane.schemas.records import Copy, FunctionName, Mark, Newest, Record, Skip
from fairlane.schemas.settings import Configured
from fairlane.schemas.stamps import record_stamp
from tests.support.rig import Rig

WINDOW_MS = 1_000
NAME = FunctionName("acme", "default", "f")
EMPTY = Record("x")


def stamp(time_ms, number):
    return record_stamp(time_ms, bytes(7), number) + bytes(3)


def event(time_ms, number=0, **fields):
    text = json.dumps({"account": "acme", "function": "f", "id": "x", **fields})
    return copy_of(parse_event(text.encode()), stamp(time_ms, number), WINDOW_MS)


@st.composite
def inputs(draw):
    """Events of one identity within one window, and the outcomes of one enqueue's leases."""
    times = st.integers(0, WINDOW_MS)
    enqueue = st.fixed_dictionaries(
        {"data": st.sampled_from(["small", "L" * 3_000]), "delay": st.integers(0, 2)},
        optional={"key": st.sampled_from("ab"), "priority": st.integers(-1, 1)},
    )
    # Of a discard and another end of one dead letter, the first to arrive opens the window.
    end = draw(st.sampled_from(["cancel", "discard", "redrive"]))
    # Of a discard and a redrive, the first to arrive acts; the test of that is further down.
    rivals = [] if end == "discard" else [{"type": end}, {"type": "redrive"}]
    other = st.sampled_from(rivals + [{"type": "reschedule", "delay": delay} for delay in (0, 5)])
    fields = draw(st.lists(enqueue, min_size=1, max_size=3)) + draw(st.lists(other, max_size=4))
    fields.append({"type": end})
    copies = [event(draw(times), number, **each) for number, each in enumerate(fields)]
    item = copies[0].record.item
    for _ in range(draw(st.integers(0, 2))):
        # Two outcomes share a revision when a lost database had also run the item.
        for due_ms in draw(st.lists(times, min_size=1, max_size=2)):
            ended = replace(item, revision=item.revision + 1, attempts=1, due_ms=due_ms)
            copies.append(Copy(Record("x", ended), copies[0].data))
        item = ended
    last = draw(st.sampled_from(["waiting", "dead", "completed"]))
    if last == "dead":
        dead = replace(item, revision=item.revision + 1, dead=True, death="d", died_ms=7)
        copies.append(Copy(Record("x", dead), copies[0].data))
    elif last == "completed":
        copies.append(Copy(Record("x", completed=Mark(2 * WINDOW_MS, WINDOW_MS))))
    if end != "discard":
        skips = st.tuples(times, st.sampled_from(["debounce", "singleton"]), st.sampled_from("yz"))
        for at_ms, reason, by in draw(st.lists(skips, max_size=2)):
            copies.append(Copy(Record("x", skipped=Skip(at_ms + WINDOW_MS, at_ms, reason, by))))
    repeats = draw(st.lists(st.sampled_from(copies), max_size=4))
    return copies, draw(st.permutations(copies + repeats))


def merged(copies):
    return reduce(merge, (copy.record for copy in copies), EMPTY)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(inputs(), st.integers(0, 10))
def test_order_repetition_and_grouping_do_not_matter(both, cut):
    copies, shuffled = both
    assert merged(shuffled) == merged(copies)
    assert merge(merged(shuffled[:cut]), merged(shuffled[cut:])) == merged(copies)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data())
def test_nor_do_they_for_what_debounce_and_start_within_add(data):
    item = event(900, key="k", debounce=5, max_delay=6, start_within=1).record.item

    def brought_forward(first_ms):
        options = replace(item.options, first_ms=first_ms)
        return replace(item, due_ms=min(item.due_ms, first_ms + 6_000), options=options)

    firsts = data.draw(st.lists(st.integers(1, 899), min_size=1, max_size=3))
    items = [item, *map(brought_forward, firsts)]
    last = brought_forward(min(firsts))
    if data.draw(st.booleans()):
        last = replace(items[-1], revision=1, options=replace(items[-1].options, started=1))
        items.append(last)
    newest = [Newest(stamp(time_ms, 0), "y", time_ms + WINDOW_MS) for time_ms in firsts]
    copies = [Copy(Record("x", x)) for x in items] + [Copy(Record("x", newest=x)) for x in newest]
    record = merged(data.draw(st.permutations(copies + copies[::2])))
    assert record == Record("x", last, newest=max(newest))
    assert (record.start_by_ms is None) == bool(last.revision)


def stored(copies, batch_size):
    """The record, and every row that holds the item, its payload or a count of it."""
    rig = Rig()
    rig.command("configure", "acme", weight=1)
    database, owner = rig.databases["free"], rig.service.owners["free"]
    for start in range(0, len(copies), batch_size):
        owner.run(partial(merge_copies, incoming={NAME: copies[start : start + batch_size]}))
    rig.file_pending()
    rows = {}
    for space in (layout.RECORDS, layout.DEAD, layout.PAYLOADS, layout.ORDER):
        rows |= {key: value for page in all_rows(database, space) for key, value in page}
    # Which duplicates are kept as spares depends on what they have met, until the next sweep.
    rows = {x: y for x, y in rows.items() if x[:1] != layout.RECORDS or not decode_record(y).spare}
    for space in (layout.FUNCTIONS, layout.KEY_QUEUES):
        pages = all_rows(database, space)
        rows |= {key: value for page in pages for key, value in page if layout.is_item(key)}
    function = layout.function_id(NAME)
    backlog = database.engine.read(
        lambda tx: tx.get(layout.scope_prefix(function) + layout.BACKLOG)
    )
    record = decode_record(rows[layout.record_key(function, "x")])
    return record, rows, layout.read_counters(backlog, 2), [each.data for each in rig.drain()]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(inputs(), st.integers(1, 5))
def test_nor_do_they_in_a_database(both, batch_size):
    copies, shuffled = both
    state = stored(copies, 1)
    assert stored(shuffled, batch_size) == state
    record, _, counts, ran = state
    assert record == merged(copies)
    dead = bool(record.item and record.item.dead)
    queued = bool(record.item) and not dead
    assert (counts, len(ran)) == ([queued, dead], queued)


def test_an_end_removes_enqueues_up_to_its_window_and_no_later():
    cancel = event(0, type="cancel")
    assert merged([cancel, event(WINDOW_MS)]).item is None
    assert merged([cancel, event(WINDOW_MS + 1)]).item is not None


@given(st.permutations([1, 2]), st.sampled_from([{}, {"death": "d"}]))
def test_a_discard_removes_only_an_item_that_is_still_dead(times, named):
    item = replace(event(0).record.item, revision=1, dead=True, death="d", died_ms=1)
    dead = Copy(Record("x", item))
    redrive = event(times[0], type="redrive", **named)
    discard = event(times[1], type="discard", **named)
    for order in ([dead, redrive, discard], [redrive, discard, dead], [discard, redrive, dead]):
        assert merged([*order, *order]).item == merged([dead, redrive]).item is not None
    assert merged([dead, discard, redrive, dead]).ending == "cancelled"


def test_a_leased_enqueue_beats_an_earlier_one():
    early, late = event(1), event(2)
    assert merged([late, early]).item == early.record.item
    leased = replace(late.record.item, revision=1)
    assert merged([early, Copy(Record("x", leased))]).item == leased


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data())
def test_each_setting_keeps_its_last_writer(data):
    change = st.tuples(st.sampled_from(["weight", "concurrency"]), st.sampled_from([None, 1, 2]))
    changes = data.draw(st.lists(change, min_size=1, max_size=6))
    each = [Configured("a", {name: (stamp(n, 0), v)}) for n, (name, v) in enumerate(changes)]
    result = reduce(Configured.merge, data.draw(st.permutations(each + each[::2])))
    assert result.values() == {name: value for name, value in dict(changes).items() if value}

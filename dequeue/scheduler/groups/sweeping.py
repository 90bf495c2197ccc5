"""Removing the rows of groups that are over, and keeping the markers of those that are not."""

from collections.abc import Mapping

from msgspec.structs import replace

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import groups as rows
from fairlane.fdb_layer import layout, waiters
from fairlane.schemas.groups import AWAITED
from fairlane.schemas.messages import pack
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

# A move sends markers ahead, and may then be slow to switch or be called off.
_AHEAD_OF_A_MOVE_MS = 7 * 86_400_000


def remove_groups(state: State, due: Mapping[bytes, int]) -> None:
    """`due` has groups' prefixes, each with the time before which all has been applied."""
    tx, span_ms = state.tx, rows.span_ms(state.window_ms)
    for prefix, before_ms in due.items():
        standing = rows.read_standing(tx, prefix, span_ms, settled=False)
        if standing is None:
            continue
        home = state.account(prefix[1 : 1 + layout.ACCOUNT_BYTES]).home
        until_ms = standing.header.touched_ms + span_ms
        if home is None or home.departed:
            until_ms += _AHEAD_OF_A_MOVE_MS
        elif (then := rows.first_then(tx, prefix)) or standing.live:
            until_ms = max(before_ms, state.now_ms) + span_ms
            if then and standing.missing and not (then.is_workflows or standing.header.given_up):
                until_ms = _give_up(state, prefix, standing.header, before_ms) or until_ms
        if until_ms < before_ms:
            tx.clear_range(prefix, layout.end_of(prefix))
            tx.clear(rows.incomplete_key(prefix))
        else:
            state.sweep_index.add(prefix, until_ms)


def _give_up(state: State, prefix: bytes, header: rows.Header, before_ms: int) -> int | None:
    """Stop waiting for members once no event can bring one, or else say when that will be."""
    last_chance_ms = header.last_ms + rows.span_ms(state.window_ms)
    if last_chance_ms >= before_ms:
        return last_chance_ms
    state.tx.set(prefix + rows.HEADER, pack(replace(header, given_up=True)))
    state.timers.set(rows.GROUP_TIMER, state.now_ms, prefix[len(layout.GROUPS) :])
    return None


def kept_for_groups(state: State, markers: Mapping[bytes, Record]) -> set[bytes]:
    """The keys of those from which a move or a replay would have to count a group again."""
    span_ms = rows.span_ms(state.window_ms)
    places = [
        (key, rows.group_prefix(layout.function_of(key), each.group), stamp_ms(each.stamp))
        for key, record in markers.items()
        for each in record.groups
        if each.index != AWAITED
    ]
    headers = rows.read_headers(state.tx, list({prefix: None for _, prefix, _ in places}), True)
    kept = set()
    for key, prefix, time_ms in places:
        if prefix in headers and not headers[prefix].began_after(time_ms, span_ms):
            kept.add(key)
            state.sweep_index.add(key, max(state.now_ms, headers[prefix].touched_ms) + span_ms)
    awaited = [key[1:] for key, x in markers.items() if any(y.index == AWAITED for y in x.groups)]
    for identity, found in zip(awaited, waiters.read_waiters(state.tx, awaited, 1), strict=True):
        if found:
            kept.add(layout.RECORDS + identity)
            state.sweep_index.add(layout.RECORDS + identity, state.now_ms + span_ms)
    return kept

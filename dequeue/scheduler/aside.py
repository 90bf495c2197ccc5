"""Keeping an account that is set aside out of the rounds; `dequeue/faults.py` says when one is.

Invariant: none of its functions is in memory, and no roster in memory lists an item of it. Its
arrivals and results are kept in rows of its own. To timers and sweeps it looks like an account that
is being replayed, for which they wait. `resuming.py` brings it back.
"""

from collections import defaultdict
from copy import copy

from msgspec.structs import replace

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.arrivals import Arrival
from fairlane.fdb_layer.aside import ARRIVAL, keep
from fairlane.fdb_layer.rosters import Roster
from fairlane.schemas.messages import pack

_ID = slice(layout.ACCOUNT_BYTES)


def without_aside(state: State, rosters: list[Roster]) -> list[Roster]:
    """Give the items of each such account rosters of their own, and return the other rosters."""
    others = []
    for roster in rosters:
        slots: dict[bytes, set[int]] = defaultdict(set)
        for slot, identity in roster.present():
            aside = identity[_ID] in state.aside
            slots[identity[_ID] if aside else b""].add(slot)
        if len(slots) < 2:
            others += [roster] if b"" in slots else []
            continue
        _part(roster, roster.id, set()).write(state.tx)
        for account, own in slots.items():
            # A lease's token still fits a longer id. Neither id begins with the other.
            part = _part(roster, roster.id + (b"\x02" + account if account else b"\x03"), own)
            part.stored = False
            part.write(state.tx)
            others += [] if account else [part]
    return others


def _part(roster: Roster, id: bytes, slots: set[int]) -> Roster:
    part = copy(roster)
    part.id, part.left = id, len(slots)
    part.gone = bytearray(slot not in slots for slot in range(len(roster.gone)))
    part.terms = {slot: terms for slot, terms in roster.terms.items() if slot in slots}
    return part


def split_arrival(state: State, arrival: Arrival) -> tuple[Arrival, dict[bytes, Arrival]]:
    """Into what can be applied, and what is to be kept for each account."""
    rest = replace(arrival, created=[], rules=[], parts=[], copying={}, revoked=[])
    rest.leases, rest.awaiting = {}, {}
    kept: dict[bytes, Arrival] = {}

    def of(node: bytes) -> Arrival:
        if node[_ID] not in state.aside:
            return rest
        if node[_ID] not in kept:
            kept[node[_ID]] = Arrival(from_events=arrival.from_events, replaying=arrival.replaying)
        return kept[node[_ID]]

    for created in arrival.created:
        of(created.identity).created.append(created)
    for rules in arrival.rules:
        of(rules.id).rules.append(rules)
    for part in arrival.parts:
        of(layout.account_id(part.name.account)).parts.append(part)
    for node, copying in arrival.copying.items():
        of(node).copying[node] = copying
    for own in kept.values():
        own.in_order = arrival.in_order
    for identity, lease in arrival.leases.items():
        of(identity).leases[identity] = lease
    for node, awaiting in arrival.awaiting.items():
        of(node).awaiting[node] = awaiting
    for node in arrival.revoked:
        of(node).revoked.append(node)
    return rest, kept


def keep_arrivals(state: State, key: bytes, kept: dict[bytes, Arrival]) -> None:
    """`key` is that of a row of the arrival that they came in."""
    for account, arrival in kept.items():
        keep(state.tx, account, ARRIVAL, key[1:-2], pack(arrival))

"""The leases of accounts that are set aside: their results, and their slots under total limits.

Such a lease does not expire, so the first result that ends it is sure to count. But it gives up its
slot when it would have expired, or one account's fault would fill a total for everyone.
"""

from contextlib import suppress

import msgspec

from fairlane.dequeue.scheduler.scopes import AsideLease
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import Settlement
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import RESULT, is_kept, keep
from fairlane.fdb_layer.queues import decode_name
from fairlane.fdb_layer.rosters import ID_BYTES, Roster
from fairlane.schemas.defaults import TierFunction
from fairlane.schemas.leases import OK, RETRY, Result, ResultStatus
from fairlane.schemas.times import to_datetime

_ID = slice(layout.ACCOUNT_BYTES)
_RENEWAL, _END = b"\x00", b"\x01"  # the last byte of a kept result's name

decode_result = msgspec.json.Decoder(Result).decode


def note_leases(state: State, rosters: list[Roster]) -> None:
    """When the database is loaded. As after an outage, each gets one more `ttl`."""
    found = [
        (identity, grant, slot, grant.terms.get(slot) or grant.holder)
        for grant in rosters
        if grant.holder
        for slot, identity in grant.present()
        if identity[_ID] in state.aside
    ]
    names = state.tx.get_many([layout.NAMES + x[: layout.FUNCTION_BYTES] for x, *_ in found])
    kept = state.tx.scan_many(
        [layout.under(layout.KEPT + x[_ID] + RESULT + x + y.id[:ID_BYTES], 2) for x, y, *_ in found]
    )
    for (identity, grant, slot, terms), name, rows in zip(found, names, kept, strict=True):
        lease = state.leases_aside[identity] = AsideLease(grant, TierFunction("", ""))
        with suppress(msgspec.DecodeError):  # such a row may be why it is set aside
            lease.total = TierFunction(grant.tiers[slot], decode_name(name or b"").function)
            if not any(key[-3:-2] == _END for key, _ in rows):
                ttl = decode_result(rows[0][1]).ttl if rows else None
                _count(state, lease, state.now_ms + (round(ttl * 1000) if ttl else terms.ttl_ms))


def keep_result(state: State, settlement: Settlement) -> ResultStatus:
    identity, grant, result = settlement
    lease, account = state.leases_aside.get(identity), identity[_ID]
    if not (result and lease and lease.grant.holder and lease.grant.id.startswith(grant)):
        return RETRY  # only its record could say
    if result.outcome == "step" or is_kept(state.tx, account, RESULT, identity + grant + _END):
        return RETRY
    kind = _RENEWAL if result.outcome == "extend" else _END
    keep(state.tx, account, RESULT, identity + grant + kind, msgspec.json.encode(result))
    if kind == _END:
        _count(state, lease, 0)
        return OK
    ttl_ms = round(result.ttl * 1000) if result.ttl else lease.grant.holder.ttl_ms
    _count(state, lease, state.now_ms + ttl_ms)
    return ResultStatus("ok", to_datetime(state.now_ms + ttl_ms), False)


def free_lapsed_slots(state: State) -> None:
    for lease in state.leases_aside.values() if state.defaults.totals else ():
        if 0 < lease.counted_until_ms <= state.now_ms:
            _count(state, lease, 0)


def forget_leases(state: State, account: bytes) -> None:
    """It resumes, and they are loaded as any others."""
    for identity in [x for x in state.leases_aside if x.startswith(account)]:
        _count(state, state.leases_aside.pop(identity), 0)


def _count(state: State, lease: AsideLease, until_ms: int) -> None:
    state.count_running(lease.total, bool(until_ms) - bool(lease.counted_until_ms))
    lease.counted_until_ms = until_ms

"""Ending and extending leases: results, expiry and revocation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from random import Random

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox.completing import complete_shared
from fairlane.fdb_layer.inbox.filing import split_grants
from fairlane.fdb_layer.queue import items
from fairlane.fdb_layer.queue.deadlines import handed_back
from fairlane.fdb_layer.queue.exclusion import resolve_keys
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import (
    Grant,
    Leased,
    Settlement,
    decode_grant,
    receipt_of,
    write_grant,
)
from fairlane.fdb_layer.queue.pauses import pause_for_handler
from fairlane.fdb_layer.queue.purged import with_purge
from fairlane.fdb_layer.queue.results import with_values, write_result
from fairlane.schemas.history import new_run
from fairlane.schemas.leases import LOST, OK, RETRY, Result, ResultStatus, json_of
from fairlane.schemas.limits import MAX_ERROR_CHARS
from fairlane.schemas.messages import Ended, pack
from fairlane.schemas.records import (
    FunctionName,
    ItemState,
    Mark,
    Record,
    completed,
    ending_mark,
    history_after,
    stopped,
    with_endings,
    with_progress,
)
from fairlane.schemas.settings import Settings
from fairlane.schemas.times import to_datetime

_RELEASE = Result("", "release")
_REVOKED = Result("", "release")  # told apart by identity: its handler may have begun

# So that the transactions fit, even if each item has a key queue of its own.
_EXPIRED_LEASES = 1_000
_REVOKED_LEASES = 500
_REVOKED_GRANTS = 100

# What the records' histories may add up to in one transaction, which writes each a few times.
_HISTORY_BYTES = 1_200_000
_PLACE_BYTES = 300  # of a place in a group

_LONGEST_SPREAD_MS = 30_000


def settle(unit: UnitOfWork, settlements: Sequence[Settlement]) -> list[ResultStatus]:
    """Those that do not fit the transaction are answered RETRY."""
    done = complete_shared(unit, settlements)
    if len(done) == len(settlements):
        return [OK] * len(done)
    rest = [each for place, each in enumerate(settlements) if place not in done]
    references = list(dict.fromkeys(settlement.reference for settlement in rest))
    statuses = iter(_Settling(unit, read_grants(unit, references)).run(rest))
    return [OK if place in done else next(statuses) for place in range(len(settlements))]


def expire(
    unit: UnitOfWork, until_ms: Mapping[bytes, int]
) -> tuple[list[Settlement], list[tuple[FunctionName, str]]]:
    """Take back each grant's leases that ran out by its time,. Some may be left.

    Returns those leases, and the function and id of each item that became a dead letter.
    A lease that ran out later was renewed later, so it may still be within an outage's grace.
    """
    grants = read_grants(unit, list(until_ms))
    settlements = [
        Settlement(reference, item, None)
        for reference, grant in grants.items()
        for item, lease in grant.leases.items()
        if lease.expires_ms <= min(until_ms[reference], unit.now_ms)
    ][:_EXPIRED_LEASES]
    settling = _Settling(unit, grants)
    statuses = settling.run(settlements)
    return settlements[: len(statuses) - statuses.count(RETRY)], [
        (unit.functions[node].info.name, record.id)
        for node, records in settling.ended.items()
        for record in records
        if record.item and record.item.dead
    ]


def first_grants(grants: Iterable[tuple[bytes, Grant]]) -> list[bytes]:
    """The references of as many as one transaction can revoke."""
    references, leases = [], 0
    for reference, grant in islice(grants, _REVOKED_GRANTS):
        references.append(reference)
        leases += len(grant.leases)
        if leases >= _REVOKED_LEASES:
            break
    return references


def revoke(unit: UnitOfWork, references: Iterable[bytes], *, delivered: bool = True) -> None:
    """Take back these grants' leases, at no cost to their items. Some may be left."""
    grants = read_grants(unit, list(references))
    settlements = [
        Settlement(reference, item, _REVOKED if delivered else _RELEASE)
        for reference, grant in grants.items()
        for item in grant.leases
    ]
    _Settling(unit, grants, receipts=False).run(settlements)


def read_grants(unit: UnitOfWork, references: Sequence[bytes]) -> dict[bytes, Grant]:
    split_grants(unit, references)
    values = unit.tx.get_many([layout.GRANTS + reference for reference in references])
    return {
        each: decode_grant(value) for each, value in zip(references, values, strict=True) if value
    }


def backoff_ms(settings: Settings, failures: int, rng: Random) -> int:
    backoff = settings.backoff
    ceiling = min(backoff.max, backoff.base * 2.0 ** min(failures - 1, 60))
    return round(1000 * ceiling * rng.uniform(0.5, 1))


class _Settling:
    def __init__(self, unit: UnitOfWork, grants: dict[bytes, Grant], receipts: bool = True) -> None:
        self.unit = unit
        self.grants = grants
        self.receipts = receipts
        self.records: dict[bytes, Record] = {}
        self.ended: dict[bytes, list[Record]] = defaultdict(list)
        self.spent_ms: dict[bytes, int] = defaultdict(int)
        self.results: dict[tuple[bytes, str], bytes] = {}  # by function and id
        self.changed: dict[bytes, Grant] = {}
        self.room = _HISTORY_BYTES

    def run(self, settlements: Sequence[Settlement]) -> list[ResultStatus]:
        unit = self.unit
        unit.load_functions({each[: layout.FUNCTION_BYTES]: 0 for each in self.grants})
        leases = [
            (
                each,
                grant.leases.get(each.item) if (grant := self.grants.get(each.reference)) else None,
            )
            for each in settlements
        ]
        self._load_key_queues(leases)
        # A completion wins over whatever happened during its lease, so it reads no record.
        keys = [
            _record_key(settlement)
            for settlement, lease in leases
            if not (lease and settlement.result and settlement.result.outcome == "complete")
            or unit.functions[settlement.reference[: layout.FUNCTION_BYTES]].info.regrouped
        ]
        for key, value in zip(keys, unit.tx.get_many(keys), strict=True):
            if value:
                record, function = (
                    items.decode_record(value),
                    unit.functions.get(layout.function_of(key)),
                )
                self.records[key] = with_purge(unit, function, record) if function else record
        statuses = [self._settle(each) if self.room > 0 else RETRY for each in settlements]
        for reference, grant in self.changed.items():
            write_grant(unit.tx, reference, grant)
        for node, records in self.ended.items():
            function = unit.functions[node]
            function.end(len(records), self.spent_ms[node])
            name, since = function.info.name, function.account.known_home.since
            plain = [record for record in records if (node, record.id) not in self.results]
            if plain:
                unit.outbox.add_records(name, since, plain)
            for record in records if self.results else ():
                if value := self.results.get((node, record.id)):
                    write_result(unit, node, record, value)
                    unit.outbox.add(Ended(name, since, [record], result=value))
        resolve_keys(unit)
        return statuses

    def _load_key_queues(self, leases: list[tuple[Settlement, Leased | None]]) -> None:
        needed, counted = {}, []
        for settlement, lease in leases:
            if lease and (key := lease.item.key) is not None:
                function = self.unit.functions[settlement.reference[: layout.FUNCTION_BYTES]]
                node = layout.key_queue_id(function.id, key)
                outcome = settlement.result.outcome if settlement.result else None
                if outcome == "complete" and not function.limits_keys:
                    counted.append((function, node))
                elif outcome != "extend":
                    needed[node] = 0
        self.unit.load_key_queues(needed)
        for function, node in counted:
            self.unit.assume_key_queue(function, node)

    def _settle(self, settlement: Settlement) -> ResultStatus:
        unit, result = self.unit, settlement.result
        key, grant = _record_key(settlement), self.grants.get(settlement.reference)
        lease = grant.leases.get(settlement.item) if grant else None
        receipt = (
            receipt_of(settlement.reference, result.outcome) if result and self.receipts else b""
        )
        if grant is None or lease is None:
            return OK if key in self.records and self.records[key].receipt == receipt else LOST
        self.changed[settlement.reference] = grant
        item = lease.item
        if result and result.outcome == "extend":
            if result.ttl is not None:
                grant.ttl_ms = round(result.ttl * 1000)
            if result.alone is not None:
                lease.alone = result.alone
            if progress := json_of(result.progress):
                self.records[key] = with_progress(self.records[key], item, progress, unit.now_ms)
                unit.tx.set(key, value := pack(self.records[key]))
                self.room -= len(value)
            lease.expires_ms = unit.now_ms + grant.ttl_ms
            unit.wake_scanners |= lease.expires_ms < grant.expires_ms
            return ResultStatus("ok", to_datetime(lease.expires_ms), self.records[key].closes(item))
        del grant.leases[settlement.item]
        unit.total_limits.end(grant.total)
        function = unit.functions[settlement.reference[: layout.FUNCTION_BYTES]]
        if result and result.outcome == "complete":
            before = self.records.get(key, lease.record)
            record = completed(before, self._mark(item), receipt)
        else:
            before = replace(self.records[key], receipt=receipt)
            record = self._unfinished(function, before, lease, settlement)
        outcome = result.outcome if result else "expired"
        error = (result.error or "failed") if result and outcome == "fail" else ""
        run = new_run(grant.started_ms, unit.now_ms, grant.executor, outcome, error)
        history = history_after(before, item, run)
        if result and (history := with_values(history, result)).result_size:
            self.results[function.id, record.id] = json_of(result.result)
        record = replace(record, history=history)
        if record.groups:
            record = with_endings(record)
        self.room -= history.size + _PLACE_BYTES * len(record.groups)
        self.records[key] = record
        items.write_record(unit, function, key, record)
        if record.item:
            items.file_item(unit, function, record, lease.data)
        else:
            items.drop_item(unit, function, item)
        if item.key is not None:
            items.queue_of(unit, function, item).end(1, 0)
        if result and result.pause:
            until_ms = unit.now_ms + round((result.delay or 0) * 1000)
            pause_for_handler(unit, function, item.key, result.pause, until_ms)
        self.ended[function.id].append(record)
        self.spent_ms[function.id] += max(0, unit.now_ms - grant.started_ms)
        return OK

    def _mark(self, item: ItemState) -> Mark:
        return ending_mark(item, self.unit.now_ms, self.unit.window_ms)

    def _unfinished(
        self, function: Function, record: Record, lease: Leased, settlement: Settlement
    ) -> Record:
        """The record after a lease that ended in anything but completion."""
        item, result, now_ms = lease.item, settlement.result, self.unit.now_ms
        if record.closes(item):
            self.unit.count_skip(record)
            return stopped(record, self._mark(item))
        if result and result.outcome == "release" and not (result.held or result is _REVOKED):
            item = handed_back(item)
        settings = function.settings
        actions = (record.redrive, record.discard)
        item = replace(
            item,
            revision=item.revision + 1,
            due_ms=lease.record.due_ms(item),
            scheduled=lease.record.schedule.stamp if lease.record.schedule else item.scheduled,
            acted_on=max((action.stamp for action in actions if action), default=item.acted_on),
            death=None,
        )
        dead = False
        if result is None:
            expiries = item.expiries + 1
            grant = self.grants[settlement.reference]
            error = (
                f"lease expired (expiry {expiries}): executor `{grant.executor}` stopped or froze"
            )
            item = replace(item, expiries=expiries, error=error)
            dead = expiries >= settings.max_expiries
            if grant.alone_from and not lease.alone and settings.max_expiries > 1:
                # Another item may have killed the executor. So this one gets another run, at a
                # random time, or the two would be leased together again.
                spread_ms = self.unit.database.rng.randrange(min(grant.ttl_ms, _LONGEST_SPREAD_MS))
                item, dead = replace(item, due_ms=now_ms + spread_ms), False
        elif result.outcome == "fail":
            attempts = item.attempts + 1
            delay_ms = (
                backoff_ms(settings, attempts, self.unit.database.rng)
                if result.delay is None
                else round(result.delay * 1000)
            )
            error = (result.error or "failed")[:MAX_ERROR_CHARS]
            item = replace(item, attempts=attempts, error=error, due_ms=now_ms + delay_ms)
            dead = result.fatal or attempts >= (item.max_attempts or settings.max_attempts)
        elif result.outcome == "snooze":
            item = replace(item, due_ms=now_ms + round((result.delay or 0) * 1000))
        if dead:
            death = settlement.reference[layout.FUNCTION_BYTES :].hex()
            item = replace(item, dead=True, death=death, died_ms=now_ms)
        return replace(record, item=item)


def _record_key(settlement: Settlement) -> bytes:
    return layout.RECORDS + settlement.reference[: layout.FUNCTION_BYTES] + settlement.item

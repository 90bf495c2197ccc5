"""Ending and extending leases: results, retries, dead letters and revocation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from heapq import heappush
from random import Random

from msgspec.structs import replace

from fairlane.dequeue.scheduler.aside_leases import keep_result
from fairlane.dequeue.scheduler.deadlines import handed_back
from fairlane.dequeue.scheduler.exclusion import resolve_keys
from fairlane.dequeue.scheduler.items import (
    drop_item,
    place_item,
    store_terms,
    write_record,
    write_result,
)
from fairlane.dequeue.scheduler.keep_data import data_to_keep, keep_data, with_kept_data
from fairlane.dequeue.scheduler.keys import charge_end
from fairlane.dequeue.scheduler.late_results import FORCED_LETTER, answer_late
from fairlane.dequeue.scheduler.pauses import pause_for_handler
from fairlane.dequeue.scheduler.purged import with_purge
from fairlane.dequeue.scheduler.scopes import Function, Running
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import Settlement
from fairlane.dequeue.scheduler.workflows.parking import after_lease
from fairlane.dequeue.scheduler.workflows.steps import take_steps
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.receipts import keep_receipts
from fairlane.fdb_layer.rosters import ID_BYTES
from fairlane.schemas import usage
from fairlane.schemas.history import History, new_run
from fairlane.schemas.leases import LOST, OK, Result, ResultStatus, fault_in, json_of
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_PROGRESS_BYTES, MAX_RESULT_BYTES
from fairlane.schemas.messages import Ended, pack
from fairlane.schemas.records import (
    Copy,
    FunctionName,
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

RELEASED = Result("", "release", held=0)
REVOKED = Result("", "release")  # told apart by identity: its handler may have begun
FORCED = Result("", "release")  # likewise: a forced cancel has ended it
MOVING = Result("", "release")  # likewise: it goes on in another database

_LONGEST_SPREAD_MS = 30_000
_LOGGED_PROGRESS_MS = 10_000  # how often a running item's progress goes to the log, for a replay


def settle(state: State, settlements: Sequence[Settlement]) -> list[ResultStatus]:
    functions, leases = state.functions, []
    for identity, grant, _ in settlements:
        function = functions.get(identity[: layout.FUNCTION_BYTES])
        lease = function.leases.get(identity) if function else None
        # The id of a roster that a migration has made goes on after its grant's.
        leases.append(lease if lease and lease.grant.id.startswith(grant) else None)
    late: dict[int, Settlement] = {}
    ended: dict[Function, list[Record]] = defaultdict(list)
    statuses: list[ResultStatus] = []
    for (identity, grant, result), lease in zip(settlements, leases, strict=True):
        receipt = b""
        if result and result is not RELEASED and result is not REVOKED:
            receipt = grant + (FORCED_LETTER if result is FORCED else result.outcome[0].encode())
        if lease is None or lease.grant.gone[lease.slot]:
            late[len(statuses)] = Settlement(identity, grant, result)
            statuses.append(LOST)
            continue
        function = functions[identity[: layout.FUNCTION_BYTES]]
        if result and result.outcome == "extend":
            statuses.append(_extend(state, function, lease, result))
            continue
        if result and result.outcome == "step":
            statuses.append(take_steps(state, function, lease.entry, result, backoff_ms))
            continue
        record = _end(state, function, lease, result, receipt)
        if result and record.history and record.history.result_size:
            value = json_of(result.result)
            write_result(state, function.id, record, value)
            since = function.account.known_home.since
            state.outbox.add(Ended(function.info.name, since, [record], result=value))
        else:
            ended[function].append(record)
        statuses.append(OK)
    for function, records in ended.items():
        state.outbox.add_records(function.info.name, function.account.known_home.since, records)
    resolve_keys(state)
    for place in [x for x, y in late.items() if y.identity[: layout.ACCOUNT_BYTES] in state.aside]:
        statuses[place] = keep_result(state, late.pop(place))
    if late:
        for place, status in zip(late, answer_late(state, list(late.values())), strict=True):
            statuses[place] = status
    return statuses


def end_leases(state: State, leases: Iterable[Running], result: Result | None) -> None:
    settle(state, [Settlement(x.entry.identity, x.grant.id[:ID_BYTES], result) for x in leases])


def drop_ended_leases(state: State, logged: Mapping[FunctionName, Sequence[Copy]]) -> None:
    """An older copy of a database has leases whose ends are in the log. Merge `logged` next."""
    for name, copies in logged.items():
        function = state.named(name)
        for copy in copies if function.leases else ():
            lease = function.leases.get(function.id + layout.digest(copy.record.id))
            if lease and (history := copy.record.history):
                entry = lease.entry
                if history.stamp == entry.item.stamp and history.revision > entry.item.revision:
                    free_slots(state, function, lease, None)
                    place_item(state, function, entry.identity, entry.record, entry.data)


def backoff_ms(settings: Settings, failures: int, rng: Random) -> int:
    backoff = settings.backoff
    ceiling = min(backoff.max, backoff.base * 2.0 ** min(failures - 1, 60))
    return round(1000 * ceiling * rng.uniform(0.5, 1))


def _extend(state: State, function: Function, lease: Running, result: Result) -> ResultStatus:
    entry, terms = lease.entry, lease.terms
    if result.ttl is not None:
        terms.ttl_ms = round(result.ttl * 1000)
    if result.alone is not None:
        terms.alone = result.alone
    if state.now_ms + terms.ttl_ms < terms.expires_ms:
        heappush(state.expiries, (state.now_ms + terms.ttl_ms, lease.grant.id))
    terms.expires_ms = state.now_ms + terms.ttl_ms
    store_terms(state, lease)
    if progress := json_of(result.progress):
        saved_ms = entry.record.history.at_ms if entry.record.history else 0
        record = entry.record = with_progress(entry.record, entry.item, progress, state.now_ms)
        if saved_ms // _LOGGED_PROGRESS_MS != state.now_ms // _LOGGED_PROGRESS_MS:
            told = Record(record.id, receipt=record.receipt, history=record.history)
            state.outbox.add_records(function.info.name, function.account.known_home.since, [told])
        state.tx.set(layout.RECORDS + entry.identity, pack(Copy(entry.record, entry.data)))
    cancelled = with_purge(state, function, entry.record).closes(entry.item)
    return ResultStatus("ok", to_datetime(terms.expires_ms), cancelled)


def _end(
    state: State, function: Function, lease: Running, result: Result | None, receipt: bytes
) -> Record:
    entry, holder, now_ms = lease.entry, lease.holder, state.now_ms
    item, before = entry.item, entry.record
    if before.receipt:
        keep_receipts(state.tx, now_ms, [entry.identity + before.receipt])
    outcome = result.outcome if result else "expired"
    error = (result.error or "failed") if result and outcome == "fail" else ""
    run = new_run(holder.started_ms, now_ms, holder.executor, outcome, error)
    if outcome != "complete":  # a completion wins over whatever happened during its lease
        before = replace(with_purge(state, function, before), receipt=receipt)
    history = history_after(before, item, run)
    if result and result.has_values:
        history = _with_values(history, result)
    kept = b""
    if outcome == "complete":
        if function.settings.keep_data:
            history = with_kept_data(history, item)
        record = completed(before, ending_mark(item, now_ms, state.window_ms), receipt, history)
        if history.data_size:
            kept = data_to_keep(state, function.id, record, Copy(before, entry.data))
    else:
        record = replace(_unfinished(state, function, before, lease, result), history=history)
        if result and (result.steps or outcome == "park"):
            record = after_lease(state, function, record, result)
    if item.key is not None:
        state.last_ends.note(entry.queue, record.id)
    if record.groups:
        record = with_endings(record)
    entry.record = record
    free_slots(state, function, lease, result)
    _count_run(state, function, lease, result, record)
    write_record(state, function, entry.identity, record, entry.data)
    if record.item:
        place_item(state, function, entry.identity, record, entry.data)
        if record.item.dead and result is None:
            state.deaths.append((function.info.name, record.id))
    else:
        drop_item(state, function, item)
        if kept:
            keep_data(state, function.id, record, kept)
    if result and result.pause:
        until_ms = now_ms + round((result.delay or 0) * 1000)
        pause_for_handler(state, function, item.key, result.pause, until_ms)
    return record


def _count_run(
    state: State, function: Function, lease: Running, result: Result | None, record: Record
) -> None:
    if result is None:
        held_ms = _renewed_ms(lease)
    elif result.outcome == "release" and not (result.held or result is REVOKED or result is FORCED):
        return  # it was handed back before it began
    elif result.held is None:
        held_ms = state.now_ms - lease.holder.started_ms
    else:
        held_ms = round(1000 * result.held)
    how = usage.DEAD if record.item and record.item.dead else usage.UNFINISHED
    if result and result.outcome == "complete":
        how = usage.COMPLETED
    subject = usage.pack_subject((function.info.name, function.account.known_home.since))
    state.book.subjects.append(function.id[:1] + subject)
    state.book.runs.append(max(0, held_ms) << usage.HOW_BITS | how)


def _renewed_ms(lease: Running) -> int:
    """How long it had run at its last renewal."""
    return max(0, lease.terms.expires_ms - lease.terms.ttl_ms - lease.holder.started_ms)


def _may_be_bystander(function: Function, lease: Running) -> bool:
    """Of an expired lease. Most jobs that die with an executor that renews are not the cause."""
    first = not lease.entry.item.expiries
    return first and lease.holder.runs_alone and function.settings.max_expiries > 1


def free_slots(state: State, function: Function, lease: Running, result: Result | None) -> None:
    account, queue, grant = function.account, function.queues[lease.entry.queue], lease.grant
    del function.leases[lease.entry.identity]
    grant.remove(lease.slot)
    state.rosters[grant] = None
    if not grant.left:
        del state.grants[grant.id]
    queue.running -= 1
    function.running -= 1
    account.running -= 1
    if (running := state.running.pop(lease.total) - 1) > 0:
        state.running[lease.total] = running
    if state.totals and lease.total in state.totals:
        state.totals[lease.total].running -= 1
    if queue.keyed or len(function.ready) > 1:
        state.touched_queues[queue] = None
    if function.concurrency is not None or (function.ready and account.concurrency is not None):
        state.touched_functions[function] = None
    if account.blocked:
        state.touched_accounts[account] = None
    spent_ms = max(0, state.now_ms - lease.holder.started_ms)
    lasted_ms: float = spent_ms
    whole = result is None or result.outcome != "release"
    if result and result.held is not None:  # round trips would otherwise weigh on short jobs
        lasted_ms = min(spent_ms, 1000 * result.held)
    elif result is None and _may_be_bystander(function, lease):
        lasted_ms, whole = _renewed_ms(lease), False
    charge_end(queue, lease, lasted_ms, whole)
    if lease.charge:
        state.ended[lease.charge, whole].append(lasted_ms)
    if result is MOVING:
        return
    function.seen_ms = state.now_ms
    state.leases_ended += 1
    state.spent_ms += spent_ms


def _with_values(history: History, result: Result) -> History:
    """Add what an executor has sent. A value that cannot be kept never undoes a completion."""
    progress = json_of(result.progress)
    if progress and not fault_in("progress", progress, MAX_PROGRESS_BYTES):
        history = replace(history, progress=progress)
    if result.outcome != "complete":
        return history
    value = json_of(result.result)
    error = result.result_error or fault_in("result", value, MAX_RESULT_BYTES)
    size = 0 if error else len(value)
    return replace(history, result_size=size, result_error=error[:MAX_ERROR_CHARS])


def _unfinished(
    state: State, function: Function, record: Record, lease: Running, result: Result | None
) -> Record:
    """The record after a lease that ended in anything but completion."""
    item, terms, now_ms, settings = lease.entry.item, lease.terms, state.now_ms, function.settings
    if record.closes(item):
        state.count_skip(record)
        return stopped(record, ending_mark(item, now_ms, state.window_ms))
    if result and result.outcome == "release" and not (result.held or result is REVOKED):
        item = handed_back(item)
    actions = (record.redrive, record.discard)
    item = replace(
        item,
        revision=item.revision + 1,
        due_ms=terms.due_ms,
        scheduled=terms.scheduled,
        acted_on=max((action.stamp for action in actions if action), default=item.acted_on),
        death=None,
    )
    dead = False
    if result is None:
        expiries, executor = item.expiries + 1, lease.holder.executor
        error = f"lease expired (expiry {expiries}): executor `{executor}` stopped or froze"
        item = replace(item, expiries=expiries, error=error)
        dead = expiries >= settings.max_expiries
        if lease.holder.runs_alone and not terms.alone and settings.max_expiries > 1:
            # Another item may have killed the executor. So this one gets another run, at a
            # random time, or the two would be leased together again.
            spread_ms = state.rng.randrange(min(terms.ttl_ms, _LONGEST_SPREAD_MS))
            item, dead = replace(item, due_ms=now_ms + spread_ms), False
    elif result.outcome == "fail":
        attempts = item.attempts + 1
        delay_ms = (
            backoff_ms(settings, attempts, state.rng)
            if result.delay is None
            else round(result.delay * 1000)
        )
        error = (result.error or "failed")[:MAX_ERROR_CHARS]
        item = replace(item, attempts=attempts, error=error, due_ms=now_ms + delay_ms)
        dead = result.fatal or attempts >= (item.max_attempts or settings.max_attempts)
    elif result.outcome == "snooze":
        item = replace(item, due_ms=now_ms + round((result.delay or 0) * 1000))
    if dead:
        item = replace(item, dead=True, death=lease.grant.id.hex(), died_ms=now_ms)
    return replace(record, item=item)

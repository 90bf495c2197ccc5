"""Changing a database's defaults, and the review of backlogs that follows a change.

Nothing is written for each account. Every transaction reads the defaults' version, so a tighter
limit holds at once. Work that a function's old settings had parked has no pointer, though, and no
transaction would come upon it. The review visits those functions, a page at a time. It also counts
the running leases for a new `total_concurrency`, and finds the accounts near a new `max_queued`.
"""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.inbox import revisions
from fairlane.fdb_layer.meta import read_topology
from fairlane.fdb_layer.queue import backlog_watch, notices, total_counting
from fairlane.fdb_layer.queue.function import decode_name
from fairlane.schemas.defaults import Default, DefaultsTable
from fairlane.schemas.events import Defaults
from fairlane.schemas.messages import Defaulted, pack
from fairlane.schemas.routes import Assignment
from fairlane.schemas.stamps import Stamped

_PAGE_NAMES = 2_000
_PAGE_FUNCTIONS = 200
_MOST_NAMED = 200  # so that the review fits a row


class _Review(Struct):
    functions: list[str] | None = []  # the names to visit; None for all
    cursor: bytes = b""
    again: bool = False  # a change came in the middle, so the first pages must be done again
    # Where the passes over grants and over accounts go on, if they are needed.
    grants: bytes | None = None
    accounts: bytes | None = None


_decode_review = msgspec.msgpack.Decoder(_Review).decode


def copies_for(
    databases: Iterable[str], events: Sequence[Stamped]
) -> list[tuple[Assignment, Stamped]]:
    """The forwards that give these databases events which are for all of them."""
    return [(_address(name), each) for name in databases for each in events]


def to_pass_on(unit: UnitOfWork, events: Sequence[Stamped]) -> list[tuple[Assignment, Stamped]]:
    """The first database to read a `defaults` or `erase` event passes it to all the others."""
    name = unit.database.name
    first = [each for each in events if each.via != _address(name)]
    if not first:
        return []
    # The stored list has the databases that were added after this process started.
    topology = read_topology(unit.tx)
    others = {*unit.database.config.databases, *(topology.databases if topology else ())}
    return copies_for(sorted(others - {name}), first)


def _address(database: str) -> Assignment:
    """A forward names its account's place. These have no account, so the shard is made up."""
    return Assignment("defaults-0", database, 1)


def defaults_in(events: Iterable[Stamped]) -> list[Default]:
    return [
        Default.by(each.event, each.stamp) for each in events if isinstance(each.event, Defaults)
    ]


def store_defaults(unit: UnitOfWork, defaults: Sequence[Default]) -> None:
    """Merge them in: for each setting, the later stamp wins."""
    old = unit.defaults
    changed = old.changed_by(defaults)
    if not changed:
        return
    tx, rng = unit.tx, unit.database.rng
    functions = []
    for default in changed:
        tx.set(layout.default_key(default.tier, default.function), pack(default))
        unit.outbox.add(Defaulted(default))
        before = old.by_scope.get(default.scope)
        stamps, earlier = default.stamps(), before.stamps() if before else {}
        reweighed = default.function is None and stamps.get("weight") != earlier.get("weight")
        unit.notify(notices.for_all(notices.reconfigured if reweighed else notices.freed))
        if default.function is not None and stamps != earlier:
            functions.append(default.function)
    tx.set(layout.DEFAULTS_VERSION, rng.randbytes(8))
    revisions.revise_all(tx, rng)
    unit.use_defaults(old.including(changed))
    _start_review(unit, old, functions)


def _start_review(unit: UnitOfWork, old: DefaultsTable, functions: list[str]) -> None:
    value = unit.tx.get(layout.DEFAULTS_REVIEW)
    review = _decode_review(value) if value else _Review()
    if functions:
        review.again = bool(review.cursor)
        if review.functions is not None:
            names = sorted({*review.functions, *functions})
            review.functions = names if len(names) <= _MOST_NAMED else None
    for name in sorted(unit.defaults.counted - old.counted):
        total_counting.begin_counting(unit, name)
        review.grants = total_counting.FIRST_PAGE
    if _max_queued(unit.defaults) != _max_queued(old):
        backlog_watch.note_use(unit.tx)
        review.accounts = b""
    if review != _Review():
        unit.tx.set(layout.DEFAULTS_REVIEW, pack(review))


def _max_queued(defaults: DefaultsTable) -> dict[str, int]:
    return {tier: own.max_queued for tier, own in defaults.tiers.items() if own.max_queued}


def review_page(unit: UnitOfWork) -> None:
    """Take the review one step further."""
    tx = unit.tx
    value = tx.get(layout.DEFAULTS_REVIEW)
    if value is None:
        return
    review = _decode_review(value)
    if review.grants is not None:
        review.grants = total_counting.count_page(unit, review.grants)
    elif review.accounts is not None:
        review.accounts = backlog_watch.review_page(tx, unit.defaults, review.accounts)
    else:
        _review_functions(unit, review)
    if review == _Review():
        tx.clear(layout.DEFAULTS_REVIEW)
    else:
        tx.set(layout.DEFAULTS_REVIEW, pack(review))


def _review_functions(unit: UnitOfWork, review: _Review) -> None:
    """Refresh the pointers of some functions whose defaults have changed."""
    tx = unit.tx
    rows = tx.scan(layout.under(layout.NAMES, _PAGE_NAMES, review.cursor), snapshot=True)
    wanted = None if review.functions is None else set(review.functions)
    named = [
        layout.function_of(key)
        for key, name in rows
        if wanted is None or decode_name(name).function in wanted
    ]
    keys = [layout.scope_prefix(node) + layout.BACKLOG for node in named]
    busy = [
        node
        for node, backlog in zip(named, tx.get_many(keys, snapshot=True), strict=True)
        if layout.read_counters(backlog, 1)[0]
    ]
    unit.load_functions(dict.fromkeys(busy[:_PAGE_FUNCTIONS], 0))
    for node in busy[:_PAGE_FUNCTIONS]:
        unit.functions[node].follow_defaults()
    if len(busy) > _PAGE_FUNCTIONS:
        review.cursor = layout.NAMES + busy[_PAGE_FUNCTIONS]
    elif len(rows) == _PAGE_NAMES:
        review.cursor = layout.after(rows[-1][0])
    elif review.again:
        review.cursor, review.again = b"", False
    else:
        review.cursor, review.functions = b"", []

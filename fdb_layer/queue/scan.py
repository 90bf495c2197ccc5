"""What a scanner reads: pointers that are due, and leases that are about to run out."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fairlane.fdb_layer import layout, work_signal
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.inbox.rows import tag_of
from fairlane.fdb_layer.meta import status_in
from fairlane.fdb_layer.queue.function import FoundPointer, decode_pointer
from fairlane.fdb_layer.queue.grants import decode_grant, is_shared
from fairlane.fdb_layer.queue.scope import settings_in
from fairlane.fdb_layer.queue.total_limits import TotalState
from fairlane.schemas.defaults import TierFunction

EXPIRY_ROWS = 200
_GENERAL_ROWS = 100


class Expiry(NamedTuple):
    at_ms: int
    reference: bytes
    ttl_ms: int


class GrantStatus(NamedTuple):
    reference: bytes
    running: Container[bytes]  # the digests of the grant's items


@dataclass(frozen=True)
class _ListedDigests:
    """A function's items in a shared grant's list, which spares reading the grant's body."""

    function: bytes
    tags: bytes

    def __contains__(self, digest: object) -> bool:
        return isinstance(digest, bytes) and tag_of(self.function + digest) in self.tags


@dataclass
class Scan:
    ready: bool
    signal: work_signal.State
    notices: bytes
    pages: list[list[Row]]
    expiries: list[Expiry]
    reviewing: bool  # whether a change of the defaults has functions left to visit


def scan(unit: UnitOfWork, pointers: Sequence[Span], until_ms: int) -> Scan:
    tx = unit.tx
    expiring = Span(layout.EXPIRIES, layout.EXPIRIES + layout.time(until_ms + 1), EXPIRY_ROWS)
    spans = [*pointers, expiring, layout.under(layout.GENERAL, _GENERAL_ROWS)]
    *pages, expiries, general = tx.scan_many(spans, snapshot=True)
    row = dict(general).get
    status = status_in(row(layout.FORMAT), row(layout.STATUS), unit.database.name)
    start = len(layout.EXPIRIES)
    return Scan(
        status is not None and status.ready,
        work_signal.state_in(dict(general)),
        row(layout.NOTICES) or b"",
        pages,
        [
            Expiry(
                layout.time_at(key, start), key[start + layout.TIME_BYTES :], int.from_bytes(ttl)
            )
            for key, ttl in expiries
        ],
        row(layout.DEFAULTS_REVIEW) is not None,
    )


def read_grant_statuses(unit: UnitOfWork, references: Sequence[bytes]) -> list[GrantStatus]:
    keys = [layout.GRANTS + reference for reference in references]
    rows = [each[layout.FUNCTION_BYTES :] for each in references if is_shared(each)]
    values = unit.shared_grants.load(rows, keys)
    statuses = []
    for reference, value in zip(references, values, strict=True):
        function, row = reference[: layout.FUNCTION_BYTES], reference[layout.FUNCTION_BYTES :]
        running: Container[bytes] = (
            decode_grant(value).leases
            if value
            else _ListedDigests(function, unit.shared_grants.lists.get(row, b""))
        )
        statuses.append(GrantStatus(reference, running))
    return statuses


def read_weights(unit: UnitOfWork, nodes: Sequence[bytes]) -> dict[bytes, float]:
    """Of those accounts and environments that have or inherit settings in this database."""
    values = unit.tx.get_many([layout.scope_prefix(node) + layout.SETTINGS for node in nodes])
    weights = {
        node: settings_in(value).weight for node, value in zip(nodes, values, strict=True) if value
    }
    accounts = [node for node in nodes if len(node) == layout.ACCOUNT_BYTES]
    if accounts and unit.defaults.by_scope:
        unit.load_accounts(accounts)
        for account in map(unit.account, accounts):
            if account.home and not account.home.departed:
                weights[account.id] = account.settings.weight
    return weights


def read_totals(
    unit: UnitOfWork, names: Sequence[TierFunction]
) -> dict[TierFunction, TotalState | None]:
    """None for those that have no total limit."""
    unit.total_limits.load(unit.defaults, names)
    return dict.fromkeys(names) | {each.name: each for each in unit.total_limits.states()}


def found_pointer(shard: str, row: Row) -> FoundPointer:
    key, value = row
    start = len(layout.shard_prefix(shard))
    function = key[start + layout.TIME_BYTES :][: layout.FUNCTION_BYTES]
    return FoundPointer(key, function, shard, layout.time_at(key, start), decode_pointer(value))

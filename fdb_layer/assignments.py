"""The metadata database's rows: which shard each account is on."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.meta import read_status
from fairlane.schemas.erasures import base_after
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.messages import Assigned, pack
from fairlane.schemas.routes import Assignment

# As many as one outbox row holds.
PAGE = 200

decode_assignment = msgspec.msgpack.Decoder(tuple[str, Assignment]).decode


def require_directory(unit: UnitOfWork) -> None:
    name = unit.database.name
    status = read_status(unit.tx, name)
    if status is None or not status.directory:
        raise Unavailable(
            f"database `{name}` does not hold the assignments; run `fairlane init`, or "
            "`fairlane replay` if the database that held them was lost"
        )


def read_assignments(unit: UnitOfWork, accounts: Sequence[str]) -> dict[str, Assignment]:
    values = unit.tx.get_many([layout.ASSIGNMENTS + layout.account_id(each) for each in accounts])
    return dict(decode_assignment(value) for value in values if value)


def all_assignments(database: Database) -> Iterator[tuple[str, Assignment]]:
    for rows in all_rows(database, layout.ASSIGNMENTS):
        yield from (decode_assignment(value) for _, value in rows)


def read_erasures(unit: UnitOfWork, accounts: Sequence[str]) -> dict[str, bytes]:
    """The stamp of each account's last erase, or nothing."""
    keys = [layout.ACCOUNTS + layout.account_id(each) + layout.ERASED for each in accounts]
    return {x: stamp or b"" for x, stamp in zip(accounts, unit.tx.get_many(keys), strict=True)}


def assign(
    unit: UnitOfWork, proposed: Mapping[str, Assignment], erased: Mapping[str, bytes]
) -> dict[str, Assignment]:
    """Store those that are new or have a higher epoch. Return what holds afterwards."""
    stored = read_assignments(unit, list(proposed))
    newer = {
        account: assignment
        for account, assignment in proposed.items()
        if assignment.epoch > base_after(erased[account])
        if account not in stored or assignment.epoch > stored[account].epoch
    }
    for account, assignment in newer.items():
        unit.tx.set(layout.ASSIGNMENTS + layout.account_id(account), pack((account, assignment)))
    if newer:
        unit.outbox.add(Assigned(newer))
    return stored | newer

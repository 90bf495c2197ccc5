"""How far an account's erase has come in each database."""

from fairlane._operations.fanout import Fanout
from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas.erasures import erasure_before
from fairlane.schemas.errors import NotFound
from fairlane.schemas.reports import ErasureStatus
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.times import to_datetime

_HELD_ROWS = 200


def erasure_status(fanout: Fanout, account: str) -> ErasureStatus:
    node = layout.account_id(account)

    def read(unit: UnitOfWork) -> tuple[bytes, bool]:
        """The stamp that the database knows, and whether it has anything older left."""
        scope = unit.account(node)
        events = held.read_held(unit.tx, node, _HELD_ROWS)
        left = scope.being_erased or bool(unit.tx.scan(layout.under(layout.ERASED_USAGE + node, 1)))
        return scope.erased, left or any(x.stamp <= scope.erased for _, x in events)

    found = fanout.each(lambda database: database.view(read))
    latest = max((stamp for stamp, _ in found.values()), default=b"")
    pending = [
        name
        for name in fanout.backend.databases
        # One that was added since has no stamp, and never had the account.
        if name not in found
        or found[name][1]
        or (found[name][0] < latest and fanout.statuses[name].prepared_ms <= stamp_ms(latest))
    ]
    return ErasureStatus(
        account=account,
        erased_at=to_datetime(stamp_ms(latest)) if latest else None,
        finished=bool(latest) and not pending,
        pending=pending,
    )


def last_erase_ms(fanout: Fanout, account: str) -> int:
    """When it was last erased, or 0. Only the metadata's and the account's databases are asked."""

    def read(unit: UnitOfWork) -> bytes:
        return unit.account(layout.account_id(account)).erased

    try:
        at, sides, missing = fanout.follow(account, read)
    except NotFound:  # the metadata's database has said so, and it keeps the erase's stamp
        name = fanout.backend.config.metadata_database
        latest = fanout.backend.databases[name].view(read)
    else:
        if missing:
            raise fanout.unavailable(missing)
        stamps = [side.found for side in sides.values()]
        latest = max([*stamps, erasure_before(at.epoch) if at else b""])
    return stamp_ms(latest) if latest else 0

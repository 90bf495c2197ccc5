"""How far a group has come, as one database has counted it."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.groups import rows
from fairlane.fdb_layer.groups.ending import standing_of
from fairlane.schemas.groups import Ending
from fairlane.schemas.reports import GroupStatus


def view_group(unit: UnitOfWork, account: str, id: str) -> GroupStatus | None:
    standing = standing_of(unit, rows.group_prefix(layout.account_id(account), id))
    if standing is None:
        return None
    counts = standing.counts
    return GroupStatus(
        account=account,
        id=id,
        size=standing.header.size,
        pending=counts[Ending.PENDING],
        completed=counts[Ending.COMPLETED],
        dead=counts[Ending.DEAD],
        cancelled=counts[Ending.CANCELLED],
        skipped=counts[Ending.SKIPPED],
        finished=standing.finished,
        was_cancelled=standing.header.is_cancelled(rows.span_ms(unit.window_ms)),
    )

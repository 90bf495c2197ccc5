"""How far a group has come, as one database has counted it."""

from fairlane.dequeue.scheduler.groups.ending import standing_of
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.groups import group_prefix, span_ms
from fairlane.schemas.groups import Ending
from fairlane.schemas.reports import GroupStatus


def view_group(unit: UnitOfWork, account: str, id: str) -> GroupStatus | None:
    standing = standing_of(look_at(unit), group_prefix(layout.account_id(account), id))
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
        was_cancelled=standing.header.is_cancelled(span_ms(unit.window_ms)),
    )

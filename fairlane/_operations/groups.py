"""How far a group has come."""

from functools import partial

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import account_parts
from fairlane.dequeue.views.groups import view_group
from fairlane.schemas.errors import NotFound
from fairlane.schemas.reports import GroupStatus


def group_status(fanout: Fanout, account: str, id: str) -> GroupStatus:
    read = partial(view_group, account=account, id=id)
    found = filter(None, account_parts(fanout, account, read))
    # During a move each database has counted the members that it has seen end.
    status = max(found, key=lambda each: each.size - each.pending, default=None)
    if status is None:
        raise NotFound(
            f"account `{account}` has no group `{id}`: it was never enqueued, has not yet been "
            "applied from the log, or ended before the dedupe window"
        )
    return status

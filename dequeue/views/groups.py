"""How far a group has come, as one database has counted it."""

from fairlane.dequeue.scheduler.groups.ending import standing_of
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.groups import group_prefix, read_headers, span_ms
from fairlane.schemas.groups import Ending, Membership
from fairlane.schemas.reports import FoundItem, GroupStatus

# With no event for this long, a publish is taken to have stopped.
_STALLED_MS = 600_000
_SEARCHED_GROUPS = 1_000
_NAMED_GROUPS = 10


def view_group(unit: UnitOfWork, account: str, id: str) -> GroupStatus | None:
    standing = standing_of(look_at(unit), group_prefix(layout.account_id(account), id))
    if standing is None:
        return None
    counts, then = standing.counts, None
    if standing.header.then:
        function, then_id = standing.header.then
        name = look_at(unit).names([function]).get(function)
        then = FoundItem(**name._asdict(), id=then_id) if name else None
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
        missing=standing.missing,
        then=then,
    )


def why_then_waits(unit: UnitOfWork, account: str, place: Membership) -> str:
    group = view_group(unit, account, place.group)
    left, missing = (group.pending, group.missing) if group else (place.size, place.size)
    size = group.size if group else place.size
    message = f"It runs after group `{place.group}`, and {left} of its {size} have yet to end."
    if missing:
        message += (
            f" Of those, {missing} have not been published, or are still in the log. If the "
            "publish has failed, repeat it or cancel the group."
        )
    return message


def incomplete_groups(unit: UnitOfWork) -> list[str]:
    """A warning for each of the groups that have lacked members for longest."""
    found = unit.tx.scan(layout.under(layout.INCOMPLETE, _SEARCHED_GROUPS), snapshot=True)
    headers = read_headers(unit.tx, [layout.GROUPS + key[1:] for key, _ in found], snapshot=True)
    stalled = sorted((x.last_ms, prefix) for prefix, x in headers.items())
    stalled = [each for each in stalled if each[0] + _STALLED_MS < unit.now_ms]
    look, warnings = look_at(unit), []
    for last_ms, prefix in stalled[:_NAMED_GROUPS]:
        home = unit.account(prefix[1 : 1 + layout.ACCOUNT_BYTES]).home
        if home and not home.unsettled and (standing := standing_of(look, prefix)):
            warnings.append(
                f"group `{standing.header.id}` of account `{home.account}` lacks "
                f"{standing.missing} of its {standing.header.size} members, and none has come for "
                f"{(unit.now_ms - last_ms) // 60_000} minutes; publish it again, or cancel it"
            )
    if (more := len(stalled) - _NAMED_GROUPS) > 0:
        warnings.append(f"at least {more} more groups lack members")
    return warnings

"""How far a move or a replay has come, and what it waits for, as one database sees it."""

from collections.abc import Iterable
from functools import partial

from fairlane.dequeue.views.items import running_items
from fairlane.dequeue.views.totals import totals_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.moves.transfers import read_transfer
from fairlane.schemas.erasures import counted_epoch
from fairlane.schemas.homes import PastMove
from fairlane.schemas.reports import EndedMove, MoveStatus
from fairlane.schemas.times import to_datetime

# The source leads a move, so where both sides report, the earlier step here is the one to show.
STEPS = ("copying", "rehoming", "preparing", "replaying", "catching_up", "requested", "fenced")

_MOVER = "waiting for the mover, which runs in a dequeue service"


def move_status(unit: UnitOfWork, node: bytes) -> MoveStatus | None:
    account = unit.account(node)
    home, here = account.home, unit.database.name
    if home is None or not home.unsettled:
        return None
    to, epoch, waiting = home.at.shard, home.at.epoch, home.request
    force = home.force
    if waiting and home.state in ("owner", "preparing", "gone"):
        to, epoch, force, waiting = waiting.shard, epoch + 1, waiting.force, None
    destination = unit.database.config.shards().get(to, home.at.database)
    transfer, totals = read_transfer(unit, node), totals_of(unit, [node])[node]
    status = partial(
        MoveStatus,
        account=home.account,
        source=home.source if home.arriving else here,
        destination=destination,
        to=to,
        epoch=counted_epoch(epoch),
        force=force,
        next_to=waiting.shard if waiting else None,
        copied=transfer.copied if transfer else 0,
        left=totals.queued + totals.running if destination != here else 0,
    )
    if home.state == "replaying":
        message = "waiting for `fairlane replay` to finish; run it again if it has stopped"
        return status(step="replaying", waiting_for="replay", message=message)
    if home.state == "catching_up":
        message = f"waiting for a processor and the owner of `{here}` to apply what has arrived"
        return status(step="catching_up", waiting_for="processor", message=message)
    if home.state == "incoming":
        message = f"waiting for database `{home.source}` to send the rest"
        return status(step="copying", waiting_for="database", message=message)
    step = {"owner": "requested", "gone": "requested", "leaving": "copying"}.get(home.state)
    status = partial(status, step=step or home.state)
    if account.being_erased and (running := running_items(unit, node, 1)):
        job = running[0]  # the one that has run longest
        message = (
            f"waiting for `{job.id}` of function `{job.function}`, which executor "
            f"`{job.executor}` began before the erase was applied"
        )
        return status(waiting_for="running_item", message=message, running_item=job)
    if transfer and transfer.sent_ms and not transfer.received:
        waited = max(0, unit.now_ms - transfer.sent_ms) // 1000
        message = f"waiting for database `{destination}` to confirm a batch sent {waited} s ago"
        return status(waiting_for="receipt", message=message)
    if transfer and transfer.to == home.at and not transfer.announced:
        message = "waiting for the metadata's database to take the new assignment"
        return status(waiting_for="metadata", message=message)
    return status(waiting_for="mover", message=_MOVER)


def ended_moves(moves: Iterable[tuple[str, PastMove]]) -> list[EndedMove]:
    """The latest first, and each once: the two databases of a move may both know of it."""
    found = [
        EndedMove(
            account=account,
            source=move.source,
            to=move.to,
            force=move.force,
            outcome=move.outcome,
            requested_at=to_datetime(move.asked_ms),
            ended_at=to_datetime(move.ended_ms),
        )
        for account, move in dict.fromkeys(moves)
        if move.ended_ms
    ]
    return sorted(found, key=lambda move: (move.ended_at, move.requested_at))[::-1]


def unsettled_page(unit: UnitOfWork, begin: bytes, limit: int) -> tuple[list[MoveStatus], bytes]:
    rows = unit.tx.scan(layout.under(layout.UNSETTLED, limit, begin))
    nodes = [key[len(layout.UNSETTLED) :] for key, _ in rows]
    unit.load_accounts(nodes)
    moves = [move for node in nodes if (move := move_status(unit, node))]
    return moves, layout.after(rows[-1][0]) if len(rows) == limit else b""

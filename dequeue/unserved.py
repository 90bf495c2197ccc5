"""Finds the functions whose work waits only because no executor asks for it."""

from functools import partial
from itertools import chain, islice, zip_longest

from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.dequeue.views.startable import startable_names
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.activity import read_polls
from fairlane.fdb_layer.database import Database

_ASKED_MS = 60_000  # an executor whose slots are all taken asks only as its jobs end
_MOST_NAMES = 50  # producers choose the names, and each becomes a metric's label
_MOST_CHECKS = 2_000
_CHECKS_AT_ONCE = 100
_TIMEOUT_SECONDS = 3


def unserved_functions(shares: Shares, database: Database) -> list[str]:
    """While executors ask for all that is due, it reads no account."""
    since_ms = database.clock.now_ms() - _ASKED_MS
    polls = (poll for poll in read_polls(database).values() if poll.asked_ms > since_ms)
    asked = {PoolFilter(poll.functions, poll.envs, poll.shards) for poll in polls}
    with shares.lock:
        # The newest first, since the work of paused accounts gathers at the other end.
        unasked = [
            [(each.name.function, place) for place in islice(reversed(each.places), _MOST_CHECKS)]
            for each in shares.pools.categories()
            if each.database == database.name
            and not any(wanted.admits(each.name, each.shard) for wanted in asked)
        ]
    # An offer is only an upper bound, so the database has the last word.
    found: set[str] = set()
    in_turn = filter(None, chain.from_iterable(zip_longest(*sorted(unasked))))
    doubtful = (place[: layout.FUNCTION_BYTES] for name, place in in_turn if name not in found)
    checks = islice(doubtful, _MOST_CHECKS)
    while len(found) < _MOST_NAMES and (page := list(islice(checks, _CHECKS_AT_ONCE))):
        found |= database.view(partial(startable_names, nodes=page), _TIMEOUT_SECONDS)
    return sorted(found)[:_MOST_NAMES]

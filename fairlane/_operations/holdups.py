"""Why an item waits when nothing blocks it at this instant, from what services have reported.

A limit with quick turnover has room again most times that one looks, so the last seconds count.
"""

from datetime import datetime
from functools import cached_property

from msgspec.structs import replace

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.scheduler.shares.pool import PoolFilter
from fairlane.dequeue.views.executors import holdings
from fairlane.dequeue.views.explain import IN_LINE, TURN, ItemView
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.activity import RECENT_MS, Poll, ReachedLimit, read_polls, read_reports
from fairlane.schemas.records import FunctionName
from fairlane.schemas.reports import NO_OWNER, Explanation, Level
from fairlane.schemas.times import to_datetime
from fairlane.schemas.topology import tier_of

# With every executor busy, a limit is the cause only if this much of what it allows is taken.
_DECISIVE_USE = 0.75
_BRIEF_MS = 250

_RECENT_SECONDS = RECENT_MS // 1000


class Holdups:
    """For one request. It reads each database's reports once, and only if it needs them."""

    def __init__(self, fanout: Fanout, with_executors: bool) -> None:
        self.fanout = fanout
        self._with_executors = with_executors
        self._now_ms = fanout.backend.clock.now_ms()
        self._reported: dict[str, tuple[list[Poll], list[ReachedLimit]]] = {}

    def explain(self, seen: ItemView, told: Explanation) -> Explanation:
        database = self.fanout.backend.config.shards().get(seen.shard)
        if not self._with_executors or database is None:
            return told
        if not seen.owned and told.state in ("queued", "running"):
            message = NO_OWNER.format(database=database)
            if told.reason in IN_LINE:
                return replace(told, reason="no_owner", message=message)
            return replace(told, message=f"{told.message} {message}")
        if told.reason == "throttled" and told.until and self._is_brief(told.until):
            unblocked = replace(
                told, reason="turn", message=TURN, level=None, limit=None, until=None, source=None
            )
            otherwise = self.explain(seen, unblocked)
            return told if otherwise.reason == "throttled" else otherwise
        if told.reason not in IN_LINE:
            return told
        if database not in self._reported:
            self._reported |= self.fanout.each(
                lambda each: (
                    list(read_polls(each).values()),
                    [limit for report in read_reports(each).values() for limit in report.limits],
                ),
                [database],
            )
        if database not in self._reported:
            return told
        polls, limits = self._reported[database]
        name = FunctionName(told.account, told.env, told.function)
        polls = [
            x for x in polls if PoolFilter(x.functions, x.envs, x.shards).admits(name, seen.shard)
        ]
        if not any(poll.asked_ms > self._now_ms - RECENT_MS for poll in polls):
            return self._unasked(seen, told, polls)
        told = self._limited(seen, told, name, polls, limits)
        return seen.origins.add_to(told) if seen.origins else told

    def _is_brief(self, until: datetime) -> bool:
        """A fast throttle is empty after each start, however little of its rate is used."""
        return until < to_datetime(self._now_ms + _BRIEF_MS)

    def _limited(
        self,
        seen: ItemView,
        told: Explanation,
        name: FunctionName,
        polls: list[Poll],
        limits: list[ReachedLimit],
    ) -> Explanation:
        function, since_ms = layout.function_id(name), self._now_ms - RECENT_MS
        levels: dict[bytes, Level] = {function[: layout.ACCOUNT_BYTES]: "account"}
        levels[function] = "function"
        levels[layout.total_id(tier_of(seen.shard), name.function)] = "total"
        if told.key is not None:
            levels[layout.key_queue_id(function, told.key)] = "key"
        reached = [each for each in limits if each.node in levels and each.at_ms > since_ms]

        def use(limit: ReachedLimit) -> float:
            """Through all services."""
            return sum(x.use for x in reached if (x.node, x.reason) == (limit.node, limit.reason))

        limit = max(reached, key=use, default=None)
        # An executor has slots to spare only if its last request left it with some.
        spare_ms = max((x.spare_ms for x in polls if x.spare_ms >= x.asked_ms), default=0)
        ready_at = max(filter(None, (told.due_at, told.enqueued_at)))
        # An executor that went without work while this item was due would have taken it.
        passed_over = spare_ms > since_ms and to_datetime(spare_ms) > ready_at
        if limit is None or not (passed_over or use(limit) >= _DECISIVE_USE):
            return told
        level = levels[limit.node]
        told = replace(told, reason=limit.reason, level=level, limit=limit.limit)
        lately = f"which has held its items back in the last {_RECENT_SECONDS} s."
        whose = "Its function, over all of its tier," if level == "total" else f"Its {level}"
        if limit.reason == "throttled":
            rate = f"{limit.limit} in {limit.period:g} s"
            return replace(told, message=f"{whose} is throttled to {rate}, {lately}")
        message = f"{whose} keeps reaching its concurrency limit of {limit.limit}, {lately}"
        holders = [each for each in seen.running if level != "key" or each.key == told.key]
        return replace(told, message=message, holders=holders)

    def _unasked(self, seen: ItemView, told: Explanation, polls: list[Poll]) -> Explanation:
        """An executor with a free slot is always asking, and one with none holds leases."""
        asked = (
            f"No executor has asked for function `{told.function}` in environment `{told.env}` "
            f"on shard `{seen.shard}` in the last {_RECENT_SECONDS} s"
        )
        if not seen.running and not any(poll.executor in self._holders for poll in polls):
            return replace(told, reason="no_executor", message=f"{asked}; start one.")
        message = f"{asked}: their slots are all taken, or they have stopped."
        if oldest := min(seen.running, key=lambda each: each.started_at, default=None):
            seconds = (to_datetime(self._now_ms) - oldest.started_at).total_seconds()
            message += f" `{oldest.id}` has run on `{oldest.executor}` for {seconds:.0f} s."
        message += " If handlers hang, give them a `timeout`."
        return replace(told, reason="executors_busy", message=message, holders=seen.running)

    @cached_property
    def _holders(self) -> set[str]:
        return {each.executor for found in self.fanout.each(holdings).values() for each in found}

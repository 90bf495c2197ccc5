"""The defaults that are set, and the load under their total limits."""

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.scheduler.limits import Total
from fairlane.dequeue.views.look import look_at
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas.defaults import NO_DEFAULTS, DefaultsTable, TierFunction
from fairlane.schemas.reports import DefaultList, DefaultSummary
from fairlane.schemas.times import to_datetime


def read_defaults(fanout: Fanout) -> list[DefaultSummary]:
    """Each database has a copy, so the newest of each setting is taken from those that answer."""
    config, now_ms = fanout.backend.config, fanout.backend.clock.now_ms()

    def read(unit: UnitOfWork) -> tuple[DefaultsTable, dict[TierFunction, Total | None]]:
        own = {name for name, tier in config.tiers.items() if tier.database == unit.database.name}
        names = [each for each in unit.defaults.totals if each.tier in own]
        return unit.defaults, {name: look_at(unit).total_named(name) for name in names}

    table = NO_DEFAULTS
    totals: dict[tuple[str | None, str | None], Total | None] = {}
    for copy, states in fanout.each(lambda database: database.view(read)).values():
        table = table.including(copy.by_scope.values())
        totals.update(states.items())
    summaries = []
    for default in table.by_scope.values():
        if settings := default.configured.values():
            total = totals.get(default.scope)
            start_ms = total.next_start_ms() if total else 0
            summaries.append(
                DefaultSummary(
                    tier=default.tier,
                    function=default.function,
                    settings=settings,
                    running=total.running if total and total.concurrency is not None else None,
                    throttled_until=to_datetime(start_ms) if start_ms > now_ms else None,
                )
            )
    return sorted(summaries, key=lambda each: (each.function or "", each.tier or ""))


def list_defaults(fanout: Fanout, tier: str | None, function: str | None) -> DefaultList:
    """With `tier` or `function`, only those that can hold for it."""
    if tier is not None:
        fanout.backend.config.shards_of(tier)
    found = [
        each
        for each in read_defaults(fanout)
        if (tier is None or each.tier in (None, tier)) and function in (None, each.function)
    ]
    if len(fanout.errors) == len(fanout.backend.databases):
        raise fanout.unavailable(list(fanout.errors))
    return DefaultList(defaults=found, unreachable=list(fanout.errors))

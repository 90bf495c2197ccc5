"""Operations on the whole installation."""

from typing import Annotated

from fairlane._operations.definition import About, Operable, operation
from fairlane._operations.parameters import After, Duration, Limit, duration, name
from fairlane.schemas import reports
from fairlane.schemas.functions import Named, name_of
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.reports import DEFAULT_PAGE, MAX_HISTORY_SECONDS
from fairlane.schemas.times import seconds

_Past = Annotated[Duration, duration("How far back, up to a day.", 1, MAX_HISTORY_SECONDS)]
_Window = Annotated[Duration, duration("Measure lease rates for this long.", 0, MAX_WAIT_SECONDS)]
_Database = Annotated[str | None, name("Only this database's.", optional=True)]
_Tier = Annotated[str | None, name("Only those that can hold for this tier.", optional=True)]
_Function = Annotated[Named | None, name("Only those of this function.", optional=True)]
_Repair = Annotated[bool, About("Rebuild pointers and counters that are wrong.")]
_Apply = Annotated[bool, About("Start the planned moves.")]


class OnInstallation(Operable):
    @operation("/v1/status")
    def status(self) -> reports.SystemStatus:
        """Show the databases, shards and moves."""
        from fairlane._operations.status import system_status

        return system_status(self._local.holdups(), self._local.lag_ages)

    @operation("/v1/executors")
    def executors(
        self, *, after: After = None, limit: Limit = DEFAULT_PAGE
    ) -> reports.ExecutorList:
        """List the executors that ask for work or hold leases."""
        from fairlane._operations.executors import list_executors

        return list_executors(self._local.fanout(), after, limit)

    @operation("/v1/history")
    def history(self, window: _Past = 3_600) -> reports.History:
        """Show the whole installation's rates and backlog over time."""
        from fairlane._operations.history import read_history

        return read_history(self._local.fanout(), round(seconds(window) * 1000))

    @operation("/v1/rejected")
    def rejected(
        self, database: _Database = None, *, limit: Limit = DEFAULT_PAGE
    ) -> reports.RejectedList:
        """List the latest events that processors could not accept."""
        from fairlane._operations.listings import list_rejected

        return list_rejected(self._local.backend, database, limit)

    @operation("/v1/defaults")
    def defaults(self, *, tier: _Tier = None, function: _Function = None) -> reports.DefaultList:
        """List the defaults that are set."""
        from fairlane._operations.defaults import list_defaults

        return list_defaults(self._local.fanout(), tier, name_of(function))

    @operation("/v1/check", "POST", direct=True)
    def check(self, *, repair: _Repair = False) -> reports.CheckReport:
        """Audit the databases while they run."""
        from fairlane._operations.check import check

        return check(self._local.fanout(), repair)

    @operation("/v1/rebalance", "POST")
    def rebalance(self, *, apply: _Apply = False, window: _Window = 2) -> reports.RebalancePlan:
        """Plan moves that even out the load within each tier."""
        from fairlane._operations.rebalance import rebalance

        return rebalance(self._local.fanout(), apply, seconds(window))

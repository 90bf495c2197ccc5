"""What the body of an operation works with."""

from fairlane._operations.account_list import AccountLister
from fairlane._operations.fanout import Fanout
from fairlane._operations.holdups import Holdups
from fairlane.processors.backend import Backend
from fairlane.processors.lag import LagAges


class Local:
    def __init__(self, backend: Backend, with_executors: bool) -> None:
        self.backend = backend
        self.lag_ages = LagAges(backend.log)
        self.accounts = AccountLister()
        self._with_executors = with_executors

    def fanout(self) -> Fanout:
        return Fanout(self.backend)

    def holdups(self) -> Holdups:
        return Holdups(self.fanout(), self._with_executors)

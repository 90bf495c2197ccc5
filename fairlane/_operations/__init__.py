"""The operator's reads, the audit and the rebalance plan.

The modules named `on_*` define them. `Admin` inherits those definitions, so each body imports what
it needs when it runs, and `import fairlane` loads none of the service.
"""

from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import asdict

from fairlane._operations.definition import Operation
from fairlane._operations.on_accounts import OnAccounts
from fairlane._operations.on_dashboard import OnDashboard
from fairlane._operations.on_installation import OnInstallation
from fairlane._operations.on_items import OnItems
from fairlane._operations.on_search import OnSearch

if TYPE_CHECKING:
    from fairlane.processors.backend import Backend


class AdminOperations(OnInstallation, OnAccounts, OnItems, OnSearch):
    """Those that are also methods of `Admin`."""


class Operations(AdminOperations, OnDashboard):
    """Runs them here. Blocking, and safe to share between threads.

    Raises InvalidInput for a bad argument, NotFound for an unknown account, function or item, and
    Unavailable when the answer lies in a database that is down.
    """

    def __init__(self, backend: "Backend", *, with_executors: bool = False) -> None:
        """Without `with_executors`, as in the testing kit, no wait is put down to executors."""
        from fairlane._operations.local import Local

        self._local = Local(backend, with_executors)

    def _perform(self, operation: Operation, arguments: Struct) -> Any:
        return operation.body(self, **asdict(arguments))

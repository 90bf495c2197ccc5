"""What stands in memory for a function that has filed work, and has not been read or has left."""

from typing import TYPE_CHECKING

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName
from fairlane.schemas.settings import Settings

if TYPE_CHECKING:
    from fairlane.dequeue.scheduler.scopes import Account


class Unloaded(Scope, kw_only=True):
    """It is offered as its function would be, and the first pick reads that.

    Whatever changes the function's own rows reads it too, so only defaults and time act on this.
    """

    name: FunctionName  # with no account, so that many can share it
    due_ms: int
    filed: int = 0  # while only its pointer has been read, and its settings are unknown
    key_rules: bytes = b""  # those under which its keys were put off until `due_ms`

    def startable(
        self, account: "Account", defaults: DefaultsTable, now_ms: int
    ) -> tuple[int, int]:
        """About how many of its items could start, and if none, when time alone changes that."""
        self.inherited = defaults.inherited(account.shard, self.name.function)
        self.resolve()
        self.follow_clock(now_ms)
        if not self.filed:
            return max(1, account.filed // len(account.unloaded)), 0
        if self.key_rules and self.key_rules != key_rules_of(self.settings):
            self.due_ms = min(self.due_ms, now_ms)
        if (start_ms := max(self.due_ms, self.next_start_ms())) > now_ms:
            return 0, start_ms if start_ms < LAST_MS else 0
        return min(self.filed, self.room(now_ms)), 0


def key_rules_of(settings: Settings) -> bytes:
    """Those of a function's settings that say when its keys can start an item."""
    return pack((settings.key_concurrency, settings.key_throttle, settings.ordered))

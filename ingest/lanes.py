"""Which lane a call takes if its caller does not say.

Nothing keeps the order between two lanes, so nearly every call takes `events`, where a processor
passes over each account that floods it. Only a call for more accounts than that needs `bulk`.
"""

from collections.abc import Iterable

from fairlane.schemas.events import Enqueue, Event
from fairlane.schemas.limits import MAX_FLOODING_ACCOUNTS

_LARGE_EVENTS = 1_000
_LARGE_BYTES = 4 << 20


def is_large(events: int, size: int) -> bool:
    return events > _LARGE_EVENTS or size > _LARGE_BYTES


class CallShape:
    """Takes a call's events in any number of parts, and keeps none of them."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._count = 0
        self._data_bytes = 0
        self._accounts: set[str] = set()
        self._has_order = False
        self.add(events)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if self._has_order or not isinstance(event, Enqueue) or event.key is not None:
                self._has_order = True
                return
            self._count += 1
            self._data_bytes += len(event.data)
            if len(self._accounts) <= MAX_FLOODING_ACCOUNTS:
                self._accounts.add(event.account)

    @property
    def suits_bulk(self) -> bool:
        wide = len(self._accounts) > MAX_FLOODING_ACCOUNTS
        return is_large(self._count, self._data_bytes) and wide and not self._has_order

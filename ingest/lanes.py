"""Which lane a call takes if its caller does not say.

Nothing keeps the order between two lanes, so nearly every call takes `events`, where a processor
passes over each account that floods it. Only a call for more accounts than that needs `bulk`.
"""

from collections.abc import Iterable

from fairlane.schemas.events import Enqueue, Event
from fairlane.schemas.limits import MAX_FLOODING_ACCOUNTS

_LARGE_EVENTS = 1_000
_LARGE_BYTES = 4 << 20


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
            self._count += 1
            self._data_bytes += len(getattr(event, "data", b""))
            if not isinstance(event, Enqueue) or event.key is not None:
                self._has_order = True
            if len(self._accounts) <= MAX_FLOODING_ACCOUNTS:
                self._accounts.add(event.account)

    @property
    def large(self) -> bool:
        return self._count > _LARGE_EVENTS or self._data_bytes > _LARGE_BYTES

    @property
    def suits_bulk(self) -> bool:
        return self.large and len(self._accounts) > MAX_FLOODING_ACCOUNTS and not self._has_order

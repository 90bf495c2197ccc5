"""A run's journal, as its executor has it for one lease."""

import time
from datetime import datetime

from msgspec import UNSET
from msgspec.structs import replace

from fairlane.schemas.steps import ChildEnd, Step, Steps


class Journal:
    def __init__(self) -> None:
        self.cursor = 0
        self.more = False  # whether the service has entries past the cursor
        self.last: dict[str, Step] = {}
        self.order: dict[str, int] = {}  # the place of each step's last entry
        self.ends: dict[str, list[ChildEnd]] = {}
        self._entries = 0
        self._now: datetime | None = None
        self._now_at = 0.0

    def add(self, steps: Steps) -> None:
        self.cursor, self.more = steps.cursor, steps.more
        self._now, self._now_at = steps.now, time.monotonic()
        for entry in steps.entries:
            holders: tuple[Step | ChildEnd, ...] = (entry, *entry.ends)
            for each in holders:
                if each.value is not UNSET:  # a view, which would keep its whole reply in memory
                    each.value = each.value.copy()
            if entry.size:
                ends = self.ends.setdefault(entry.name, [])
                ends[entry.collected - len(entry.ends) :] = entry.ends
                entry = replace(entry, ends=[])
            self._entries += 1
            self.last[entry.name], self.order[entry.name] = entry, self._entries

    def seconds_until(self, moment: datetime) -> float:
        """By the service's clock."""
        assert self._now is not None
        return (moment - self._now).total_seconds() - (time.monotonic() - self._now_at)

"""Settings of an account, environment, function or key, and the throttle's arithmetic."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import msgspec
from msgspec import Struct

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import LAST_MS, NO_LIMIT, PURGED, Configure, Purge
from fairlane.schemas.fields import Backoff, Throttle
from fairlane.schemas.stamps import CLOCK_STEP_MS, STAMP_BYTES, stamp_ms

# A start that comes this late after its token does not push back the next token.
_GRACE_MS = 50

# Beside `PURGED` in an account's settings: the latest purge of anything within the account.
PURGED_WITHIN = "purged_within"


class Settings(Struct, frozen=True):
    """What holds now."""

    weight: float = 1
    concurrency: int | None = None
    throttle: Throttle | None = None
    paused: bool = False
    key_concurrency: int | None = None
    key_throttle: Throttle | None = None
    ordered: bool = False
    max_attempts: int = 10
    max_expiries: int = 3
    backoff: Backoff = Backoff()
    keep_data: bool = False
    max_queued: int | None = None
    total_concurrency: int | None = None
    total_throttle: Throttle | None = None
    lifted: frozenset[str] = frozenset()  # the limits that are set to "none"


def settings_of(values: Mapping[str, Any]) -> Settings:
    lifted = [name for name, value in values.items() if value == NO_LIMIT]
    return msgspec.convert({**values, **dict.fromkeys(lifted), "lifted": lifted}, Settings)


def check_backoff(backoff: Backoff) -> None:
    """Only producers ask. A stored setting, or an event in the log, must keep its meaning."""
    if backoff.base > backoff.max:
        raise InvalidInput(
            f"`backoff.base`: give at most the longest backoff, {backoff.max:.10g} seconds, "
            "or raise that too"
        )


class Configured(Struct, frozen=True, array_like=True):
    """What users have set on `name`: each setting's stamp and value, `null` included.

    A timed pause has the time of its end as its value, and then `null` under the same stamp. An
    operator's is in `paused`. A handler's is in `snoozed`, so that it cannot end the operator's.
    """

    name: str
    fields: dict[str, tuple[bytes, Any]]

    @classmethod
    def by(cls, event: Configure | Purge, stamp: bytes, now_ms: int = LAST_MS) -> "Configured":
        name = event.key or event.function or event.env or event.account
        changes = event.changes()
        if isinstance(event, Configure) and event.duration is not None:
            # Stamps never go back, so one may be far ahead of a clock that has.
            stepped = stamp_ms(stamp) > now_ms + CLOCK_STEP_MS
            changes["paused"] = (now_ms if stepped else stamp_ms(stamp)) + ceil(
                event.duration * 1000
            )
        return cls.of(name, changes, stamp)

    @classmethod
    def of(cls, name: str, changes: dict[str, Any], stamp: bytes) -> "Configured":
        plain = msgspec.to_builtins(changes)
        return cls(name, {setting: (stamp, value) for setting, value in plain.items()})

    def merge(self, other: "Configured") -> "Configured":
        newer = {
            name: field
            for name, field in other.fields.items()
            if name not in self.fields or _rank(*field) > _rank(*self.fields[name])
        }
        return Configured(other.name, self.fields | newer)

    def purges(self) -> tuple[bytes, bytes]:
        """The stamps of the latest purge of this scope, and of the latest of it or within it."""
        own, within = (self.fields.get(name, (b"", None))[0] for name in (PURGED, PURGED_WITHIN))
        return own, max(own, within)

    def values(self) -> dict[str, Any]:
        values = {name: value for name, (_, value) in self.fields.items() if value is not None}
        values.pop("snoozed", None)
        return values | {"paused": True} if self.timed_pauses() else values

    def timed_pauses(self) -> dict[str, int]:
        """When each ends, by field. An operator's pause or resume replaces a handler's pause."""
        paused, snoozed = self._field("paused"), self._field("snoozed")
        ends = {"paused": paused[1], "snoozed": snoozed[1] if snoozed[0] > paused[0] else None}
        return {name: end_ms for name, end_ms in ends.items() if type(end_ms) is int}

    def paused_until_ms(self) -> int | None:
        if self._field("paused")[1] is True:
            return None
        return max(self.timed_pauses().values(), default=None)

    def snooze(self, now_ms: int, until_ms: int) -> "Configured | None":
        """The change that a handler's pause makes, unless another has paused for as long."""
        if until_ms <= max(now_ms, self.timed_pauses().get("snoozed", 0)):
            return None
        # It has no event, so its stamp is made up: of now, and after those that it has seen.
        seen = int.from_bytes(max(self._field("paused")[0], self._field("snoozed")[0]))
        stamp = max((seen + 1).to_bytes(STAMP_BYTES), now_ms.to_bytes(6).ljust(STAMP_BYTES, b"\0"))
        return Configured(self.name, {"snoozed": (stamp, until_ms)})

    def end_pauses(self, now_ms: int) -> "Configured | None":
        """The change that ends the timed pauses whose time is up, if any is."""
        over = [name for name, end_ms in self.timed_pauses().items() if end_ms <= now_ms]
        ended = {name: (self.fields[name][0], None) for name in over}
        return Configured(self.name, ended) if ended else None

    def _field(self, name: str) -> tuple[bytes, Any]:
        return self.fields.get(name, (b"", None))


def _rank(stamp: bytes, value: Any) -> tuple[bytes, bool]:
    return stamp, value is None


class Bucket(Struct, frozen=True, array_like=True, order=True):
    """A throttle's state. It counts tokens, not time, so a new rate holds at once."""

    at_ms: int
    spent: float


def starts_allowed(throttle: Throttle, bucket: Bucket | None, now_ms: int) -> int:
    return max(0, int(throttle.burst - _spent(throttle, bucket, now_ms) + 1e-9))


def spend(throttle: Throttle, bucket: Bucket | None, now_ms: int, starts: int) -> Bucket:
    at_ms = max(now_ms, bucket.at_ms) if bucket else now_ms
    return Bucket(at_ms, _spent(throttle, bucket, now_ms) + starts)


def next_start_ms(throttle: Throttle, bucket: Bucket | None) -> int:
    if bucket is None:
        return 0
    lacking = min(bucket.spent, throttle.burst) - (throttle.burst - 1)
    return bucket.at_ms + ceil(lacking / _per_ms(throttle)) if lacking > 0 else 0


def refilled_ms(throttle: Throttle, bucket: Bucket) -> int:
    """When the bucket can be forgotten."""
    return bucket.at_ms + ceil(bucket.spent / _per_ms(throttle))


def _per_ms(throttle: Throttle) -> float:
    return throttle.limit / (throttle.period * 1000)


def _spent(throttle: Throttle, bucket: Bucket | None, now_ms: int) -> float:
    if bucket is None:
        return 0
    rate = _per_ms(throttle)
    # Credit stays under one token, so that no window exceeds limit + burst.
    credit = min(0.9, rate * _GRACE_MS)
    return max(-credit, min(bucket.spent, throttle.burst) - max(0, now_ms - bucket.at_ms) * rate)

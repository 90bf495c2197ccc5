"""Settings of an account, environment, function or key, and the throttle's arithmetic."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import msgspec
from msgspec import Struct

from fairlane.schemas.events import NO_LIMIT, Backoff, Configure, Throttle

# A start that comes this late after its token does not push back the next token.
_GRACE_MS = 50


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
    lifted: frozenset[str] = frozenset()  # the limits that are set to "none"


def settings_of(values: Mapping[str, Any]) -> Settings:
    lifted = [name for name, value in values.items() if value == NO_LIMIT]
    return msgspec.convert({**values, **dict.fromkeys(lifted), "lifted": lifted}, Settings)


class Configured(Struct, frozen=True, array_like=True):
    """What users have set on `name`: each setting's stamp and value, `null` included."""

    name: str
    fields: dict[str, tuple[bytes, Any]]

    @classmethod
    def by(cls, event: Configure, stamp: bytes) -> "Configured":
        name = event.key or event.function or event.env or event.account
        return cls.of(name, event.changes(), stamp)

    @classmethod
    def of(cls, name: str, changes: dict[str, Any], stamp: bytes) -> "Configured":
        plain = msgspec.to_builtins(changes)
        return cls(name, {setting: (stamp, value) for setting, value in plain.items()})

    def merge(self, other: "Configured") -> "Configured":
        newer = {
            name: field
            for name, field in other.fields.items()
            if name not in self.fields or field[0] > self.fields[name][0]
        }
        return Configured(other.name, self.fields | newer)

    def values(self) -> dict[str, Any]:
        return {name: value for name, (_, value) in self.fields.items() if value is not None}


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

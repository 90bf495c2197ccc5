"""Defaults: the settings that accounts inherit from their tier, and functions from their name."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from fairlane.schemas.events import Configure, Defaults, Event
from fairlane.schemas.settings import Configured, Settings, settings_of
from fairlane.schemas.topology import tier_of

# Where a value comes from. Each outranks those after it.
Source = Literal["own", "tier_function", "function", "tier", "built_in"]

# These are read when a lease ends, so a change of them moves no pointer.
_RETRY_SETTINGS = ("max_attempts", "max_expiries", "backoff", "keep_data")


class TierFunction(NamedTuple):
    """What a total limit is for."""

    tier: str
    function: str

    @classmethod
    def on(cls, shard: str, function: str) -> "TierFunction":
        return cls(tier_of(shard), function)


class Default(Struct, frozen=True, array_like=True):
    """What has been set for a tier, a function or both."""

    tier: str | None
    function: str | None
    configured: Configured

    @classmethod
    def by(cls, event: Defaults, stamp: bytes) -> "Default":
        return cls(event.tier, event.function, Configured.of("", event.changes(), stamp))

    @property
    def scope(self) -> tuple[str | None, str | None]:
        return self.tier, self.function

    @property
    def source(self) -> Source:
        if self.function is None:
            return "tier"
        return "function" if self.tier is None else "tier_function"

    def merge(self, other: "Default") -> "Default":
        return Default(self.tier, self.function, self.configured.merge(other.configured))

    def stamps(self) -> dict[str, bytes]:
        """Of the settings that have a say in what starts next."""
        fields = self.configured.fields
        return {name: fields[name][0] for name in sorted(fields) if name not in _RETRY_SETTINGS}


class Inherited:
    """What holds for an account or a function, wherever it has no setting of its own."""

    def __init__(self, *defaults: Default) -> None:
        """A later default outranks an earlier one."""
        self.values: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        for default in defaults:
            own = default.configured.values()
            self.values |= own
            self.sources |= dict.fromkeys(own, default.source)
        self.settings: Settings = settings_of(self.values)
        # From stamps and not values, so that it differs even when a setting has been changed back.
        stamps = [each for default in defaults if (each := default.stamps())]
        packed = msgspec.msgpack.encode(stamps)
        self.version = blake2b(packed, digest_size=8).digest() if stamps else b""
        limits = (self.settings.concurrency, self.settings.key_concurrency)
        # The fewest running items at which a concurrency limit may hold one back.
        self.least_concurrency = min((each for each in limits if each is not None), default=None)


NOTHING_INHERITED = Inherited()


class DefaultsTable:
    """All the defaults at one moment. It never changes, so threads may share it."""

    def __init__(self, defaults: Iterable[Default] = ()) -> None:
        self.by_scope: Mapping[tuple[str | None, str | None], Default] = {
            each.scope: each for each in defaults
        }
        self._functions = {function for _, function in self.by_scope}
        self._resolved: dict[tuple[str, str | None], Inherited] = {}
        self.tiers: dict[str, Settings] = {}
        self.totals: dict[TierFunction, Settings] = {}  # those that have a total limit
        for (tier, function), default in self.by_scope.items():
            settings = settings_of(default.configured.values())
            if tier and function is None:
                self.tiers[tier] = settings
            elif tier and function and _has_total(settings):
                self.totals[TierFunction(tier, function)] = settings
        self.counted = {x for x, own in self.totals.items() if own.total_concurrency is not None}

    def inherited(self, shard: str, function: str | None = None) -> Inherited:
        """By an account on the shard, or by its function of that name in any environment."""
        if function not in self._functions:
            return NOTHING_INHERITED
        found = self._resolved.get((shard, function))
        if found is None:
            scopes = ((None, function), (tier_of(shard), function))
            found = Inherited(*(self.by_scope[each] for each in scopes if each in self.by_scope))
            self._resolved[shard, function] = found
        return found

    def changed_by(self, defaults: Iterable[Default]) -> list[Default]:
        """The merged defaults of the scopes in which these say something newer."""
        merged: dict[tuple[str | None, str | None], Default] = {}
        for each in defaults:
            old = merged.get(each.scope) or self.by_scope.get(each.scope)
            merged[each.scope] = old.merge(each) if old else each
        return [each for each in merged.values() if each != self.by_scope.get(each.scope)]

    def including(self, defaults: Iterable[Default]) -> "DefaultsTable":
        return DefaultsTable([*self.by_scope.values(), *self.changed_by(defaults)])


def _has_total(settings: Settings) -> bool:
    return settings.total_concurrency is not None or settings.total_throttle is not None


NO_DEFAULTS = DefaultsTable()


def wildcard_warning(event: Event) -> str | None:
    """`*` has always been a valid name, so a `configure` that uses it is applied as written."""
    if not isinstance(event, Configure):
        return None
    for level in ("account", "env", "function", "key"):
        if getattr(event, level) == "*":
            remedy = (
                "For each of a function's keys, set `key_concurrency` or `key_throttle` on it"
                if level == "key"
                else "For all of a tier's accounts, or for a function in every account, use "
                "`Admin.set_defaults` or `fairlane defaults`"
            )
            return f"`*` is no wildcard: this configures only the {level} named `*`. {remedy}"
    return None

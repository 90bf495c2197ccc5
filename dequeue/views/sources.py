"""Where the settings that hold for an account, a function or a key come from."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.scopes import Function
from fairlane.dequeue.views.look import Look
from fairlane.fdb_layer import layout
from fairlane.schemas.defaults import Source
from fairlane.schemas.reports import Explanation, Level
from fairlane.schemas.topology import tier_of

# By an explanation's reason.
_SETTINGS = {
    "paused": "paused",
    "ordered": "ordered",
    "concurrency": "concurrency",
    "throttled": "throttle",
}


def sources_of(scope: Scope) -> dict[str, Source]:
    """Of each setting that does not have its built-in value."""
    own: dict[str, Source] = dict.fromkeys(_own(scope), "own")
    return scope.inherited.sources | own


class Origins(NamedTuple):
    """Where each setting that may hold an item back comes from."""

    tier: str
    sources: dict[Level, dict[str, Source]]

    @classmethod
    def of(cls, look: Look, function: Function, key: str | None) -> "Origins":
        of_function = sources_of(function)
        sources: dict[Level, dict[str, Source]] = {
            "account": sources_of(function.account),
            "function": of_function,
            "total": _under("total_", of_function),
        }
        if key is not None:
            own = sources_of(look.queue(function, layout.key_queue_id(function.id, key)))
            ordered = {"ordered": of_function.get("ordered", "own")}
            sources["key"] = _under("key_", of_function) | ordered | own
        return cls(tier_of(function.account.known_home.at.shard), sources)

    def add_to(self, told: Explanation) -> Explanation:
        if told.level is None or told.reason not in _SETTINGS:
            return told
        source = self.sources.get(told.level, {}).get(_SETTINGS[told.reason], "own")
        tier, name = f"tier `{self.tier}`", f"function `{told.function}`"
        whose = {"tier": tier, "function": name, "tier_function": f"{name} on {tier}"}.get(source)
        words = f" That is the default for {whose}." if whose else ""
        return replace(told, source=source, message=told.message + words)


def _under(prefix: str, sources: dict[str, Source]) -> dict[str, Source]:
    return {name.removeprefix(prefix): x for name, x in sources.items() if name.startswith(prefix)}


def _own(scope: Scope) -> dict[str, Any]:
    return configured.values() if (configured := scope.configured) else {}

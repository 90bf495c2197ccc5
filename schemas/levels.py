"""Which settings each level has."""

_FLOW = ("weight", "concurrency", "throttle", "paused")
LEVEL_SETTINGS = {
    "account": (*_FLOW, "max_queued"),
    "environment": ("weight", "paused"),
    "function": (
        *_FLOW,
        *("key_concurrency", "key_throttle", "ordered", "max_attempts", "max_expiries", "backoff"),
        "keep_data",
    ),
    "key": _FLOW,
}

TOTALS = ("total_concurrency", "total_throttle")  # only in the defaults of a tier's function
SETTINGS = (*dict.fromkeys(name for names in LEVEL_SETTINGS.values() for name in names), *TOTALS)
_DEFAULTS_BY_LEVEL = {"account": "a tier", "function": "a function"}


def where_set(setting: str) -> str:
    if setting in TOTALS:
        return f"`{setting}` is set only in defaults that have both `tier` and `function`"
    levels = [level for level, names in LEVEL_SETTINGS.items() if setting in names]
    scopes = [scope for level, scope in _DEFAULTS_BY_LEVEL.items() if level in levels]
    return (
        f"`{setting}` is set at the level of {' or '.join(levels)}, "
        f"or in the defaults of {' or '.join(scopes)}"
    )

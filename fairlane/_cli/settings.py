"""The commands that change settings: an account's own, and defaults."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from fairlane._admin import Admin
from fairlane._cli import options
from fairlane._cli.options import Command, Parsed
from fairlane._cli.output import conclude, page_end, print_json, say, table
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import NO_LIMIT
from fairlane.schemas.levels import SETTINGS, TOTALS
from fairlane.schemas.reports import DefaultSummary
from fairlane.schemas.times import seconds


def _count(text: str) -> int | str:
    try:
        return text if text == NO_LIMIT else int(text)
    except ValueError:
        raise InvalidInput(f"write a whole number, or `{NO_LIMIT}` to lift a default") from None


def _throttle(text: str) -> dict[str, float] | str:
    if text == NO_LIMIT:
        return text
    rate, _, burst = text.partition(",")
    limit, _, period = rate.partition("/")
    if not limit.isdecimal() or not (burst or "1").isdecimal():
        raise InvalidInput("write LIMIT/PERIOD or LIMIT/PERIOD,BURST, such as 100/1m,10")
    length = seconds(f"1{period}" if period.isalpha() else period or "1")
    return {"limit": int(limit), "period": length, "burst": int(burst or 1)}


def _backoff(text: str) -> dict[str, float]:
    return dict(zip(("base", "max"), map(seconds, text.split(",", 1)), strict=False))


_COUNT = {"type": Parsed(_count), "metavar": "N|none"}
_RATE = {"type": Parsed(_throttle), "metavar": "LIMIT/PERIOD[,BURST]|none"}
_OPTIONS: dict[str, dict[str, Any]] = {
    "weight": {"type": float, "help": "Its share of executor time beside its siblings'."},
    "concurrency": _COUNT | {"help": "Items running at once."},
    "throttle": _RATE | {"help": "Starts, such as 100/1m."},
    "paused": {"default": None},
    "max_queued": _COUNT | {"help": "Of an account: waiting items, past which enqueues fail."},
    "key_concurrency": _COUNT | {"help": "For each of a function's keys."},
    "key_throttle": _RATE | {"help": "For each of them too."},
    "ordered": {"default": None, "help": "Run each key's items in log order."},
    "max_attempts": {"type": int},
    "max_expiries": {"type": int},
    "backoff": {"type": Parsed(_backoff), "metavar": "BASE[,MAX]", "help": "Such as 5s,10m."},
    "keep_data": {"default": None, "help": "Keep a completed item's data for its dedupe window."},
    "total_concurrency": _COUNT | {"help": "For all of the tier's accounts together."},
    "total_throttle": _RATE | {"help": "For all of them together too."},
}
_SWITCHES = ("paused", "ordered", "keep_data")


def _settings(hidden: Iterable[str] = ()) -> Callable[[Command], Command]:
    """A hidden flag is still read, so that the event's error can say where it applies."""

    def decorate(command: Command) -> Command:
        flags = {name: name.replace("_", "-") for name in SETTINGS}
        choice = click.Choice(list(flags.values()))
        command = click.option("--unset", type=choice, metavar="SETTING", multiple=True)(command)
        for name, flag in reversed(flags.items()):
            spelling = f"--{flag}/--no-{flag}" if name in _SWITCHES else f"--{flag}"
            command = click.option(spelling, hidden=name in hidden, **_OPTIONS[name])(command)
        return command

    return decorate


def _given(values: dict[str, Any], unset: Iterable[str]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if value is not None}
    for name in (each.replace("-", "_") for each in unset):
        if given.setdefault(name, None) is not None:
            raise InvalidInput(f"`{name}` is both set and unset")
    return given


@click.command()
@options.level
@click.option("--tier", help="Where the account goes if it is new. Use `move` to change it.")
@_settings(hidden=TOTALS)
@options.operator
def configure(admin: Admin, as_json: bool, unset: tuple[str, ...], **values: Any) -> None:
    """Set weights and limits of an account or a part of it."""
    admin.configure(**_given(values, unset))
    conclude(as_json, {"published": 1}, "Published the settings.")


@click.command()
@click.option("--tier", help="For each account of this tier.")
@click.option("--function", help="For this function, in each account.")
@_settings()
@options.operator
def defaults(
    admin: Admin,
    tier: str | None,
    function: str | None,
    as_json: bool,
    unset: tuple[str, ...],
    **values: Any,
) -> None:
    """Set defaults for a tier, a function or both. With no settings, list them."""
    if given := _given(values, unset):
        admin.set_defaults(tier=tier, function=function, **given)
        return conclude(as_json, {"published": 1}, "Published the defaults.")
    report = admin.defaults(tier=tier, function=function)
    if as_json:
        return print_json(report)
    if report.defaults:
        show_defaults(report.defaults)
    else:
        say("No defaults.")
    page_end(None, report.unreachable)


def show_defaults(found: Iterable[DefaultSummary]) -> None:
    rows = (
        [x.tier, x.function, name, value, x.running if name == "total_concurrency" else None]
        for x in found
        for name, value in x.settings.items()
    )
    table(["tier", "function", "default", "value", "running"], rows)

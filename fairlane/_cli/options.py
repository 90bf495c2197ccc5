"""Options and types that several commands share."""

import json
import logging
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from fairlane._admin import Admin
from fairlane.runtime.addresses import Address
from fairlane.runtime.logs import start_logging
from fairlane.schemas.errors import FairlaneError, InvalidInput
from fairlane.schemas.events import DEFAULT_ENV
from fairlane.schemas.times import seconds

Command = Callable[..., None]

config = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Else $FAIRLANE_CONFIG, ./fairlane.toml, or embedded in ./.fairlane/.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
env = click.option("--env", default=DEFAULT_ENV, show_default=True, help="The environment.")


class Parsed(click.ParamType):
    """Given the bare function, click would drop the message that names the remedy."""

    name = "text"

    def __init__(self, parse: Callable[[str], object]) -> None:
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def duration(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, type=Parsed(seconds), metavar="DURATION", help=help)


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        hint = """text needs double quotes, so write '"yes"' in a shell"""
        raise InvalidInput(f"not JSON: {error}; {hint}") from None


def data(help: str) -> Callable[[Command], Command]:
    return click.option("--data", type=Parsed(_json), metavar="JSON", help=help)


def address(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(name, type=Parsed(Address.parse), metavar="HOST:PORT", help=help)


def level(command: Command) -> Command:
    for name in ("key", "function", "env"):
        command = click.option(f"--{name}", help=f"Only this {name}.")(command)
    return click.argument("account")(command)


def item(command: Command) -> Command:
    for name in ("id", "function", "account"):
        command = click.argument(name)(command)
    return env(command)


class _ExactAdmin(Admin):
    """Leaves users' JSON as text, so that a command prints each digit that was sent."""

    def _shown(self, report: Any) -> Any:
        return report


def operator(command: Command) -> Command:
    """Adds `--config` and `--json`, and passes an Admin first."""

    @wraps(command)
    def run(config: Path | None, **arguments: Any) -> None:
        start_logging("text", "warning")
        with _ExactAdmin(config) as admin:
            command(admin, **arguments)

    return config(as_json(run))


def service(command: Command) -> Command:
    """Adds `--config` and the options of the log."""

    @wraps(command)
    def run(log_format: str, log_level: str, **arguments: Any) -> None:
        start_logging(log_format, log_level)
        try:
            command(**arguments)
        except Exception as error:
            if log_format != "json" or isinstance(error, InvalidInput):
                raise
            foreseen = isinstance(error, FairlaneError)
            logging.getLogger("fairlane").critical("%s", error, exc_info=not foreseen)
            raise SystemExit(1) from None

    levels = click.Choice(["debug", "info", "warning", "error"])
    level = click.option("--log-level", type=levels, default="info", show_default=True)
    form = click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
    return config(form(level(run)))

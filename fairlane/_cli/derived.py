"""Makes a command's arguments and options from an operation's signature."""

import inspect
from collections.abc import Callable, Container
from functools import wraps
from typing import Any

import click
import msgspec
from msgspec.inspect import BoolType

from fairlane._admin import Admin
from fairlane._cli import options
from fairlane._cli.options import Command
from fairlane._cli.output import page_end, print_json
from fairlane._operations.definition import Parameter, definition_of

Method = Callable[..., object]


def arguments(
    method: Method, *flags: str, without: Container[str] = ()
) -> Callable[[Command], Command]:
    """A positional parameter is an argument, unless it is in `flags`. The rest are options."""

    def decorate(command: Command) -> Command:
        for each in reversed(definition_of(method).parameters.values()):
            positional = each.positional and each.name not in flags
            if each.name not in without:
                command = _declare(each, positional)(command)
        return command

    return decorate


def report(method: Method, *flags: str) -> Callable[[Command], click.Command]:
    """Makes a whole command of a function that prints the operation's report as text.

    After the report, the function may name any argument, or an option of its own.
    """
    operation = definition_of(method)

    def decorate(show: Command) -> click.Command:
        _, *wanted = inspect.signature(show).parameters

        @wraps(show)
        def run(admin: Admin, as_json: bool, **given: Any) -> None:
            found = method(admin, **{name: given[name] for name in operation.parameters})
            if as_json:
                return print_json(found)
            show(found, **{name: given[name] for name in wanted})
            page_end(getattr(found, "next", None), getattr(found, "unreachable", ()))

        command = arguments(method, *flags)(options.operator(run))
        return click.command(help=operation.summary)(command)

    return decorate


def _declare(parameter: Parameter, positional: bool) -> Callable[[Command], Command]:
    """Values stay text, which the operation reads as it reads a query."""
    about, default = parameter.about, parameter.default
    kind = click.Choice(parameter.choices) if parameter.choices else click.UNPROCESSED
    given: dict[str, Any] = {"required": default is msgspec.NODEFAULT, "metavar": about.metavar}
    if not given["required"]:
        given["default"] = f"{default:g}s" if about.metavar == "DURATION" and default else default
    if positional:
        return click.argument(parameter.name, type=kind, **given)
    flag = f"--{parameter.name.replace('_', '-')}"
    if isinstance(parameter.element, BoolType):
        return click.option(flag, is_flag=True, help=about.description)
    if parameter.repeats:
        given |= {"multiple": True, "callback": lambda _, __, values: values or None}
        kind = click.UNPROCESSED  # a value may hold commas
        given["metavar"] = about.metavar or ",".join(parameter.choices) or None
    return click.option(flag, type=kind, help=about.description, show_default=True, **given)

"""The commands that cancel or remove much of an account at once."""

import sys
from typing import Any

import click

from fairlane._admin import Admin
from fairlane._cli import options
from fairlane._cli.changes import _published
from fairlane._cli.output import conclude, progress_bar
from fairlane.schemas.errors import InvalidInput

_yes = click.option("--yes", is_flag=True, help="Do not ask for the account's name.")


def _at_terminal() -> bool:
    return sys.stdin.isatty()


def _confirm(account: str, warning: str) -> None:
    if not _at_terminal():
        raise InvalidInput("this cannot be undone; add --yes to go ahead")
    if click.prompt(f"{warning} Type the account's name to go ahead", err=True) != account:
        raise InvalidInput("that is not the account's name; nothing was published")


@click.command()
@options.level
@_yes
@options.operator
def purge(admin: Admin, as_json: bool, yes: bool, **level: Any) -> None:
    """Cancel all items of an account or a part of it."""
    if not yes:
        _confirm(level["account"], "Its waiting, running and dead items will be cancelled.")
    admin.purge(**level)
    _published(as_json, "the purge; `fairlane status ACCOUNT` follows it")


@click.command()
@click.argument("account")
@_yes
@click.option("--wait", is_flag=True, help="Return once every database has finished.")
@options.duration("--timeout", "Stop waiting after this long; the erase goes on.")
@click.option("--status", is_flag=True, help="Erase nothing, and say how far the last erase is.")
@options.operator
def erase(
    admin: Admin,
    as_json: bool,
    account: str,
    yes: bool,
    wait: bool,
    timeout: float | None,
    status: bool,
) -> None:
    """Remove all that the databases and the cache hold of an account."""
    if not status:
        if not yes:
            _confirm(account, "Its items, results, schedules and settings will be removed.")
        with progress_bar() as progress:
            admin.erase(
                account, wait=wait, timeout=timeout, progress=lambda x: progress(x, 0, None)
            )
        if not wait:
            return _published(as_json, "the erase; `fairlane erase ACCOUNT --status` follows it")
    found = admin.erasure(account)
    if found.finished and found.erased_at:
        text = f"{account} was erased as of {found.erased_at.isoformat(timespec='seconds')}."
    elif found.pending:
        text = f"Not finished, or not answering: database {', '.join(found.pending)}."
    else:
        text = f"No database has applied an erase of {account}."
    conclude(as_json, found, text)

"""The commands that publish an operator's events."""

from datetime import datetime
from typing import Any

import click
from msgspec import UNSET

from fairlane._admin import Admin
from fairlane._cli import derived, options
from fairlane._cli.options import Parsed
from fairlane._cli.output import (
    attributes,
    conclude,
    counted,
    page_end,
    print_json,
    progress_bar,
    say,
)
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.reports import DeadGroups, MoveStatus, RebalancePlan
from fairlane.schemas.times import seconds


def _published(as_json: bool, what: str, count: int = 1) -> None:
    conclude(as_json, {"published": count}, f"Published {what}.")


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput("write a time with an offset, such as 2030-01-02T03:04:05Z") from None


@click.command()
@options.level
@options.duration("--duration", "Resume by itself after this long, such as 10m.")
@options.operator
def pause(admin: Admin, as_json: bool, **level: Any) -> None:
    """Start no more items of an account or a part of it."""
    admin.pause(**level)
    _published(as_json, "the pause")


@click.command()
@options.level
@options.operator
def resume(admin: Admin, as_json: bool, **level: Any) -> None:
    """End a pause."""
    admin.resume(**level)
    _published(as_json, "the end of the pause")


@click.command()
@options.item
@click.option("--force", is_flag=True, help="Also end its lease now, if it is running.")
@options.operator
def cancel(admin: Admin, as_json: bool, force: bool, **item: str) -> None:
    """Cancel an item."""
    admin.cancel(**item, force=force)
    _published(as_json, "the cancel")


@click.command()
@options.item
@click.argument("name")
@options.data("What the workflow receives.")
@click.option("--signal-id", help="A repeat of it adds nothing.")
@options.operator
def signal(admin: Admin, as_json: bool, **fields: Any) -> None:
    """Send a signal to a workflow."""
    admin.signal(**fields)
    _published(as_json, "the signal")


@click.command("cancel-group")
@click.argument("account")
@click.argument("id")
@options.operator
def cancel_group(admin: Admin, account: str, id: str, as_json: bool) -> None:
    """Cancel the members of a group that have not ended."""
    admin.cancel_group(account, id)
    _published(as_json, "the cancel")


@click.command()
@options.item
@click.option("--at", type=Parsed(_moment), metavar="TIME", help="Such as 2030-01-02T03:04:05Z.")
@options.duration("--delay", "From now, such as 5m.")
@options.operator
def reschedule(admin: Admin, as_json: bool, **item: Any) -> None:
    """Give an item a new due time."""
    admin.reschedule(**item)
    _published(as_json, "the new due time")


@click.command()
@click.argument(
    "action", type=click.Choice(["list", "groups", "redrive", "discard"]), default="list"
)
@derived.arguments(Admin.dead)
@click.argument("id", required=False)
@derived.arguments(
    Admin.search,
    without=("account", "env", "function", "id", "state", "executor", "after", "limit"),
)
@click.option("--function", "named", help="In place of FUNCTION, for all accounts.")
@click.option("--all", "every", is_flag=True, help="Act on all that match.")
@click.option("--all-accounts", is_flag=True, help="In place of ACCOUNT.")
@options.operator
def dead(
    admin: Admin,
    action: str,
    account: str | None,
    function: str | None,
    id: str | None,
    env: str | None,
    error: str | None,
    every: bool,
    limit: int,
    after: str | None,
    as_json: bool,
    named: str | None,
    all_accounts: bool,
    **filters: Any,
) -> None:
    """List dead letters, count them by error, queue them again, or remove them.

    `groups` counts by error, and has nothing to do with --group, which names a group of items.

    Only redrive and discard take --function, --tag, --group, --since, --until and --all-accounts.
    To list by those filters, use `fairlane search --state dead`.
    """
    if action in ("redrive", "discard"):
        if every == (id is not None):
            raise InvalidInput(f"{action} takes ACCOUNT FUNCTION ID, or [ACCOUNT [FUNCTION]] --all")
        if (function is not None and named is not None) or (account is not None and all_accounts):
            raise InvalidInput("--function replaces FUNCTION, and --all-accounts replaces ACCOUNT")
        # A script whose `$ACCOUNT` is empty must not act on everyone.
        if account is None and not (all_accounts or named or any(filters.values())):
            raise InvalidInput(
                f"{action} needs ACCOUNT, a filter such as --function or --tag, or --all-accounts"
            )
        act = admin.redrive if action == "redrive" else admin.discard
        function = function if named is None else named
        count = act(
            UNSET if account is None else account, function, id, env=env, error=error, **filters
        )
        return _published(as_json, f"the {action} of {counted(count, 'dead letter')}", count)
    if named or all_accounts or any(filters.values()):
        raise InvalidInput(
            "--function, --tag, --group, --since, --until and --all-accounts are only for redrive "
            "and discard; to list by those filters, use `fairlane search --state dead`"
        )
    if id is not None:
        raise InvalidInput(f"{action} takes no ID; use `fairlane explain` for one item")
    if action == "groups":
        return _show_groups(admin.dead_groups(account, function, env=env), error, as_json)
    page = admin.dead(account, function, env=env, error=error, after=after, limit=limit)
    if as_json:
        return print_json(page)
    if page.dead:
        attributes(page.dead, "account", "env", "function", "id", "attempts", "died_at", "error")
    else:
        say("No dead letters on this page." if after or page.next else "No dead letters.")
    page_end(page.next, page.unreachable)


def _show_groups(report: DeadGroups, error: str | None, as_json: bool) -> None:
    if error is not None:
        raise InvalidInput("groups takes no --error; use `fairlane dead list --error`")
    if as_json:
        return print_json(report)
    if report.groups:
        attributes(report.groups, "count", "accounts", "last_died_at", "error")
    total = counted(report.total, "dead letter")
    say(f"{total} in all." if report.complete else f"These are the first {total}.")
    page_end(None, report.unreachable)


@click.command()
@click.argument("account")
@click.option("--to", required=True, metavar="SHARD", help="A shard or a tier.")
@click.option("--wait", is_flag=True, help="Return once the account is there.")
@click.option("--force", is_flag=True, help="Between databases: end running leases, not move them.")
@click.option("--epoch", type=int, help="With --force: only the move that has this epoch.")
@options.duration("--timeout", "Stop waiting after this long; the move goes on.")
@options.operator
def move(
    admin: Admin,
    account: str,
    to: str,
    wait: bool,
    force: bool,
    epoch: int | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Move an account to another shard or tier."""
    with progress_bar() as progress:

        def show(status: MoveStatus | None, message: str) -> None:
            if status is None:
                progress(message, 0, None)
            else:
                progress(f"{status.step}: {message}", status.copied, status.copied + status.left)

        admin.move(account, to, force=force, epoch=epoch, wait=wait, timeout=timeout, progress=show)
    if not wait:
        return _published(as_json, "the move; `fairlane status` follows it")
    found = admin.account(account)
    conclude(as_json, found, f"{account} is on {found.shard}, in database {found.database}.")


@derived.report(Admin.rebalance)
def rebalance(plan: RebalancePlan) -> None:
    attributes(plan.shards, "name", "accounts", "backlog", "lease_rate")
    say("")
    if plan.moves:
        attributes(plan.moves, "account", "source", "to", "reason")
        moves = counted(len(plan.moves), "move")
        say(f"Published {moves}." if plan.applied else f"Add --apply to start {moves}.")
    else:
        say("No move is needed.")


@click.command()
@click.argument("account")
@click.option("--ttl", type=Parsed(seconds), metavar="DURATION", required=True, help="Such as 10m.")
@click.option("--publish", multiple=True, metavar="FUNCTION", help="May be repeated.")
@options.env
@options.operator
def token(admin: Admin, as_json: bool, **claims: Any) -> None:
    """Make a token for one customer's pages."""
    made = admin.token(**claims)
    conclude(as_json, {"token": made}, made)

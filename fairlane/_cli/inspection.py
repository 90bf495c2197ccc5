"""The commands that only look."""

import sys
from pathlib import Path

import click

from fairlane._admin import Admin
from fairlane._cli import derived, options
from fairlane._cli.output import attributes, counted, details, print_json, say, table
from fairlane._cli.settings import show_defaults
from fairlane.schemas import reports

_LOAD = ("queued", "running", "dead")
_USAGE = (*_LOAD, "oldest_wait", "weight", "concurrency", "paused")
_WAITS_SHOWN = 5
_SOURCES = {
    "own": "its own",
    "tier_function": "the default of its tier and function",
    "function": "the default of its function",
    "tier": "the default of its tier",
}


@click.command()
@click.argument("account", required=False)
@options.operator
def status(admin: Admin, account: str | None, as_json: bool) -> None:
    """Show the databases and shards, or one account."""
    if account is not None:
        return _show_account(admin, account, as_json)
    report = admin.status()
    if as_json:
        return print_json(report)
    _show_system(report)
    if waits := [each for each in admin.waits(limit=_WAITS_SHOWN).accounts if each.why]:
        say("")
        _show_waits(waits)


def _show_system(report: reports.SystemStatus) -> None:
    rows: list[list[object]] = []
    for each in report.databases:
        state = "up" if each.ready else "not ready" if each.reachable else "down"
        lag = None if each.lag is None else sum(each.lag.values())
        behind = None if each.lag_seconds is None else round(max(each.lag_seconds.values()))
        load = [each.accounts, each.queued, each.running, each.dead, lag, behind, each.held]
        known = load if each.ready else [None] * len(load)
        rows.append([each.name, state, *known, each.last_snapshot_at])
    table(
        [
            "database",
            "state",
            "accounts",
            *_LOAD,
            "log lag",
            "lag seconds",
            "held",
            "last snapshot",
        ],
        rows,
    )
    say("")
    ready = {each.name for each in report.databases if each.ready}
    shards = (
        [
            each.name,
            each.database,
            each.accounts,
            each.queued,
            each.running,
            each.dead,
            each.drain_seconds,
        ]
        for each in report.shards
        if each.database in ready
    )
    table(["shard", "database", "accounts", *_LOAD, "seconds to drain"], shards)
    if report.defaults:
        say("")
        show_defaults(report.defaults)
    if full := sum(each.full_accounts or 0 for each in report.databases):
        say(f"{counted(full, 'account')} at `max_queued`; see `fairlane accounts --order queued`.")
    _show_moves(report.moves)
    for name, error in [*((d.name, d.error) for d in report.databases), ("log", report.log_error)]:
        if error:
            say(f"{name}: {error}", err=True)
    for each in report.databases:
        if each.ready and each.owned is False:
            say(reports.NO_OWNER.format(database=each.name), err=True)
    for warning in dict.fromkeys(text for each in report.databases for text in each.warnings):
        say(warning, err=True)
    for warning in report.log_warnings:
        say(f"log: {warning}", err=True)


def _show_account(admin: Admin, account: str, as_json: bool) -> None:
    report = admin.account(account)
    if as_json:
        return print_json(report)
    more = ("paused_until", "throttle", "throttled_until", "max_queued", "note", "environments")
    details(report, "account", "shard", "database", *_USAGE, *more)
    if why := report.why:
        say("")
        say(f"`{why.id}` of function `{why.function}` has waited longest. {why.message}")
    page = admin.functions(account)
    if page.functions:
        say("")
        attributes(page.functions, "env", "function", *_USAGE)
    scopes = [(None, None, report), *((each.env, each.function, each) for each in page.functions)]
    settings = [
        [env, function, name, value, _SOURCES[usage.sources.get(name, "own")]]
        for env, function, usage in scopes
        for name, value in (usage.inherited | usage.settings).items()
    ]
    if settings:
        say("")
        table(["env", "function", "setting", "value", "from"], settings)
    if page.next is not None:
        say("It has more functions; the dashboard shows them all.", err=True)
    _show_moves([report.move] if report.move else [])
    if report.recent_moves:
        say("")
        attributes(report.recent_moves, "ended_at", "source", "to", "force", "outcome")


def _show_moves(moves: list[reports.MoveStatus]) -> None:
    if moves:
        say("")
        attributes(moves, "account", "to", "epoch", "next_to", "step", "copied", "left", "message")


@derived.report(Admin.accounts)
def accounts(page: reports.AccountList) -> None:
    attributes(page.accounts, "account", "shard", *_USAGE)


@derived.report(Admin.items, "function")
def items(page: reports.AccountItemList, id: str | None) -> None:
    if not page.items:
        return say("No such items. One that has ended is kept for the dedupe window.")
    names = ("env", "function", "id", "state", "enqueued_at", "ended_at", "attempts", "error")
    if id is None:
        return attributes(page.items, *names)
    for number, item in enumerate(page.items):
        if number:
            say("")
        attributes([item], *names)
        _show_history(item.history)


@derived.report(Admin.find)
def find(page: reports.FoundList) -> None:
    if page.items:
        attributes(page.items, "account", "env", "function", "id")
    else:
        say("No such item. One that has ended is kept for the dedupe window.")


@derived.report(Admin.item_data)
def data(report: reports.ItemData) -> None:
    print_json(report.data)


@derived.report(Admin.group)
def group(report: reports.GroupStatus) -> None:
    counts = ("size", "pending", "completed", "dead", "cancelled", "skipped")
    details(report, *counts, "missing", "finished", "was_cancelled")


def _show_history(runs: list[reports.Run]) -> None:
    if runs:
        say("")
        attributes(runs, "started_at", "ended_at", "executor", "outcome", "error")


@derived.report(Admin.waits)
def waits(page: reports.WaitList) -> None:
    if page.accounts:
        _show_waits(page.accounts)
    else:
        say("No due item is waiting.")


def _show_waits(waiting: list[reports.AccountSummary]) -> None:
    rows: list[list[object]] = []
    for each in waiting:
        item = [each.why.function, each.why.id, each.why.message] if each.why else [None] * 3
        rows.append([each.account, each.queued, each.oldest_wait, *item])
    table(["account", "queued", "oldest wait", "function", "id", "why"], rows)


@derived.report(Admin.executors)
def executors(page: reports.ExecutorList) -> None:
    if page.executors:
        times = ("running_since", "asked_at")
        attributes(page.executors, "executor", "state", "running", *times, "functions")
    else:
        say("No executor is running.")


@derived.report(Admin.explain)
def explain(report: reports.Explanation) -> None:
    say(report.message)
    if report.note:
        say(report.note)
    say("")
    times = ("enqueued_at", "due_at", "start_by", "until", "started_at", "expires_at", "ended_at")
    failures = ["attempts"] if report.attempts else []  # a 0 would read as "it never ran"
    ranks = [name for name in ("priority", "tags") if getattr(report, name)]
    details(
        report,
        "state",
        "reason",
        "group",
        "skipped_by",
        "key",
        *ranks,
        *times,
        *failures,
        "executor",
        "error",
    )
    values = [(name, getattr(report, name)) for name in ("progress", "result")]
    if shown := [(name, value) for name, value in values if bytes(value) != b"null"]:
        table(["", ""], shown)
    if report.result_error:
        say(f"Its result was not kept: {report.result_error}")
    if parent := report.parent:
        say(f"It is a child of step `{parent.step}` of `{parent.id}`, in `{parent.function}`.")
    if report.steps:
        say("")
        attributes(
            report.steps, "name", "kind", "state", "started_at", "ended_at", "attempts", "error"
        )
    _show_history(report.history)
    if report.holders:
        say("")
        attributes(report.holders, "function", "id", "key", "executor", "started_at")


@click.command()
@derived.arguments(Admin.rejected, "database")
@click.option("--export", is_flag=True, help="Print them all, whole, for `fairlane publish`.")
@options.operator
def rejected(admin: Admin, database: str | None, export: bool, limit: int, as_json: bool) -> None:
    """List the latest events that processors could not accept."""
    if export:
        return _export_rejected(admin, database)
    report = admin.rejected(database, limit=limit)
    if as_json:
        return print_json(report)
    if not report.rejected:
        return say("No rejected events.")
    table(
        ["at", "place", "reason", "begins"],
        (
            [e.at, f"{e.topic}[{e.partition}]@{e.offset}#{e.index}", e.reason, e.first_bytes[:80]]
            for e in report.rejected
        ),
    )


def _export_rejected(admin: Admin, database: str | None) -> None:
    missing = 0
    for line in admin.export_rejected(database):
        if line is None:
            missing += 1
        elif sys.stdout.isatty():
            say(line.decode(errors="backslashreplace"))
        else:
            click.echo(line)
    if missing:
        say(f"Left out {counted(missing, 'event')} that the log no longer has.", err=True)


@click.command()
@options.config
@options.as_json
def doctor(config: Path | None, as_json: bool) -> None:
    """Check the configuration and each server, and name remedies."""
    from fairlane._doctor import examine

    checks = examine(config)
    ok = all(check.status != "fail" for check in checks)
    if as_json:
        print_json({"ok": ok, "checks": checks})
    else:
        table(["", "", ""], [(check.status, check.name, check.message) for check in checks])
    raise SystemExit(0 if ok else 1)

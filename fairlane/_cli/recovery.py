"""The commands that reach the log and the databases themselves."""

from pathlib import Path

import click

from fairlane._admin import Admin
from fairlane._cli import derived, options
from fairlane._cli.output import attributes, conclude, counted, print_json, progress_bar, say
from fairlane.schemas.errors import InvalidInput


@click.command()
@options.operator
def init(admin: Admin, as_json: bool) -> None:
    """Create topics, and prepare or migrate databases. Safe to repeat."""
    with progress_bar() as progress:
        admin.init(
            progress=lambda name, step, rows: progress(f"{name}: {step}, {rows:,} rows", rows, None)
        )
    conclude(as_json, {"ready": True}, "The topics and databases are ready.")


@click.command()
@derived.arguments(Admin.check)
@options.operator
def check(admin: Admin, repair: bool, as_json: bool) -> None:
    """Audit the databases while they run."""
    report = admin.check(repair=repair)
    if as_json:
        print_json(report)
    else:
        if report.problems:
            names = ("database", "account", "function", "code", "repaired", "message")
            attributes(report.problems, *names)
        for finding in report.unverified:
            say(f"Too busy to judge in {finding.database}: {finding.message}")
        left = sum(not finding.repaired for finding in report.problems)
        say(
            f"Checked {counted(report.accounts, 'account')}, "
            f"{counted(report.functions, 'function')} and {counted(report.items, 'item')}: "
            f"{counted(left, 'problem')} left."
        )
    raise SystemExit(0 if report.ok else 1)


@click.command()
@click.option("--database", help="Only this one.")
@options.operator
def snapshot(admin: Admin, database: str | None, as_json: bool) -> None:
    """Write the live state to the log, for a later replay."""
    with progress_bar() as progress:
        records = admin.snapshot(
            database, progress=lambda name, done: progress(f"{name}: {done:,} records", done, None)
        )
    each = ", ".join(f"{counted(count, 'record')} of {name}" for name, count in records.items())
    conclude(as_json, {"records": records}, f"Wrote {each}.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.operator
def backup(admin: Admin, file: Path, as_json: bool) -> None:
    """Write an embedded installation to one file, even while it runs."""
    size = admin.backup(file)
    conclude(as_json, {"bytes": size}, f"Wrote {counted(size, 'byte')} to {file}.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.operator
def restore(admin: Admin, file: Path, as_json: bool) -> None:
    """Put a backup into an empty embedded installation."""
    made_at = admin.restore(file)
    text = f"Restored the backup of {made_at:%Y-%m-%d %H:%M:%S} UTC. Start the services."
    conclude(as_json, {"made_at": made_at}, text)


@click.command("accept-gap")
@click.option("--database", help="Only this one.")
@options.operator
def accept_gap(admin: Admin, database: str | None, as_json: bool) -> None:
    """Go on without events that retention removed unread."""
    from fairlane.processors.gaps import describe_gap

    gaps = admin.accept_gap(database)
    if not as_json:
        for gap in gaps:
            say(f"Lost: {describe_gap(gap)}.")
    remedy = "Start the processors, and publish those events again."
    conclude(as_json, {"gaps": gaps}, remedy if gaps else "Retention has left no gap.")


@click.command()
@click.option("--tier", help="The tier to empty or shrink.")
@click.option("--database", help="Empty every tier on this database.")
@click.option("--to", metavar="TIER", help="The tier that takes the accounts.")
@click.option("--keep", type=click.IntRange(1), metavar="N", help="Shrink the tier to N shards.")
@click.option("--cancel", is_flag=True, help="Let the shards take accounts again.")
@options.duration("--timeout", "Stop after this long; run it again to go on.")
@options.operator
def retire(
    admin: Admin,
    tier: str | None,
    database: str | None,
    to: str | None,
    keep: int | None,
    cancel: bool,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Empty shards, a tier or a database, so that it can be removed."""
    if cancel:
        if to or keep:
            raise InvalidInput("--cancel takes only --tier or --database")
        admin.cancel_retirement(tier, database=database)
        return conclude(as_json, {"cancelled": True}, "Its shards take accounts again.")
    with progress_bar() as progress:
        moved = admin.retire(
            tier,
            database=database,
            to=to,
            keep=keep or 0,
            timeout=timeout,
            progress=lambda text: progress(text, 0, None),
        )
    text = (
        f"Moved {counted(moved, 'account')}, and none is left. Now edit the configuration, run "
        "`fairlane init` and restart the services."
    )
    conclude(as_json, {"moved": moved}, text)


@click.command()
@click.option("--into", required=True, metavar="DB", help="The database to fill.")
@click.option("--from", "source", metavar="DB", help="Whose accounts; by default its own.")
@click.option("--account", "accounts", multiple=True, help="Only this one; may be repeated.")
@click.option("--source-lost", is_flag=True, help="Go on although the source does not answer.")
@options.operator
def replay(
    admin: Admin,
    into: str,
    source: str | None,
    accounts: tuple[str, ...],
    source_lost: bool,
    as_json: bool,
) -> None:
    """Rebuild accounts from the log. Run it again to resume."""
    with progress_bar() as progress:
        report = admin.replay(
            into, source=source, accounts=accounts, source_lost=source_lost, progress=progress
        )
    text = (
        f"Replayed {counted(report.accounts, 'account')} into {into}: "
        f"{counted(report.records, 'record')}."
    )
    if report.warning and not as_json:
        say(f"Warning: {report.warning}.", err=True)
    conclude(as_json, report, text)

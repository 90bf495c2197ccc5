"""The commands that set, remove and list schedules."""

from typing import Any, get_args

import click

from fairlane._admin import Admin
from fairlane._cli import derived, options
from fairlane._cli.output import cell, conclude, say, table
from fairlane.schemas.fields import CatchUp, Overlap
from fairlane.schemas.reports import ScheduleList, ScheduleSummary


@click.command()
@options.item
@click.option("--cron", metavar="EXPRESSION", help="Such as '0 9 * * MON-FRI'.")
@click.option("--timezone", metavar="ZONE", help="Of --cron, such as Europe/Oslo; else UTC.")
@options.duration("--every", "In place of --cron, such as 15m.")
@options.data("Each tick's data.")
@click.option("--key", help="Each tick's key.")
@click.option("--priority", type=int, help="Each tick's priority.")
@click.option("--tag", "tags", multiple=True, help="A tag of each tick; up to five.")
@options.duration("--jitter", "Delay its ticks by a steady offset of up to this long.")
@click.option("--overlap", type=click.Choice(get_args(Overlap)), help="While the last is live.")
@click.option("--catch-up", type=click.Choice(get_args(CatchUp)), help="Of ticks that it missed.")
@options.operator
def schedule(admin: Admin, as_json: bool, **fields: Any) -> None:
    """Set or replace a schedule."""
    admin.schedule(**{name: value for name, value in fields.items() if value is not None})
    conclude(as_json, {"published": 1}, "Published the schedule.")


@click.command()
@options.item
@options.operator
def unschedule(admin: Admin, as_json: bool, **item: str) -> None:
    """Remove a schedule."""
    admin.unschedule(**item)
    conclude(as_json, {"published": 1}, "Published the schedule's removal.")


@derived.report(Admin.schedules)
def schedules(page: ScheduleList) -> None:
    if page.schedules:
        headers = ["account", "env", "function", "id", "when", "last tick", "next tick", "missed"]
        table(headers, map(_row, page.schedules))
    else:
        say("No schedules.")


def _row(each: ScheduleSummary) -> list[object]:
    when = f"{each.cron} in {each.timezone}" if each.cron else f"every {cell(each.every)} s"
    following = "paused" if each.paused else each.problem or each.next_tick_at
    names = [each.account, each.env, each.function, each.id]
    return [*names, when, each.last_tick_at, following, each.missed]

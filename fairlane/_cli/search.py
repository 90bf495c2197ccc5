"""Commands that search, cancel what a search finds, and report usage."""

import csv
import io
import re
from datetime import date
from typing import Any

import click

from fairlane._admin import Admin
from fairlane._cli import derived, options
from fairlane._cli.output import attributes, conclude, counted, say
from fairlane.runtime.logs import printable
from fairlane.schemas.reports import SearchList, UsageList

_COUNTS = ("runs", "completed", "dead", "seconds")
# What a spreadsheet leaves as it is. It runs a formula, and makes a number or a date of `007`,
# `1e5` or `MAR-1`. One that splits at semicolons would find a new cell after each.
_PLAIN = re.compile(
    r"(?!(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d|(true|false)$)[^\W\d]", re.I
)
_AFTER_SEMICOLON = re.compile(r';(?=[\s"]*[-+=@])')


@derived.report(Admin.search)
def search(page: SearchList, after: str | None) -> None:
    if not page.items:
        return say("No items on this page." if after or page.next else "No items.")
    extras = [x for x in ("executor", "tags", "error") if any(getattr(y, x) for y in page.items)]
    attributes(page.items, "since", "account", "env", "function", "id", "state", *extras)


@click.command("cancel-matching")
@derived.arguments(Admin.search, without=("after", "limit"))
@options.operator
def cancel_matching(admin: Admin, as_json: bool, **filters: Any) -> None:
    """Cancel the queued and running items that a search finds."""
    count = admin.cancel_matching(**{name: x for name, x in filters.items() if x is not None})
    conclude(as_json, {"published": count}, f"Published the cancel of {counted(count, 'item')}.")


@derived.report(Admin.usage)
@click.option("--csv", "as_csv", is_flag=True, help="Write a file for a spreadsheet.")
def usage(report: UsageList, by: tuple[str, ...] | None, as_csv: bool) -> None:
    fields = [*dict.fromkeys(",".join(by or ["account"]).split(",")), *_COUNTS]
    if not as_csv:
        return attributes(report.rows, *fields) if report.rows else say("No runs.")
    text = io.StringIO()
    rows = ([_csv_cell(getattr(row, name)) for name in fields] for row in report.rows)
    csv.writer(text).writerows([fields, *rows])
    # Without the mark at its start, Excel reads the file in the computer's own code page.
    click.echo(text.getvalue().encode("utf-8-sig"), nl=False)


def _csv_cell(value: object) -> object:
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    if not isinstance(value, str):
        return value
    text = _AFTER_SEMICOLON.sub(";'", printable(value))
    return text if _PLAIN.match(text) else f"'{text}"

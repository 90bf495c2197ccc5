"""The commands that find an item from its id, and show its data."""

import click

from fairlane._admin import Admin
from fairlane._cli import options
from fairlane._cli.output import attributes, page_end, print_json, say


@click.command()
@click.argument("id")
@options.limit
@options.after
@options.operator
def find(admin: Admin, id: str, limit: int, after: str | None, as_json: bool) -> None:
    """Say which accounts and functions have an item with this id."""
    page = admin.find(id, after=after, limit=limit)
    if as_json:
        return print_json(page)
    if page.items:
        attributes(page.items, "account", "env", "function", "id")
    else:
        say("No such item. One that has ended is kept for the dedupe window.")
    page_end(page.next, page.unreachable)


@click.command()
@options.item
@options.operator
def data(admin: Admin, as_json: bool, **item: str) -> None:
    """Print the data of an item that is queued, running or a dead letter."""
    report = admin.item_data(**item)
    print_json(report if as_json else report.data)

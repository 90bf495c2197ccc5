"""What commands print. Users' text is never read as markup, nor by the terminal as a command."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import click
import msgspec

from fairlane.runtime.logs import printable

ShowProgress = Callable[[str, int, int | None], None]


def say(text: str, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_json(report: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(report)).decode()
    if not text.isascii() or "\x7f" in text:
        text = "".join(each if each < "\x7f" else json.dumps(each)[1:-1] for each in text)
    click.echo(text)


def conclude(as_json: bool, report: object, text: str) -> None:
    if as_json:
        print_json(report)
    else:
        say(text)


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}".rstrip("0").rstrip(".")
        case datetime():
            return value.astimezone().isoformat(timespec="seconds")
        case str():
            return printable(value)
    return printable(msgspec.json.encode(value).decode())


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    drawn = Table(box=None, pad_edge=False, show_header=any(headers))
    for number, header in enumerate(headers):
        numeric = any(header and type(row[number]) in (int, float) for row in rows)
        drawn.add_column(header, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        drawn.add_row(*(Text(cell(value)) for value in row))
    # Into a pipe, each row stays on one line.
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(drawn)
    for line in captured.get().splitlines():
        click.echo(line.rstrip())


def attributes(things: Iterable[object], *names: str) -> None:
    """A table with a row for each thing."""
    rows = ([getattr(thing, name) for name in names] for thing in things)
    table([name.replace("_", " ") for name in names], rows)


def details(thing: object, *names: str) -> None:
    """Those attributes of one thing that have a value."""
    values = ((name.replace("_", " "), getattr(thing, name)) for name in names)
    table(["", ""], [(name, value) for name, value in values if value not in (None, {})])


def page_end(cursor: str | None, unreachable: Sequence[str] = ()) -> None:
    if cursor is not None:
        say(f"There are more: add --after={cursor}", err=True)
    for name in unreachable:
        say(f"Database `{name}` did not answer, and is left out.", err=True)


@contextmanager
def progress_bar() -> Iterator[ShowProgress]:
    """On standard error, if that is a terminal. It takes a text, what is done, and the total."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    if not sys.stderr.isatty():
        yield lambda text, done, total: None
        return
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=Column()),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda text, done, total: bar.update(
            task, description=printable(text), completed=done, total=total
        )

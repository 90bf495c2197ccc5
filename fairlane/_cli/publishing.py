"""Publishing a file: one reading to check all of it, and another to send it."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from fairlane._cli import options
from fairlane._cli.output import ShowProgress, conclude, counted, print_json, progress_bar, say
from fairlane._http.descriptions import event_schema
from fairlane.ingest.files import EventFile, FileEntry, open_events
from fairlane.ingest.publisher import Publisher
from fairlane.runtime.config import load_config
from fairlane.runtime.logs import start_logging
from fairlane.schemas.errors import InvalidInput, PublishError, QueueFull
from fairlane.schemas.events import Event

_CHUNK_EVENTS = 20_000
_CHUNK_BYTES = 8 << 20
_ERRORS_SHOWN = 20
_PROGRESS_EVENTS = 2_000


@click.command()
@click.argument("file")
@click.option("--skip-invalid", is_flag=True, help="Publish the good events even if some are bad.")
@click.option("--bulk/--no-bulk", default=None, help="Keep no order with other calls.")
@options.config
@options.as_json
def publish(
    file: str, skip_invalid: bool, bulk: bool | None, config: Path | None, as_json: bool
) -> None:
    """Publish JSON Lines, a JSON array or CSV; - is standard input."""
    start_logging("text", "warning")
    with (
        closing(Publisher.open(load_config(config))) as publisher,
        open_events(file) as events,
        progress_bar() as progress,
    ):
        good, bad = _check(events, publisher, progress)
        if bad and not skip_invalid:
            raise InvalidInput(
                f"nothing was published: {counted(bad, 'bad event')} of {good + bad:,}; "
                "correct the file, or add --skip-invalid"
            )
        sent = 0
        for line, chunk in _chunks(events, publisher):
            progress("publishing", sent, good)
            try:
                publisher.publish(chunk, bool(bulk))
            except QueueFull as error:
                raise QueueFull(
                    f"{error}. The log has only the events before line {line}"
                ) from None
            except PublishError as error:
                raise PublishError(
                    f"{error}. The log has every event before line {line}, and perhaps some after; "
                    "publishing the file again repeats only the events that have no id"
                ) from None
            sent += len(chunk)
    skipped = f", and skipped {bad:,}" if bad else ""
    report = {"published": sent, "skipped": bad, "bulk": bool(bulk)}
    conclude(as_json, report, f"Published {counted(sent, 'event')}{skipped}.")


@click.command()
@options.config
@options.as_json
def schema(config: Path | None, as_json: bool) -> None:
    """Print the JSON Schema of an event."""
    print_json(event_schema())


def _entries(events: EventFile, publisher: Publisher) -> Iterator[FileEntry]:
    for entry in events:
        try:
            if not isinstance(entry.event, InvalidInput):
                publisher.check(entry.event)
        except InvalidInput as error:
            entry = FileEntry(entry.line, error)
        yield entry


def _check(events: EventFile, publisher: Publisher, progress: ShowProgress) -> tuple[int, int]:
    """Count the good events and the bad."""
    seen = bad = 0
    for seen, (line, event) in enumerate(_entries(events, publisher), 1):
        if isinstance(event, InvalidInput):
            bad += 1
            if bad <= _ERRORS_SHOWN:
                say(f"line {line}: {event}", err=True)
        if not seen % _PROGRESS_EVENTS:
            progress("checking", events.bytes_read, events.size)
    if bad > _ERRORS_SHOWN:
        say(f"... and {bad - _ERRORS_SHOWN:,} more", err=True)
    return seen - bad, bad


def _chunks(events: EventFile, publisher: Publisher) -> Iterator[tuple[int, list[Event]]]:
    """The good events, a bounded number at a time, with the line of the first."""
    chunk: list[Event] = []
    first = size = 0
    for line, event in _entries(events, publisher):
        if isinstance(event, InvalidInput):
            continue
        first = first if chunk else line
        chunk.append(event)
        size += len(getattr(event, "data", b""))
        if len(chunk) == _CHUNK_EVENTS or size >= _CHUNK_BYTES:
            yield first, chunk
            chunk, size = [], 0
    if chunk:
        yield first, chunk

"""The rows of workflows: pages of text, which are markers, and the index of each run's mailbox.

The index is derived from records as they are written, so a move or a replay copies none of it.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Span, Transaction
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.events import Signal
from fairlane.schemas.flows import PAGE_BYTES, Flow, Letter, Page, Parent, Text
from fairlane.schemas.records import Copy, Record
from fairlane.schemas.stamps import stamp_ms
from fairlane.schemas.steps import MAX_VALUE_BYTES, Step

RUN_TIMER = b"w"  # the subject is a run, which may have to wake or to cancel its children

LETTERS = b"\x00"  # + name's digest + stamp -> the digest of a signal's id, until it is received
BROODS = b"\x01"  # + digest of a brood's id -> how many of its children have been cancelled
COUNTS = b"\x02"  # -> Counts

_READ_BYTES = MAX_VALUE_BYTES + 50_000  # more than any entry

decode_entries = msgspec.json.Decoder(Step).decode_lines


class Counts(msgspec.Struct, array_like=True):
    """Of a mailbox's signals."""

    waiting: int = 0
    refused: int = 0  # since it was last empty
    listed: bool = False  # whether it has a row among the full mailboxes


def read_counts(tx: Transaction, runs: Iterable[bytes]) -> dict[bytes, Counts]:
    runs = list(runs)
    values = tx.get_many([layout.MAILBOXES + run + COUNTS for run in runs], snapshot=True)
    return {
        run: msgspec.msgpack.decode(value, type=Counts) if value else Counts()
        for run, value in zip(runs, values, strict=True)
    }


def write_counts(tx: Transaction, counts: Mapping[bytes, Counts]) -> None:
    for run, own in counts.items():
        if own.waiting > 0:
            tx.set(layout.MAILBOXES + run + COUNTS, msgspec.msgpack.encode(own))
        else:
            tx.clear(layout.MAILBOXES + run + COUNTS)


def letters_prefix(run: bytes, name: str) -> bytes:
    return layout.MAILBOXES + run + LETTERS + layout.digest(name)


def signal_copies(event: Signal, stamp: bytes, window_ms: int) -> list[Copy]:
    time_ms = stamp_ms(stamp)
    data, pages = Text(stamp).extended(bytes(event.data))
    flow = Flow(parent=Parent(b"", event.function, event.id), until_ms=time_ms + window_ms)
    letter = Letter(event.name, data, flow.until_ms)
    own_id = f"\0signal {len(event.id)} {event.id} {event.signal_id or stamp.hex()}"
    own = Record(own_id, flow=replace(flow, letter=letter))
    return [*map(Copy, page_markers(pages, flow, time_ms)), Copy(own)]


def page_markers(pages: Mapping[str, bytes], flow: Flow, now_ms: int) -> list[Record]:
    return [
        Record(page_id, flow=replace(flow, page=Page(now_ms, text)))
        for page_id, text in pages.items()
    ]


def page_keys(function: bytes, text: Text, first: int = 0, end: int | None = None) -> list[bytes]:
    numbers = range(first, text.pages if end is None else min(end, text.pages))
    return [layout.record_key(function, text.page_id(number)) for number in numbers]


def read_text(
    tx: Transaction, function: bytes, text: Text, start: int = 0, size: int = _READ_BYTES
) -> bytes | None:
    """None if a page of it is not here."""
    first, end = start // PAGE_BYTES, (start + size) // PAGE_BYTES + 1
    # As scans, which count towards the cost of a round.
    spans = [Span(key, layout.after(key), 1) for key in page_keys(function, text, first, end)]
    parts = []
    for rows in tx.scan_many(spans, snapshot=True) if spans else ():
        flow = decode_record(rows[0][1]).flow if rows else None
        if flow is None or flow.page is None:
            return None
        parts.append(flow.page.text)
    if end > text.pages:
        parts.append(text.tail)
    return b"".join(parts)[start % PAGE_BYTES :]


def read_entries(
    tx: Transaction, function: bytes, text: Text, cursor: int
) -> tuple[list[Step], int] | None:
    """Some of a journal from `cursor` on, and the cursor after them. None if a page is not here."""
    if (lines := read_text(tx, function, text, cursor)) is None:
        return None
    lines = lines[: lines.rfind(b"\n") + 1]
    return decode_entries(lines), cursor + len(lines)


def entry_line(entry: Step) -> bytes:
    # A value is kept as it was sent, and JSON has line breaks only where a space would do.
    return msgspec.json.encode(entry).replace(b"\n", b" ") + b"\n"

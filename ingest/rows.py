"""CSV rows, rewritten as JSON events so that the one event parser judges them."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import IO, Any

import msgspec
from msgspec import Raw

from fairlane.ingest.columns import (
    ENQUEUE_FIELDS,
    FIELDS,
    TAG,
    TYPES,
    Column,
    field_name,
    is_header,
    read_columns,
)
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.events import NO_LIMIT
from fairlane.schemas.times import seconds

_TEXT_FIELDS = {
    "account",
    "env",
    "function",
    "id",
    "key",
    "at",
    "tier",
    "to",
    "death",
    "traceparent",
    "cron",
    "timezone",
}
_DURATION_FIELDS = {"duration", "every", "jitter", "delay", "debounce", "max_delay", "start_within"}

_EMPTY_ROW = re.compile(r'[\s,;"]*')
_TITLE_LINES = 20
_UNTITLED = Column("", "")
# How a spreadsheet saves a long number. Its last digits are gone, so many names would become one.
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]\d{1,18})?([eE][+-]?\d\d?)?")
_THOUSANDS = re.compile(r"([1-9]\d{0,2})([.,])(\d{3})")


def read_rows(text: IO[str], max_chars: int) -> Iterator[tuple[int, bytes | InvalidInput]]:
    """Yield each row's first line and its event as JSON."""
    csv.field_size_limit(max(csv.field_size_limit(), max_chars))
    lines = _Lines(text, max_chars)
    try:
        if (header := _find_header(lines)) is None:
            return
        rows = _reader(lines, header.delimiter, strict=True)
        lines.start_row()
        for row in rows:
            if "".join(row).strip():
                try:
                    yield lines.row_line, header.event(row)
                except InvalidInput as error:
                    yield lines.row_line, error
            lines.start_row()
    except csv.Error as error:
        raise InvalidInput(
            f"line {lines.row_line}: not CSV ({error}); close each quote, and double those inside"
        ) from None
    except InvalidInput as error:
        raise InvalidInput(f"line {lines.row_line}: {error}") from None


class _Lines:
    """Counts lines, and keeps the csv module from gathering an endless row."""

    def __init__(self, text: IO[str], max_chars: int) -> None:
        self._text = text
        self._max_chars = max_chars
        self._count = 0
        self.start_row()

    def start_row(self) -> None:
        self.row_line = self._count + 1
        self._room = self._max_chars

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(self._room + 1):
            self._count += 1
            self._room -= len(line)
            if self._room < 0:
                raise InvalidInput(
                    f"the row is longer than {self._max_chars} characters; is a quote left open?"
                )
            yield line


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(lines: _Lines) -> "_Header | None":
    """Read past any title, and then the header. None if the file is empty."""
    above: dict[int, str] = {}
    for line in lines:
        for delimiter in ",;\t":
            if is_header(next(_reader([line], delimiter))):
                titles = next(_reader(chain([line], lines), delimiter, strict=True))
                header = _Header(titles, delimiter)
                header.check_title(above)
                return header
        if not _EMPTY_ROW.fullmatch(line):
            above[lines.row_line] = line
        if len(above) > _TITLE_LINES:
            break
        lines.start_row()
    if not above:
        return None
    lines.row_line = min(above)
    raise InvalidInput(
        "expected UTF-8 text: JSON, or CSV with commas, semicolons or tabs and a header that has "
        f"`account` and `function` (or `type`); found {above[lines.row_line].strip()[:60]!r}"
    )


class _Header:
    def __init__(self, titles: list[str], delimiter: str) -> None:
        self.delimiter = delimiter
        self._columns = read_columns(titles)
        self._names = [field_name(title) for title in titles]
        self._width = max(place for place, name in enumerate(self._names, 1) if name)
        self._account = self._names.index("account")
        self._type = self._names.index("type") if "type" in self._names else None

    def check_title(self, lines: dict[int, str]) -> None:
        """Sorting a sheet can leave its header among the rows, which must not pass for a title."""
        needed = [n for n, name in enumerate(self._names) if name in ("function", "type")]
        for number, line in lines.items():
            row = [cell.strip() for cell in next(_reader([line], self.delimiter))]
            if len(row) >= self._width and row[self._account] and any(row[n] for n in needed):
                raise InvalidInput(
                    f"this is the header, but line {number} looks like an event; "
                    "move that line below the header, or remove it"
                )

    def event(self, row: list[str]) -> bytes:
        if len(row) < self._width:
            raise InvalidInput(f"the row has {len(row)} cells, but the header has {self._width}")
        if "account" in row[self._account].lower() and all(
            field_name(cell.lstrip("\ufeff")) == name
            for cell, name in zip(row, self._names, strict=False)
        ):
            raise InvalidInput("the header is repeated here; remove this line")
        try:
            "".join(row).encode()
            return msgspec.json.encode(self._event(row))
        except UnicodeEncodeError:
            raise InvalidInput("not UTF-8 text; save the file as CSV in UTF-8") from None

    def _event(self, row: list[str]) -> dict[str, Any]:
        kind = (row[self._type].strip().lower() if self._type is not None else "") or "enqueue"
        if kind not in TYPES:
            raise InvalidInput(
                f"`type`: {unknown_name('event type', kind, TYPES)}; "
                "to send the column as data, name it `data.type`"
            )
        event: dict[str, Any] = {}
        extras: dict[str, str] = {}
        for (field, member), cell in zip(
            chain(self._columns, repeat(_UNTITLED)), row, strict=False
        ):
            value = cell.strip()
            if not member:
                if value:
                    raise InvalidInput(
                        f"the cell {value[:40]!r} has no column name; "
                        "add one, or quote the cell that holds a separator"
                    )
            elif not field:
                if value or kind in ("enqueue", "schedule"):
                    extras[member] = cell
            elif TAG.fullmatch(field):
                if value:
                    event.setdefault("tags", []).append(_value("tags", value, self.delimiter))
            elif kind == "enqueue" and field not in ENQUEUE_FIELDS:
                if value and field in ("cron", "every"):
                    raise InvalidInput(
                        f"`{field}` needs `schedule` in a column `type`; "
                        f"to send it as data, name the column `data.{member}`"
                    )
                # In a file of mixed types, such a column may be there for the other rows.
                if value or self._type is None or field not in FIELDS:
                    extras[member] = cell
            elif value:
                event[field] = _value(field, value, self.delimiter)
        if extras:
            event["data"] = _with_extras(event.get("data"), extras)
        return event


def _value(field: str, text: str, delimiter: str) -> Any:
    if "E+" in text and field in ("account", "id", "key", "tags") and _ROUNDED.fullmatch(text):
        raise InvalidInput(
            f"`{field}` is {text[:40]!r}, a number that a spreadsheet has rounded; "
            "format the column as text, and fill it in again"
        )
    if field in _TEXT_FIELDS or field not in FIELDS:
        return text
    if field != "data":
        if field in ("type", "singleton", "overlap", "catch_up") or text.lower() == NO_LIMIT:
            return text.lower()
        if text.lower() in ("true", "false"):  # Spreadsheets write TRUE.
            return text.lower() == "true"
        if (number := _number(field, text, delimiter)) is not None:
            return number
    try:
        return seconds(text) if field in _DURATION_FIELDS else decode_json(text.encode(), Raw)
    except InvalidInput as error:
        plain = field == "data" or field in _DURATION_FIELDS
        problem = error if plain else "not a number, true, false or JSON"
        raise InvalidInput(f"`{field}` is {text[:40]!r}: {problem}") from None


def _number(field: str, text: str, delimiter: str) -> float | None:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    # Where files are saved with semicolons, it is the dot that marks thousands.
    if (parts := _THOUSANDS.fullmatch(text)) and (parts[2] == "," or delimiter == ";"):
        raise InvalidInput(
            f"`{field}` is {text!r}, whose `{parts[2]}` may mark thousands or decimals; "
            f"write {parts[1]}{parts[3]} or {parts[1]}.{parts[3]}0"
        )
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else number  # A column with gaps is saved as 3.0.


def _with_extras(data: Raw | None, extras: dict[str, str]) -> dict[str, Any]:
    if data is None:
        return extras
    try:
        members = decode_json(data, dict[str, Raw])
    except InvalidInput:
        raise InvalidInput("`data` must be a JSON object, to take the extra columns") from None
    if twice := members.keys() & extras.keys():
        raise InvalidInput(f"{min(twice)[:60]!r} is both a column and a member of `data`")
    return {**members, **extras}

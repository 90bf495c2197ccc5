"""CSV rows, rewritten as JSON events so that the one event parser judges them."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import IO, Any, get_args

import msgspec
from msgspec import Raw

from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Enqueue, Event
from fairlane.schemas.times import seconds

# A column named `group` is the user's own, and goes into `data`.
_ENQUEUE_FIELDS = {"type", *Enqueue.__struct_fields__} - {"group"}
_FIELDS = _ENQUEUE_FIELDS.union(*(kind.__struct_fields__ for kind in get_args(Event))) - {"group"}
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

# Lines that may come before the header: empty rows, and Excel's note of the separator.
_PREAMBLE = re.compile(r'[\s,;"]*|"?sep=.{1,2}\s*', re.IGNORECASE)


def read_rows(text: IO[str], max_chars: int) -> Iterator[tuple[int, str | InvalidInput]]:
    """Yield each row's first line and its event as JSON."""
    csv.field_size_limit(max(csv.field_size_limit(), max_chars))
    lines = _Lines(text, max_chars)
    try:
        for first in lines:
            if not _PREAMBLE.fullmatch(first):
                break
            lines.start_row()
        else:
            return
        rows = csv.reader(
            chain([first], lines), delimiter=_delimiter(first), skipinitialspace=True, strict=True
        )
        header = _Header(next(rows))
        lines.start_row()
        for row in rows:
            if any(cell.strip() for cell in row):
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


def _field(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def _delimiter(header: str) -> str:
    for delimiter in ",;\t":
        titles = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
        if "account" in map(_field, titles):
            return delimiter
    raise InvalidInput(
        "expected JSON, or a CSV header with an `account` column and commas, semicolons or tabs; "
        f"found {header.strip()[:60]!r}"
    )


class _Header:
    def __init__(self, titles: list[str]) -> None:
        self._titles = [title.strip() for title in titles]
        self._fields = [_field(title) for title in titles]
        seen = set()
        for field in filter(None, self._fields):
            if field in seen:
                raise InvalidInput(f"two columns are named {field[:60]!r}; rename or remove one")
            seen.add(field)
        self._width = max(place for place, field in enumerate(self._fields, 1) if field)
        self._account = self._fields.index("account")
        self._type = self._fields.index("type") if "type" in seen else None

    def event(self, row: list[str]) -> str:
        if len(row) < self._width:
            raise InvalidInput(f"the row has {len(row)} cells, but the header has {self._width}")
        if _field(row[self._account].lstrip("\ufeff")) == "account" and all(
            _field(cell.lstrip("\ufeff")) == field
            for cell, field in zip(row, self._fields, strict=False)
        ):
            raise InvalidInput("the header is repeated here; remove this line")
        try:
            "".join(row).encode()
            return msgspec.json.encode(self._event(row)).decode()
        except UnicodeEncodeError:
            raise InvalidInput("not UTF-8 text; save the file as CSV in UTF-8") from None

    def _event(self, row: list[str]) -> dict[str, Any]:
        is_enqueue = self._type is None or row[self._type].strip().lower() in ("", "enqueue")
        event: dict[str, Any] = {}
        extras: dict[str, str] = {}
        for title, field, cell in zip_longest(self._titles, self._fields, row, fillvalue=""):
            value = cell.strip()
            if not field:
                if value:
                    raise InvalidInput(
                        f"the cell {value[:40]!r} has no column name; "
                        "add one, or quote the cell that holds a separator"
                    )
            elif is_enqueue and field not in _ENQUEUE_FIELDS:
                # In a file of mixed types, such a column may be there for the other rows.
                if value or self._type is None or field not in _FIELDS:
                    extras[title] = cell
            elif value:
                event[field] = _value(field, value)
        if extras:
            event["data"] = _with_extras(event.get("data"), extras)
        return event


def _value(field: str, text: str) -> Any:
    if field in _TEXT_FIELDS or field not in _FIELDS:
        return text
    if field in ("type", "singleton", "overlap", "catch_up"):
        return text.lower()
    if field != "data" and text.lower() in ("true", "false"):  # Spreadsheets write TRUE.
        return text.lower() == "true"
    if field != "data" and (whole := re.fullmatch(r"([0-9]{1,18})(\.0+)?", text)):
        return int(whole[1])  # A column with gaps is often exported as 3.0.
    try:
        return seconds(text) if field in _DURATION_FIELDS else decode_json(text.encode(), Raw)
    except InvalidInput as error:
        plain = field == "data" or field in _DURATION_FIELDS
        problem = error if plain else "not a number, true, false or JSON"
        raise InvalidInput(f"`{field}` is {text[:40]!r}: {problem}") from None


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

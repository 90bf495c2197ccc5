"""Events from a file of any size: JSON Lines, a JSON array or CSV."""

import io
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from fairlane.ingest.columns import repeated
from fairlane.ingest.rows import read_rows
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import Event
from fairlane.schemas.limits import MAX_DATA_BYTES

# The longest text held for one event: the largest `data` with every quote doubled, and to spare.
MAX_EVENT_CHARS = 4 * MAX_DATA_BYTES

_TOO_LONG = f"longer than {MAX_EVENT_CHARS} characters; `data` may have {MAX_DATA_BYTES} bytes"
_BLANKS = re.compile(r"[ \t\r\n]*")

# Only finds an object's names and where a value ends, so numbers need not be converted.
_scanner = json.JSONDecoder(object_pairs_hook=list, parse_int=str, parse_float=str, strict=False)

_Texts = Iterator[tuple[int, str | bytes | InvalidInput]]  # bytes are JSON made from a CSV row


class FileEntry(NamedTuple):
    """An event, or what is wrong with it, and the line on which it starts."""

    line: int
    event: Event | InvalidInput


class EventFile:
    """Each iteration reads from the start. One at a time.

    A bad event is yielded and reading goes on. Damage that hides where the next event starts,
    such as a bad header or an unclosed quote, raises InvalidInput with its line.
    """

    def __init__(self, file: IO[bytes], suffix: str) -> None:
        self.size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self._file = file
        self._suffix = suffix
        # Bad bytes survive decoding, so that they are blamed on their own line.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="")

    @property
    def bytes_read(self) -> int:
        return self._file.tell()

    def __iter__(self) -> Iterator[FileEntry]:
        for line, text in self._texts():
            try:
                event = text if isinstance(text, InvalidInput) else _parse(text)
            except UnicodeEncodeError:
                event = InvalidInput("not UTF-8 text; save the file as UTF-8")
            except InvalidInput as error:
                event = error
            yield FileEntry(line, event)

    def _texts(self) -> _Texts:
        self._text.seek(0)
        head = ""
        while not head and (chunk := self._text.read(4096)):
            head = chunk.lstrip()
        self._text.seek(0)
        if head.startswith("["):
            return _read_array(self._text)
        if head.startswith("{") or self._suffix in (".json", ".jsonl", ".ndjson"):
            return _read_lines(self._text)
        return read_rows(self._text, MAX_EVENT_CHARS)


@contextmanager
def open_events(path: str | Path) -> Iterator[EventFile]:
    """Open `path`, or standard input for `-`. A pipe is first copied to a temporary file."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = (
                sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            )
            if path == "-" or not file.seekable():
                spool = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, spool)
                file = spool
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
        yield EventFile(file, Path(path).suffix.lower())


def _parse(text: str | bytes) -> Event:
    if isinstance(text, bytes):
        return parse_event(text)
    event = parse_event(text.encode())
    # The parser would keep the last value in silence.
    if twice := repeated([name for name, _ in _scanner.raw_decode(text.lstrip())[0]]):
        raise InvalidInput(f"`{twice}` is given twice; remove one")
    return event


def _read_lines(text: IO[str]) -> _Texts:
    number = 0
    while line := text.readline(MAX_EVENT_CHARS):
        number += 1
        if len(line) == MAX_EVENT_CHARS and not line.endswith("\n"):
            while line and not line.endswith(("\n", "\r")):
                line = text.readline(MAX_EVENT_CHARS)
            yield number, InvalidInput(f"the line is {_TOO_LONG}")
        elif not line.isspace():
            yield number, line


def _read_array(text: IO[str]) -> _Texts:
    window = _Window(text)
    window.take("[")
    if not window.take("]"):
        yield window.value()
        while window.take(","):
            yield window.value()
        if not window.take("]"):
            raise InvalidInput(f"line {window.line}: expected `,` or the array's closing `]`")
    if window.peek():
        raise InvalidInput(f"line {window.line}: there is more after the array's closing `]`")


class _Window:
    """A place in JSON text, with at least one event's worth of what follows in memory."""

    def __init__(self, text: IO[str]) -> None:
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0
        self._ended = False

    def peek(self) -> str:
        """Move to the next character that is not blank, and return it; nothing at the end."""
        while True:
            if blanks := _BLANKS.match(self._buffer, self._at):
                self._move(blanks.end())
            if self._ended or len(self._buffer) - self._at >= MAX_EVENT_CHARS:
                return self._buffer[self._at : self._at + 1]
            more = self._text.read(MAX_EVENT_CHARS)
            self._buffer, self._at, self._ended = self._buffer[self._at :] + more, 0, not more

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> tuple[int, str]:
        self.peek()
        line, start = self.line, self._at
        try:
            self._move(_scanner.raw_decode(self._buffer, start)[1])
        except json.JSONDecodeError as error:
            self._move(error.pos)
            cut = error.pos - start >= MAX_EVENT_CHARS or error.msg.startswith("Unterminated")
            if cut and not self._ended:
                raise InvalidInput(f"line {line}: the event is {_TOO_LONG}") from None
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise InvalidInput(f"line {self.line}: not JSON: {problem}") from None
        except RecursionError:
            raise InvalidInput(f"line {line}: the event is nested too deep") from None
        return line, self._buffer[start : self._at]

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

"""The logs of Fairlane's own processes, on standard error."""

import json
import logging
import time
from datetime import UTC, datetime
from typing import Any

# These report every failed attempt, several times a second, while a broker is down. faust's
# services log under the module of the subclass.
_LIBRARIES = ("aiokafka", "faust", "mode.", "fairlane.processors.runners.faust_app")
_REPEAT_SECONDS = 30

# The attribute of a record that holds its item's identity. A plainer name could be one that a
# program passes in `extra=`, and `logging` raises if a record already has it.
ITEM_ATTRIBUTE = "fairlane"
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", ITEM_ATTRIBUTE}


def printable(text: str) -> str:
    """Spell out whatever a terminal would act on, or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _TextFormat(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        message = record.message
        item = getattr(record, ITEM_ATTRIBUTE, None)
        if item and not record.name.startswith("fairlane."):  # Ours name the item in their text.
            message += f" [{' '.join(f'{name}={value!r}' for name, value in item.items())}]"
        return f"{_time(record)} {record.levelname} {record.name}: {printable(message)}"

    def format(self, record: logging.LogRecord) -> str:
        # A traceback is indented, so that no text inside it can pass for a record.
        return "\n  ".join(map(printable, super().format(record).split("\n")))


class _JsonFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        fields |= getattr(record, ITEM_ATTRIBUTE, {})
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields[f"extra_{name}" if name in fields else str(name)] = _as_json(value)
        return json.dumps(fields, default=str)


def _as_json(value: object) -> Any:
    """The value, or its text if it has a cycle, a NaN or a key that JSON cannot hold."""
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return repr(value)
    return value


class _RateLimit(logging.Filter):
    """Lets each line of those libraries' code speak once in a while."""

    def __init__(self) -> None:
        self._quiet_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith(_LIBRARIES):
            return True
        place, now = (record.pathname, record.lineno), time.monotonic()
        if "GroupCoordinatorNotAvailableError" in repr(record.args):
            # A new broker says this while it sets up. It is worth a line only if it lasts.
            self._quiet_until.setdefault(place, now + _REPEAT_SECONDS)
        if record.levelno < logging.WARNING or now < self._quiet_until.get(place, 0):
            return False
        self._quiet_until[place] = now + _REPEAT_SECONDS
        return True


def start_logging(form: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormat() if form == "json" else _TextFormat())
    if level != "debug":
        handler.addFilter(_RateLimit())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")

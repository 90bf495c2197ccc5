"""What an item's runs have left behind. It is part of the record, so it costs no read or write.

Fields are stored by position: add new ones at the end, with a default.
"""

from msgspec import Struct

MAX_RUNS = 10

# A record is rewritten at each step, and hundreds share a transaction, so a run must be short.
_ERROR_BYTES = 200
_EXECUTOR_BYTES = 80


class Run(Struct, frozen=True, array_like=True, order=True, gc=False):
    started_ms: int
    ended_ms: int
    executor: str
    outcome: str  # a result's, or `expired`
    error: str = ""


class History(Struct, frozen=True, array_like=True, omit_defaults=True, order=True, gc=False):
    """Of two, the greater is the later, and it is the one that a merge keeps."""

    stamp: bytes  # of the item, since an identity can have one item after another
    revision: int
    at_ms: int
    runs: tuple[Run, ...] = ()
    key: str = ""
    attempts: int = 0
    expiries: int = 0
    progress: bytes = b""  # JSON
    result_size: int = 0  # the result has a row of its own
    result_error: str = ""  # why a result was not kept
    data_size: int = 0  # of the item's payload, if `keep_data` has kept that

    @property
    def kept_size(self) -> int:
        """Of its marker's payload, which is the result and then the data."""
        return self.result_size + self.data_size

    @property
    def size(self) -> int:
        """At least what it and its result take in bytes, beyond a fixed part."""
        runs = len(self.runs) * (_ERROR_BYTES + _EXECUTOR_BYTES)
        return runs + len(self.progress) + self.result_size + len(self.result_error)

    @property
    def error(self) -> str | None:
        """That of the last run that had one."""
        return next((run.error for run in reversed(self.runs) if run.error), None)


def new_run(started_ms: int, ended_ms: int, executor: str, outcome: str, error: str = "") -> Run:
    executor, error = _cut(executor, _EXECUTOR_BYTES), error and _cut(error, _ERROR_BYTES)
    return Run(started_ms, max(started_ms, ended_ms), executor, outcome, error)


def _cut(text: str, size: int) -> str:
    encoded = text.encode()
    return text if len(encoded) <= size else encoded[: size - 3].decode(errors="ignore") + "…"

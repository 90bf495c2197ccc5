"""The C calls that are made once for each key, on the library that the binding has loaded.

The binding wraps each in several Python objects and gives up the GIL for it. These calls only queue
work for the network thread, so here they keep the GIL, and cost about half as much.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p, string_at
from typing import Any

import fdb

from fairlane.fdb_layer.engines.seam import Row, Span

ADD = 2
READ_CONFLICT = 0
WRITE_CONFLICT = 1

_EXACT = 0  # the only streaming mode with no byte limit on a request
_MAX_ROWS = 2**31 - 1
_KEY_VALUE = struct.Struct("=QiQi")

_BYTES = (c_char_p, c_int)
_SELECTOR = (*_BYTES, c_int, c_int)


class Calls:
    def __init__(self) -> None:
        loaded = fdb.impl._capi
        quick = ctypes.PyDLL(loaded._name, handle=loaded._handle)

        def bind(name: str, returns: Any, *takes: Any, library: Any = quick) -> Callable[..., Any]:
            call = library[f"fdb_{name}"]
            call.restype, call.argtypes = returns, (c_void_p, *takes)
            return call  # type: ignore[no-any-return]

        self.set = bind("transaction_set", None, *_BYTES, *_BYTES)
        self.clear = bind("transaction_clear", None, *_BYTES)
        self.clear_range = bind("transaction_clear_range", None, *_BYTES, *_BYTES)
        self.atomic = bind("transaction_atomic_op", None, *_BYTES, *_BYTES, c_int)
        self.conflict = bind("transaction_add_conflict_range", c_int, *_BYTES, *_BYTES, c_int)
        self._get = bind("transaction_get", c_void_p, *_BYTES, c_int)
        self._range = bind("transaction_get_range", c_void_p, *_SELECTOR, *_SELECTOR, *[c_int] * 6)
        self._value = bind("future_get_value", c_int, c_void_p, c_void_p, c_void_p)
        self._rows = bind("future_get_keyvalue_array", c_int, c_void_p, c_void_p, c_void_p)
        self._is_ready = bind("future_is_ready", c_int)
        self._destroy = bind("future_destroy", None)
        # The transaction's timeout bounds this wait.
        self._wait = bind("future_block_until_ready", c_int, library=loaded)

    def get_many(self, tr: int, keys: Sequence[bytes], snapshot: bool) -> list[bytes | None]:
        futures = [self._get(tr, key, len(key), snapshot) for key in keys]
        present, data, size = c_int(), c_void_p(), c_int()
        outputs = byref(present), byref(data), byref(size)
        values: list[bytes | None] = []
        try:
            self._wait(futures[-1])  # the rest are then nearly always ready
            for future in futures:
                if not self._is_ready(future):
                    self._wait(future)
                check(self._value(future, *outputs))
                values.append(string_at(data, size.value) if present.value else None)
        finally:
            for future in futures:
                self._destroy(future)
        return values

    def scan_many(
        self, tr: int, spans: Sequence[Span], snapshot: bool, cut: int
    ) -> list[list[Row]]:
        """The rows come back without the first `cut` bytes of their keys."""
        futures = [
            self._range(
                *(tr, begin, len(begin), 0, 1, end, len(end), 0, 1),
                *(min(limit, _MAX_ROWS), 0, _EXACT, 1, snapshot, reverse),
            )
            for begin, end, limit, reverse in spans
        ]
        data, count, more = c_void_p(), c_int(), c_int()
        outputs = byref(data), byref(count), byref(more)
        pages = []
        try:
            self._wait(futures[-1])
            for span, future in zip(spans, futures, strict=True):
                if not self._is_ready(future):
                    self._wait(future)
                check(self._rows(future, *outputs))
                table = string_at(data, count.value * _KEY_VALUE.size) if count.value else b""
                rows = [
                    (string_at(key + cut, key_size - cut), string_at(value, value_size))
                    for key, key_size, value, value_size in _KEY_VALUE.iter_unpack(table)
                ]
                if more.value and 0 < len(rows) < span.limit:
                    rest = _after(span, span.begin[:cut] + rows[-1][0], len(rows))
                    rows += self.scan_many(tr, [rest], snapshot, cut)[0]
                pages.append(rows)
        finally:
            for future in futures:
                self._destroy(future)
        return pages


def check(code: int) -> None:
    if code:
        raise fdb.FDBError(code)


def _after(span: Span, last: bytes, count: int) -> Span:
    if span.reverse:
        return Span(span.begin, last, span.limit - count, reverse=True)
    return Span(last + b"\0", span.end, span.limit - count)

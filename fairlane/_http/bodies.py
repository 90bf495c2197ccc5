"""Reading requests' bodies in bounded time and memory."""

import asyncio
from contextlib import AsyncExitStack, nullcontext, suppress
from itertools import count
from types import GenericAlias
from typing import TypeVar

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError
from msgspec import defstruct

from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import InvalidInput, Unavailable
from fairlane.schemas.limits import MAX_REQUEST_EVENTS

T = TypeVar("T")

# A body beyond this is decoded on a thread, once it is whole and has one of its route's places.
SMALL_BYTES = 256 * 1024
_LARGE_AT_ONCE = 4
_READ_SECONDS = 60
# Once half the memory for bodies is taken, one that needs longer for SMALL_BYTES is given up.
_STEP_SECONDS = 2


class TooLarge(InvalidInput):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the body is over {limit >> 20} MiB; send it as several requests")


class BodyReader:
    """Reads one route's bodies. A large one takes memory only for what has arrived of it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._sizes: dict[object, int] = {}  # of the large bodies in memory, the oldest first
        self._bytes = 0
        self._budget = _LARGE_AT_ONCE * limit
        self._freed = asyncio.Event()
        self._places = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def read(self, request: web.Request, held: AsyncExitStack) -> bytes:
        """A large body keeps its memory and its place until `held` ends."""
        if (request.content_length or 0) > self._limit:
            raise TooLarge(self._limit)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise InvalidInput("`Content-Encoding` is not supported; send the JSON as it is")
        body = bytearray()
        try:
            # Most bodies come with their headers, and a timer costs more than reading them.
            arrived = request.content.is_eof() and request.content.total_bytes <= SMALL_BYTES
            async with nullcontext() if arrived else asyncio.timeout(_READ_SECONDS):
                await _read_step(request.content, body)
                if len(body) > SMALL_BYTES:
                    await self._read_rest(request.content, body, held)
                    await held.enter_async_context(self._places)
        except (OSError, web.RequestPayloadError, HttpProcessingError):
            raise InvalidInput(f"the whole body did not arrive within {_READ_SECONDS} s") from None
        return bytes(body)

    async def _read_rest(self, stream: StreamReader, body: bytearray, held: AsyncExitStack) -> None:
        key, slow = object(), False
        held.callback(self._free, key)
        while True:
            self._bytes += len(body) - self._sizes.get(key, 0)
            self._sizes[key] = len(body)
            if len(body) > self._limit:
                raise TooLarge(self._limit)
            if stream.at_eof():
                return
            if slow and self._bytes > self._budget / 2:
                raise Unavailable("the body came too slowly for a busy service; send it again")
            # The oldest goes on, or bodies that are each half here would wait for each other.
            while self._bytes > self._budget and next(iter(self._sizes)) is not key:
                self._freed.clear()
                await self._freed.wait()
            slow = True
            with suppress(TimeoutError):
                async with asyncio.timeout(_STEP_SECONDS):
                    await _read_step(stream, body)
                slow = False

    def _free(self, key: object) -> None:
        self._bytes -= self._sizes.pop(key)
        self._freed.set()


async def _read_step(stream: StreamReader, body: bytearray) -> None:
    """Read to the end, or until more than SMALL_BYTES have been added."""
    enough = len(body) + SMALL_BYTES
    while len(body) <= enough and (chunk := await stream.readany()):
        body += chunk


def decode_body(body: bytes, kind: type[T], listed: str | None) -> T:
    """`listed` names the body's list of objects, if it has one."""
    if listed and body.count(b",") >= MAX_REQUEST_EVENTS:
        _refuse_long_list(body, listed)
    return decode_json(body or b"{}", kind)


def _refuse_long_list(body: bytes, field: str) -> None:
    """msgspec measures a list only once it has built it, and 32 MiB can hold millions."""
    seen = count(1)

    def tally(_: object) -> None:
        if next(seen) > MAX_REQUEST_EVENTS:
            raise ValueError(f"more than {MAX_REQUEST_EVENTS} {field}; send several requests")

    element = defstruct("Element", [], namespace={"__post_init__": tally}, gc=False)
    decode_json(body, defstruct("Body", [(field, GenericAlias(list, element))]))

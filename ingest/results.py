"""How a producer waits for an item's result: by long polls of `GET /v1/items`."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Self
from urllib.parse import urlencode

import msgspec

from fairlane.ingest.encoding import to_event
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.config import ServerConfig
from fairlane.schemas.decoding import decode_json
from fairlane.schemas.errors import FairlaneError, InvalidInput, ItemFailed, NotFound, Unavailable
from fairlane.schemas.events import NULL
from fairlane.schemas.functions import Named, name_of, result_type
from fairlane.schemas.limits import MAX_WAIT_SECONDS
from fairlane.schemas.reports import Explanation
from fairlane.schemas.times import seconds
from fairlane.schemas.typed_values import Decoder, decoder_as

_SPARE_SECONDS = 10  # for a reply, beyond its wait
_RETRY_SECONDS = 0.25


class Wanted(NamedTuple):
    """An item whose names have been checked, and how to read its result."""

    account: str
    env: str
    function: str
    id: str
    decode: Decoder

    @classmethod
    def of(cls, account: str, env: str, function: Named, id: str) -> Self:
        name = name_of(function)
        to_event({"type": "cancel", "account": account, "env": env, "function": name, "id": id})
        return cls(account, env, name, id, decoder_as(result_type(function)))


class ResultReader:
    def __init__(self, server: ServerConfig) -> None:
        self._service = ServiceClient(server)

    def read(self, item: Wanted, wait: float | timedelta) -> Any:
        polls = _Polls(item, wait)
        while True:
            path, timeout = polls.next()
            try:
                polls.answered(self._service.call("GET", path, timeout=timeout))
            except (NotFound, Unavailable) as error:
                polls.last = error
            if polls.over:
                return outcome_of(polls.last, item.decode)
            time.sleep(_RETRY_SECONDS)

    async def read_async(self, item: Wanted, wait: float | timedelta) -> Any:
        polls = _Polls(item, wait)
        while True:
            path, timeout = polls.next()
            try:
                polls.answered(await self._service.get_async(path, timeout=timeout))
            except (NotFound, Unavailable) as error:
                polls.last = error
            if polls.over:
                return outcome_of(polls.last, item.decode)
            await asyncio.sleep(_RETRY_SECONDS)

    def close(self) -> None:
        self._service.close()


class LocalResultReader(ResultReader):
    """For the testing kit, in which nothing runs while a caller waits."""

    def __init__(self, explain: Callable[..., Explanation]) -> None:
        self._explain = explain

    def read(self, item: Wanted, wait: float | timedelta) -> Any:
        seconds(wait)
        try:
            found = self._explain(item.account, item.function, item.id, env=item.env)
        except NotFound as error:
            return outcome_of(error, item.decode)
        return outcome_of(found, item.decode)

    async def read_async(self, item: Wanted, wait: float | timedelta) -> Any:
        return self.read(item, wait)

    def close(self) -> None:
        pass


class _Polls:
    """One wait, which may outlast several requests and a restart of the service."""

    last: Explanation | FairlaneError

    def __init__(self, item: Wanted, wait: float | timedelta) -> None:
        self._query = {name: getattr(item, name) for name in ("account", "env", "function", "id")}
        self._deadline = time.monotonic() + seconds(wait)

    def next(self) -> tuple[str, float]:
        """A request's path and timeout."""
        wait = min(max(0, self._deadline - time.monotonic()), MAX_WAIT_SECONDS)
        query = urlencode(self._query | {"wait": f"{wait:.3f}"})
        return f"/v1/items?{query}", wait + _SPARE_SECONDS

    def answered(self, body: bytes) -> None:
        self.last = decode_json(body, Explanation)

    @property
    def over(self) -> bool:
        ended = isinstance(self.last, Explanation) and self.last.ended_at is not None
        return ended or time.monotonic() + 0.001 >= self._deadline


def outcome_of(found: Explanation | FairlaneError, decode: Decoder) -> Any:
    if isinstance(found, NotFound):  # it may be in the log still
        raise TimeoutError(f"no result yet: {found}")
    if isinstance(found, FairlaneError):
        raise found
    name = f"item `{found.id}` of function `{found.function}`"
    if found.ended_at is None:
        raise TimeoutError(f"{name} is still {found.state}. {found.message}")
    if found.state != "completed":
        error = found.error if found.state == "dead" else None
        raise ItemFailed(f"{name} is {found.state}: {error or found.message}", found.state, error)
    if found.result_error:
        message = f"{name} completed, but its result was not kept: {found.result_error}"
        raise ItemFailed(message, found.state, found.result_error)
    try:
        return decode(found.result)
    except (msgspec.MsgspecError, ValueError) as error:
        remedy = "; does its handler have `keep_result`?" if found.result == NULL else ""
        raise InvalidInput(f"the result of {name} does not fit its type: {error}{remedy}") from None

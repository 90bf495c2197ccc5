"""The dequeue service's HTTP calls: on wire types for the executor, and on items for users."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
from msgspec import Raw

from fairlane.executor.handlers import Item, completion, error_text, item_of, result_of
from fairlane.executor.payloads import UNREADABLE, decode_any, misfit
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.service_client import ServiceClient
from fairlane.schemas.config import Secret, ServerConfig
from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import ConfigError, FairlaneError, InvalidInput, Unavailable
from fairlane.schemas.json_values import encode_value
from fairlane.schemas.leases import (
    DEFAULT_TTL_SECONDS,
    Lease,
    LeaseReply,
    LeaseRequest,
    PauseLevel,
    Result,
    ResultReply,
    ResultRequest,
    ResultStatus,
)
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_PROGRESS_BYTES, MAX_REQUEST_BYTES

T = TypeVar("T")

TIMEOUT_SECONDS = 30.0

# Apart from its values, even if JSON escapes every character of its error as six bytes.
_RESULT_BYTES = 6 * MAX_ERROR_CHARS + 1000


class LeaseCalls:
    def __init__(self, server: ServerConfig) -> None:
        self._service = ServiceClient(server)

    def lease(self, request: LeaseRequest) -> list[Lease]:
        return self._post("/v1/leases", request, LeaseReply, request.wait + TIMEOUT_SECONDS).leases

    def report(self, results: list[Result], timeout: float = TIMEOUT_SECONDS) -> list[ResultStatus]:
        statuses: list[ResultStatus] = []
        for request in _requests(results):
            statuses += self._post("/v1/results", request, ResultReply, timeout).results
        return statuses

    def close(self) -> None:
        self._service.close()

    def _post(self, path: str, request: object, reply: type[T], timeout: float) -> T:
        body = self._service.call("POST", path, msgspec.json.encode(request), timeout=timeout)
        try:
            return msgspec.json.decode(body, type=reply)
        except msgspec.MsgspecError as error:
            raise FairlaneError(
                f"the reply to {path} is not a dequeue service's ({error}); check `server.url`"
            ) from None


def _requests(results: list[Result]) -> Iterator[ResultRequest]:
    start = size = 0
    for place, result in enumerate(results):
        own = _RESULT_BYTES + (result.values_size if result.has_values else 0)
        size += own
        if size > MAX_REQUEST_BYTES:
            yield ResultRequest(results[start:place])
            start, size = place, own
    if results:
        yield ResultRequest(results[start:])


class LeaseClient:
    """For writing your own loop. It renews nothing and retries nothing; threads may share it.

    The calls on one item return False if its lease was lost, and raise Unavailable if they
    should be repeated.
    """

    def __init__(
        self, config: ConfigSource = None, *, url: str | None = None, token: str | None = None
    ) -> None:
        # The token of a file that merely lies around is not meant for a URL given here.
        server = ServerConfig() if url and config is None else load_config(config).server
        secret = Secret(token) if token else server.token
        try:
            server = ServerConfig(url=url or server.url, token=secret, tls_ca=server.tls_ca)
        except ValueError as error:
            raise ConfigError(str(error)) from None
        self._calls = LeaseCalls(server)

    def lease(
        self,
        executor: str,
        *,
        max: int = 1,
        wait: float | timedelta = 0,
        ttl: float | timedelta = DEFAULT_TTL_SECONDS,
        functions: Collection[str] | None = None,
        envs: Collection[str] | None = None,
        shards: Collection[str] | None = None,
    ) -> list[Item]:
        """Lease up to `max` items for `ttl`, waiting up to `wait` for the first."""
        request = checked(
            LeaseRequest,
            {"executor": executor, "max": max, "wait": wait, "ttl": ttl}
            | {"functions": functions, "envs": envs, "shards": shards},
        )
        items, unreadable = [], []
        for lease in self._calls.lease(request):
            try:
                items.append(item_of(lease, decode_any(lease.data)))
            except UNREADABLE as error:
                unreadable.append(result_of(lease.token, misfit(error)))
        with suppress(Unavailable):  # Those leases then expire; the caller must get the others.
            self._calls.report(unreadable)
        return items

    def report(self, results: Iterable[Mapping[str, Any]]) -> Sequence[ResultStatus]:
        """Send results such as `{"token": item.token, "outcome": "complete"}`, all at once."""
        return self._calls.report([checked(Result, _encoded(result)) for result in results])

    def complete(self, item: Item, result: Any = None) -> bool:
        return self._report_one(item, "complete", result=result)

    def fail(
        self,
        item: Item,
        error: str | BaseException,
        *,
        delay: float | timedelta | None = None,
        fatal: bool = False,
    ) -> bool:
        return self._report_one(item, "fail", error=error, delay=delay, fatal=fatal)

    def snooze(
        self, item: Item, delay: float | timedelta, *, pause: PauseLevel | None = None
    ) -> bool:
        return self._report_one(item, "snooze", delay=delay, pause=pause)

    def release(self, item: Item) -> bool:
        return self._report_one(item, "release")

    def extend(self, item: Item, ttl: float | timedelta = DEFAULT_TTL_SECONDS) -> bool:
        """Hold the item for `ttl` from now, and bring `item.cancelled` up to date."""
        return self._report_one(item, "extend", ttl=ttl)

    def close(self) -> None:
        self._calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report_one(self, item: Item, outcome: str, **fields: Any) -> bool:
        if item._saved:
            fields["progress"] = msgspec.json.decode(item._saved)
        (reply,) = self.report([{"token": item.token, "outcome": outcome, **fields}])
        if reply.status == "retry":
            raise Unavailable("the item's database did not answer; send the result again")
        if reply.cancelled or reply.status == "lost":
            item.cancelled = True
        return reply.status == "ok"


def _encoded(result: Mapping[str, Any]) -> dict[str, Any]:
    """A user's result, with its values as JSON."""
    fields = dict(result)
    if "progress" in fields:
        fields["progress"] = Raw(encode_value("progress", fields["progress"], MAX_PROGRESS_BYTES))
    if (value := fields.pop("result", None)) is not None:
        done = completion("", value)
        fields |= (
            {"result_error": done.result_error} if done.result_error else {"result": done.result}
        )
    return fields


def checked(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Make a wire value from a user's arguments, or raise InvalidInput."""
    plain = {
        name: value.total_seconds() if isinstance(value, timedelta) else value
        for name, value in fields.items()
    }
    if isinstance(error := fields.get("error"), str | BaseException):
        plain["error"] = error_text(error)
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(describe(error, kind)) from None

"""The dequeue service's HTTP calls: on wire types for the executor, and on items for users."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Self, TypeVar

import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from fairlane.executor.handlers import Item, completion, error_text, item_of, logger, result_of
from fairlane.executor.payloads import UNREADABLE, decode_any, misfit
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.service_client import ServiceClient, post_list
from fairlane.schemas.config import Secret, ServerConfig
from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import ConfigError, FairlaneError, InvalidInput, Unavailable
from fairlane.schemas.functions import Named, name_of
from fairlane.schemas.json_values import encode_value
from fairlane.schemas.leases import (
    DEFAULT_TTL_SECONDS,
    Lease,
    LeaseReply,
    LeaseRequest,
    PauseLevel,
    Result,
    ResultReply,
    ResultStatus,
    every_status,
    invalid,
    json_of,
    valid_results,
)
from fairlane.schemas.limits import MAX_PROGRESS_BYTES

T = TypeVar("T")

TIMEOUT_SECONDS = 30.0

# An executor then tries again, by when a standby has replaced a frozen service.
FAILOVER_SECONDS = 4.0
_PATIENCE_KEPT = 0.95  # after each answer

# A value this small is not why a proxy refuses a request.
_SMALL_BYTES = 200


class LeaseCalls:
    def __init__(self, server: ServerConfig, patience: float = TIMEOUT_SECONDS) -> None:
        """`patience` is how long a service may be silent. It grows when calls time out."""
        self._service = ServiceClient(server)
        self._patience = self._first_patience = patience

    def lease(self, request: LeaseRequest) -> list[Lease]:
        body, timeout = msgspec.json.encode(request), request.wait + self._patience
        with self._adjusting_patience(timeout):
            reply = self._service.call("POST", "/v1/leases", body, timeout=timeout)
        return _read(reply, LeaseReply, "/v1/leases").leases

    def report(self, results: list[Result], timeout: float = TIMEOUT_SECONDS) -> list[ResultStatus]:
        path, timeout = "/v1/results", min(timeout, self._patience)
        with self._adjusting_patience(timeout):
            replies = post_list(
                self._service, path, "results", results, timeout=timeout, shrink=_shrunk
            )
        return [each for reply in replies for each in _read(reply, ResultReply, path).results]

    def close(self) -> None:
        self._service.close()

    @contextmanager
    def _adjusting_patience(self, timeout: float) -> Iterator[None]:
        """So that a service which is merely slow is not given up on again and again."""
        began = time.monotonic()
        try:
            yield
        except Unavailable:
            if time.monotonic() - began >= timeout:
                self._patience = min(TIMEOUT_SECONDS, self._patience * 2)
            raise
        self._patience = max(self._first_patience, self._patience * _PATIENCE_KEPT)


def _read(body: bytes, reply: type[T], path: str) -> T:
    try:
        return msgspec.json.decode(body, type=reply)
    except msgspec.MsgspecError as error:
        raise FairlaneError(
            f"the reply to {path} is not a dequeue service's ({error}); check `server.url`"
        ) from None


def _shrunk(result: Result) -> Result:
    """Without its largest value, since the item must end as its handler said."""
    if result.outcome == "step" and result.steps:
        return _with_fewer_steps(result)
    error = result.error or ""
    sizes = {
        "result": len(json_of(result.result)),
        "progress": len(json_of(result.progress)),
        "error": len(error.encode()),
    }
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] <= _SMALL_BYTES:
        raise Unavailable("a proxy answers HTTP 413 even to one small result; raise its limit")
    why = f"a proxy answered HTTP 413 to its {sizes[name]} bytes; raise that proxy's limit"
    if name == "error":
        return replace(result, error=error[: len(error) // 2])
    logger.warning("sending a result without its `%s`: %s", name, why)
    if name == "result":
        return replace(result, result=UNSET, result_error=why)
    return replace(result, progress=UNSET)


def _with_fewer_steps(result: Result) -> Result:
    """The run sends the rest again. A step that is too large by itself fails."""
    first = result.steps[0]
    if len(result.steps) > 1:
        return replace(result, steps=result.steps[: len(result.steps) // 2])
    if len(first.datas) > 1:
        return replace(result, steps=(replace(first, datas=first.datas[: len(first.datas) // 2]),))
    if first.value is UNSET and not first.datas:
        raise Unavailable("a proxy answers HTTP 413 even to one small result; raise its limit")
    why = f"a proxy answered HTTP 413 to its {first.weight} bytes; raise that proxy's limit"
    return replace(result, steps=(replace(first, value=UNSET, datas=[], error=why, fatal=True),))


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
        functions: Collection[Named] | None = None,
        envs: Collection[str] | None = None,
        shards: Collection[str] | None = None,
    ) -> list[Item]:
        """Lease up to `max` items for `ttl`, waiting up to `wait` for the first."""
        if functions is not None and not isinstance(functions, str):
            functions = list(map(name_of, functions))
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
        """Send results such as `{"token": item.token, "outcome": "complete"}`, all at once.

        A wrong one has the status `invalid`. If all are wrong, it raises InvalidInput.
        """
        entries: list[Result | ResultStatus] = []
        for result in results:
            try:
                entries.append(checked(Result, _encoded(result)))
            except InvalidInput as error:
                entries.append(invalid(str(error)))
        return every_status(entries, self._calls.report(valid_results(entries)))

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
    for name in ("error", "result_error"):
        if isinstance(error := fields.get(name), str | BaseException):
            plain[name] = error_text(error)
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(describe(error, kind)) from None

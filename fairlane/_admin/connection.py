"""How an `Admin` reaches the service, or the servers themselves."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from fairlane._calls import CALLS, read_arguments
from fairlane._servers import Servers
from fairlane.ingest.encoding import to_event
from fairlane.runtime.addresses import Address
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.per_process import PerProcess
from fairlane.runtime.service_client import ServiceClient, post_list
from fairlane.schemas.errors import FairlaneError, Unavailable
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.limits import MAX_WAIT_SECONDS

if TYPE_CHECKING:
    from fairlane._operations import Operations
    from fairlane.processors.backend import Backend

T = TypeVar("T")

_TIMEOUT_SECONDS = 30


class Connection:
    def __init__(self, config: ConfigSource = None) -> None:
        self._config = config = load_config(config)
        self._service = ServiceClient(config.server)
        self._servers = PerProcess(partial(Servers, config), Servers.close)
        places = [config.log.path, *(each.path for each in config.databases.values())]
        self._embedded = all(places) and Address.of_url(config.server.url).loopback

    def close(self) -> None:
        self._servers.close()
        self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _backend(self) -> "Backend":
        return self._servers.get().backend

    @property
    def _prepared(self) -> "Backend":
        return self._servers.get().prepared

    @property
    def _operations(self) -> "Operations":
        return self._servers.get().operations

    def _ask(self, name: str, reply: type[T], /, **values: Any) -> T:
        given = {name: value for name, value in values.items() if value is not None}
        found: T = self._shown(self._answer(name, read_arguments(CALLS[name].arguments, given)))
        return found

    def _shown(self, report: Any) -> Any:
        return _with_plain_values(report)

    def _answer(self, name: str, arguments: Struct) -> Any:
        call = CALLS[name]
        try:
            if call.method == "GET":
                given = {key: each for key, each in asdict(arguments).items() if each is not None}
                path = f"{call.path}?{urlencode(given)}"
                text = self._service.call("GET", path, timeout=_TIMEOUT_SECONDS)
            else:
                body, timeout = msgspec.json.encode(arguments), _TIMEOUT_SECONDS + MAX_WAIT_SECONDS
                text = self._service.call("POST", call.path, body, timeout=timeout)
        except Unavailable:
            if not self._embedded:
                raise
            return getattr(self._operations, name)(**asdict(arguments))
        try:
            return msgspec.json.decode(text, type=call.reply)
        except msgspec.MsgspecError as error:
            raise FairlaneError(
                f"the reply to {call.path} is not Fairlane's ({error}); check `server.url`"
            ) from None

    def _publish(self, kind: str, fields: Iterable[Mapping[str, Any]]) -> None:
        events = [to_event({**each, "type": kind}) for each in fields]
        texts = [Raw(encode_event(event)) for event in events]
        try:
            post_list(self._service, "/v1/events", "events", texts, timeout=_TIMEOUT_SECONDS)
        except Unavailable as error:
            if not self._embedded:
                raise Unavailable(
                    f"{error}. If the {kind} reached the service, it may still take effect"
                ) from None
            with closing(self._prepared.publisher()) as publisher:
                publisher.publish(events)


def _with_plain_values(report: Any) -> Any:
    match report:
        case Raw():
            try:
                return msgspec.json.decode(report)
            except (ValueError, msgspec.MsgspecError):  # 1e999 must not spoil a whole page
                return bytes(report).decode(errors="replace")
        case list():
            return list(map(_with_plain_values, report))
        case Struct():
            inner = asdict(report).items()
            return replace(
                report,
                **{
                    name: _with_plain_values(each)
                    for name, each in inner
                    if isinstance(each, Raw | list | Struct)
                },
            )
    return report


def item_fields(account: str, env: str, function: str, id: str, **more: Any) -> dict[str, Any]:
    return {"account": account, "env": env, "function": function, "id": id} | more


def ignore(*_: object) -> None:
    pass

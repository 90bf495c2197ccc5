"""How an `Admin` reaches the service, or the servers themselves."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlencode

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import asdict, replace

from fairlane._operations import AdminOperations, Operations
from fairlane._operations.definition import Operation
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
    from fairlane.processors.backend import Backend


_TIMEOUT_SECONDS = 30


class Connection(AdminOperations):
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
    def _operations(self) -> Operations:
        return self._servers.get().operations

    def _perform(self, operation: Operation, arguments: Struct) -> Any:
        return self._shown(self._answer(operation, arguments))

    def _shown(self, report: Any) -> Any:
        return _with_plain_values(report)

    def _answer(self, call: Operation, arguments: Struct) -> Any:
        if call.direct:
            return self._operations._perform(call, arguments)
        try:
            if call.method == "GET":
                values = msgspec.to_builtins(arguments).items()
                query = urlencode([each for each in values if each[1] is not None], doseq=True)
                text = self._service.call("GET", f"{call.path}?{query}", timeout=_TIMEOUT_SECONDS)
            else:
                body, timeout = msgspec.json.encode(arguments), _TIMEOUT_SECONDS + MAX_WAIT_SECONDS
                text = self._service.call("POST", call.path, body, timeout=timeout)
        except Unavailable:
            if not self._embedded:
                raise
            return self._operations._perform(call, arguments)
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
            self._prepared.directory.check_tiers(events)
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

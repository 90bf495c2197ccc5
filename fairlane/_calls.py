"""The operator's calls: each method of Operations with its route, its arguments and its reply."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from fairlane.schemas import reports
from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import DEFAULT_ENV, Name
from fairlane.schemas.limits import MAX_ERROR_CHARS, MAX_NAME_BYTES, MAX_WAIT_SECONDS

_Limit = Annotated[int, Meta(ge=1, le=reports.MAX_PAGE)]
_Cursor = Annotated[str, Meta(max_length=2048)]


class _Arguments(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class _Limited(_Arguments, kw_only=True):
    limit: _Limit = reports.DEFAULT_PAGE


class _Paged(_Limited, kw_only=True):
    after: _Cursor | None = None


class _Account(_Arguments, kw_only=True):
    account: Name


class _Accounts(_Paged, kw_only=True):
    search: Annotated[str, Meta(max_length=MAX_NAME_BYTES)] = ""
    order: reports.AccountOrder = "name"
    reverse: bool = False


class _Functions(_Paged, kw_only=True):
    account: Name


class _Keys(_Functions, kw_only=True):
    function: Name
    env: Name = DEFAULT_ENV
    key: Name | None = None


class _Queue(_Limited, kw_only=True):
    account: Name
    function: Name
    env: Name = DEFAULT_ENV
    key: Name | None = None


class _ItemName(_Account, kw_only=True):
    function: Name
    id: Name
    env: Name = DEFAULT_ENV


class AwaitedItem(_ItemName, kw_only=True):
    """Only a service waits, so `wait` is no argument of `Operations.explain`."""

    wait: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0


class _Group(_Account, kw_only=True):
    id: Name


class _AccountItems(_Functions, kw_only=True):
    function: Name | None = None
    env: Name | None = None
    state: reports.State | None = None
    id: Name | None = None


class _Id(_Paged, kw_only=True):
    id: Name


class _DeadGroups(_Arguments, kw_only=True):
    account: Name | None = None
    function: Name | None = None
    env: Name | None = None
    error: Annotated[str, Meta(min_length=1, max_length=MAX_ERROR_CHARS)] | None = None


class _Dead(_DeadGroups, kw_only=True):
    limit: _Limit = reports.DEFAULT_PAGE
    after: _Cursor | None = None


class DeadGroupRequest(_Arguments, kw_only=True):
    seen: _Cursor


class _Schedules(_Paged, kw_only=True):
    account: Name | None = None


class _Rejected(_Limited, kw_only=True):
    database: Name | None = None


class _History(_Arguments, kw_only=True):
    window: Annotated[float, Meta(ge=1, le=reports.MAX_HISTORY_SECONDS)] = 3_600


class _Defaults(_Arguments, kw_only=True):
    tier: Name | None = None
    function: Name | None = None


class CheckRequest(_Arguments, kw_only=True):
    repair: bool = False


class RebalanceRequest(_Arguments, kw_only=True):
    apply: bool = False
    window: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 2


class Call(NamedTuple):
    """A GET has its arguments in the query, a POST in a JSON body."""

    path: str
    arguments: type[Struct]
    reply: type[Struct]
    summary: str
    method: str = "GET"


# Names travel in the query: clients rewrite a path that holds a name such as `..`.
CALLS = {
    "status": Call("/v1/status", _Arguments, reports.SystemStatus, "Databases, shards and moves"),
    "accounts": Call("/v1/accounts", _Accounts, reports.AccountList, "Search the accounts"),
    "waits": Call("/v1/waits", _Limited, reports.WaitList, "The accounts that have waited longest"),
    "executors": Call("/v1/executors", _Paged, reports.ExecutorList, "The live executors"),
    "history": Call("/v1/history", _History, reports.History, "Rates and backlog over time"),
    "account": Call("/v1/account", _Account, reports.AccountStatus, "One account"),
    "functions": Call("/v1/functions", _Functions, reports.FunctionList, "An account's functions"),
    "keys": Call("/v1/keys", _Keys, reports.KeyList, "A function's keys"),
    "items": Call("/v1/queue", _Queue, reports.ItemList, "The front of a function or a key"),
    "group": Call("/v1/groups", _Group, reports.GroupStatus, "How far a group has come"),
    "account_items": Call(
        "/v1/account/items", _AccountItems, reports.AccountItemList, "An account's items"
    ),
    "explain": Call(
        "/v1/items", _ItemName, reports.Explanation, "An item's state, and why it waits"
    ),
    "find": Call("/v1/items/find", _Id, reports.FoundList, "The items with an id, in any account"),
    "item_data": Call("/v1/items/data", _ItemName, reports.ItemData, "An item's data"),
    "dead": Call("/v1/dead", _Dead, reports.DeadList, "Dead letters"),
    "dead_groups": Call(
        "/v1/dead/groups", _DeadGroups, reports.DeadGroups, "Dead letters, counted by error"
    ),
    "redrive_dead": Call(
        "/v1/dead/redrive", DeadGroupRequest, reports.Published, "Redrive a group", "POST"
    ),
    "discard_dead": Call(
        "/v1/dead/discard", DeadGroupRequest, reports.Published, "Discard a group", "POST"
    ),
    "schedules": Call(
        "/v1/schedules",
        _Schedules,
        reports.ScheduleList,
        "Schedules, with their last and next ticks",
    ),
    "rejected": Call("/v1/rejected", _Rejected, reports.RejectedList, "The latest rejected events"),
    "moves": Call("/v1/moves", _Arguments, reports.MoveList, "Moves under way, and the latest"),
    "erasure": Call("/v1/erasure", _Account, reports.ErasureStatus, "How far an erase has come"),
    "defaults": Call("/v1/defaults", _Defaults, reports.DefaultList, "The defaults that are set"),
    "check": Call("/v1/check", CheckRequest, reports.CheckReport, "Audit the databases", "POST"),
    "rebalance": Call(
        "/v1/rebalance", RebalanceRequest, reports.RebalancePlan, "Plan moves by load", "POST"
    ),
}


def read_arguments(kind: type[Struct], values: Mapping[str, Any]) -> Struct:
    """Numbers may come as text, as they do in a query."""
    try:
        msgspec.json.encode(values)
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(describe(error, kind, "parameter")) from None
    except (UnicodeError, TypeError):
        raise InvalidInput("a parameter is neither UTF-8 text nor a number") from None

"""What a customer's token may ask, publish and be told."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import asdict, replace

from fairlane._http.tokens import Customer, Unauthenticated
from fairlane.schemas.errors import Denied, Unavailable
from fairlane.schemas.events import NULL, Event
from fairlane.schemas.reports import Explanation

if TYPE_CHECKING:
    from fairlane.processors.backend import Backend

T = TypeVar("T")

MAX_BODY_BYTES = 1 << 20
MAX_EVENTS = 100

# Of one account in one service, so that it cannot take all of the connections or the threads.
_OPEN_CALLS = 100
_WORKING_CALLS = 4

# Any field that is not listed is refused, so a new option is closed to customers until it is here.
_COMMON = ("type", "v", "account", "env", "function", "id")
_EVENTS = {
    "enqueue": ("data", "key", "delay", "debounce", "max_delay", "singleton", "start_within"),
    "cancel": (),
    "signal": ("name", "data", "signal_id"),
}

# Any other reason may tell of other accounts' load, or of the installation.
_OWN_REASONS = (
    *("not_due", "group", "paused", "throttled", "concurrency", "ordered", "key_busy", "priority"),
    *("sleeping", "signal", "children"),
)

# It names the executor. A workflow's error may quote its child's.
_EXPIRY = re.compile(r"lease expired \(expiry .*", re.DOTALL)


def own_account(customer: Customer, query: dict[str, Any]) -> dict[str, Any]:
    """It looks nothing up, so the refusal is the same whether or not the other account exists."""
    if query.get("account", customer.account) != customer.account:
        raise Denied("this token is for another account")
    if "executor" in query:  # the answer would confirm a guess at its name
        raise Denied("a customer's token cannot search by `executor`")
    return query | {"account": customer.account}


def check_event(customer: Customer, event: Event, given: list[str]) -> None:
    """`given` names the fields that were sent."""
    kind, fields = str(event.__struct_config__.tag), asdict(event)
    if kind not in _EVENTS:
        raise Denied(f"a customer's token cannot publish a `{kind}` event")
    own_account(customer, fields)
    if fields["function"] not in customer.publish or fields["env"] != customer.env:
        raise Denied(
            f"this token cannot publish for function `{fields['function']}` "
            f"in environment `{fields['env']}`"
        )
    for name in given:
        if name not in (*_COMMON, *_EVENTS[kind]):
            raise Denied(f"a customer's token cannot set `{name}`")


def refuse_erased(backend: "Backend", customer: Customer) -> None:
    """A token ends with its account, since the name may get another owner. This blocks."""
    from fairlane._operations.erasures import last_erase_ms
    from fairlane._operations.fanout import Fanout

    erased_ms = last_erase_ms(Fanout(backend), customer.account)
    if erased_ms and round(customer.issued * 1000) <= erased_ms:
        raise Unauthenticated("the token is older than an erase of its account")


def for_customer(report: Any) -> Any:
    """The report without what it says of executors, shards, plans and shared limits."""
    if isinstance(report, list):
        return list(map(for_customer, report))
    if not isinstance(report, Struct):
        return report
    if isinstance(report, Explanation):
        report = _own_explanation(report)
    fields = {name: for_customer(each) for name, each in asdict(report).items()}
    if fields.get("executor"):
        fields["executor"] = ""
    if fields.get("unreachable"):
        raise Unavailable("a database did not answer")
    if isinstance(error := fields.get("error"), str):
        fields["error"] = _EXPIRY.sub("lease expired", error)
    return replace(report, **fields)


def _own_explanation(told: Explanation) -> Explanation:
    if told.state == "queued" and (told.level == "total" or told.reason not in _OWN_REASONS):
        told = replace(told, reason="turn", level=None, limit=None, until=None)
    message = f"It is {told.state}" + (f" ({told.reason})." if told.reason != told.state else ".")
    # A step's value is the handler's own business, and may be a credential.
    steps = [replace(each, value=NULL, value_omitted=True) for each in told.steps]
    return replace(told, message=message, holders=[], source=None, note=None, steps=steps)


@contextmanager
def plain_outages() -> Iterator[None]:
    """An outage's message names servers. The error keeps its `ids`, if it has any."""
    try:
        yield
    except Unavailable as error:
        error.args = ("the service cannot answer now; try again",)
        raise


class Crowd:
    """Bounds what each account's pages have under way."""

    def __init__(self) -> None:
        self._open: Counter[str] = Counter()
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()

    @contextmanager
    def admitted(self, account: str) -> Iterator[None]:
        if self._open[account] >= _OPEN_CALLS:
            raise Unavailable(f"this account has {_OPEN_CALLS} calls open; try again")
        self._open[account] += 1
        try:
            yield
        finally:
            self._open[account] -= 1
            if not self._open[account]:
                del self._open[account]

    async def in_turn(self, account: str, work: Callable[[], Awaitable[T]]) -> T:
        turns = self._turns.setdefault(account, asyncio.Semaphore(_WORKING_CALLS))
        await turns.acquire()
        task = asyncio.ensure_future(work())

        def ended(_: object) -> None:
            turns.release()
            if not task.cancelled():
                task.exception()  # or asyncio logs it if the caller has gone

        # A thread goes on when its caller hangs up, so it keeps the turn until it ends.
        task.add_done_callback(ended)
        return await asyncio.shield(task)

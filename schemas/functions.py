"""Functions with types, and the options that a call on a function takes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial, update_wrapper
from types import FunctionType
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Required,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
)

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.fields import CatchUp, Overlap
from fairlane.schemas.limits import MAX_NAME_BYTES

if TYPE_CHECKING:
    import typing_extensions

    # A call that is given a plain name falls back on these defaults.
    In = typing_extensions.TypeVar("In", contravariant=True, default=Any)
    Out = typing_extensions.TypeVar("Out", default=Any)
else:
    In, Out = TypeVar("In"), TypeVar("Out")

Duration = float | timedelta


class _Nothing(Generic[Out]):
    pass


# Only an `In`. mypy leaves an argument whose type mentions a callable until last, and so reads a
# literal such as `{"to": "ada"}` as the function's own type, not as a dict that conflicts with it.
Data: TypeAlias = In | _Nothing[Callable[[In], None]]


class _ItemOptions(TypedDict, total=False):
    key: str | None
    priority: int
    tags: Sequence[str]


class ChildOptions(_ItemOptions, total=False):
    at: datetime | None
    delay: Duration | None
    max_attempts: int | None
    debounce: Duration | None
    max_delay: Duration | None
    singleton: Literal["skip", "replace"] | None
    start_within: Duration | None
    traceparent: str | None


class EnqueueOptions(ChildOptions, total=False):
    id: str | None
    env: str
    tier: str | None


class ScheduleOptions(_ItemOptions, total=False):
    cron: str | None
    timezone: str | None
    every: Duration | None
    env: str
    jitter: Duration
    overlap: Overlap
    catch_up: CatchUp


class Member(EnqueueOptions, total=False):
    """A group's member, or its `then`."""

    function: Required["Named"]
    data: Any


class _HandlersToo(type):
    def __instancecheck__(cls, value: object) -> bool:
        return function_of(value) is not None


class Function(Generic[In, Out], metaclass=_HandlersToo):
    """A function's name, and the types of its data and result: `Function[Page, str]("render")`.

    It goes wherever a name does. A decorated handler is one too.
    """

    def __init__(self, name: str) -> None:
        if (
            not isinstance(name, str)
            or not 0 < len(name.encode(errors="replace")) <= MAX_NAME_BYTES
        ):
            raise InvalidInput(f"a function's name must be 1 to {MAX_NAME_BYTES} bytes")
        self.name = name

    def member(self, data: In, **options: Unpack[EnqueueOptions]) -> Member:
        """A group's member or its `then`, whose `data` a type checker can check."""
        return {"function": self.name, "data": data, **options}

    def __repr__(self) -> str:
        return f"Function({self.name!r})"

    def _data_type(self) -> Any:
        return self._types()[0]

    def _result_type(self) -> Any:
        return self._types()[1]

    def _types(self) -> Any:
        # An annotation on a variable is out of reach, and values would be read as plain JSON.
        if "__orig_class__" not in vars(self):
            raise InvalidInput(f"{self!r} has no types; write `Function[In, Out]({self.name!r})`")
        return vars(self)["__orig_class__"].__args__


Named = str | Function[In, Out]

_MARK = "_fairlane_function"


def function_of(value: object) -> Function | None:
    """The Function that a value is or, as a handler, stands for."""
    found: Any = getattr(value, _MARK, value)
    return found if issubclass(type(found), Function) else None


def name_of(value: Any) -> Any:
    """A Function's name. Any other value is left for its caller's own checks."""
    return value if isinstance(value, str) or not (found := function_of(value)) else found.name


def result_type(function: Named) -> Any:
    return found._result_type() if (found := function_of(function)) else Any


def marked(call: Any, function: Function) -> Any:
    """Make a handler stand for a function.

    It stays the very same object, so that pickling and inspecting it are unchanged. Only one that
    already stands for another function is copied.
    """
    earlier = function_of(call)
    if earlier and earlier.name != function.name:
        call = update_wrapper(_copy(call), call)
    with suppress(AttributeError, TypeError, ValueError):  # a method or a built-in takes none
        setattr(call, _MARK, function)
        for name in ("name", "member"):
            if earlier or not hasattr(call, name):
                setattr(call, name, getattr(function, name))
    return call


def _copy(call: Any) -> Any:
    if not isinstance(call, FunctionType):
        return partial(call)
    # Under stacked decorators, pickle finds a function by its name, and a partial's would be lost.
    copy = FunctionType(call.__code__, call.__globals__, None, call.__defaults__, call.__closure__)
    copy.__kwdefaults__ = call.__kwdefaults__
    return copy

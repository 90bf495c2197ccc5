"""What type checkers see of the executor's decorators. Only they import this module."""

from collections.abc import Awaitable, Coroutine
from typing import Any, Generic, ParamSpec, Protocol, overload

from typing_extensions import TypeVar

from fairlane.executor.handlers import Item
from fairlane.executor.workflows.run import Run
from fairlane.schemas.functions import Function


class FromHandler:
    """Stands for the types of a function that has only a name. Its handler's own are taken."""


In = TypeVar("In", default=FromHandler)
Out = TypeVar("Out", default=FromHandler)
A = TypeVar("A", contravariant=True)
R = TypeVar("R", covariant=True)
D = TypeVar("D")
V = TypeVar("V")
P = ParamSpec("P")

Later = Coroutine[Any, Any, R]


class Takes(Protocol[A, P, R]):
    """A handler that can be called with just an `A`. `P` keeps its whole signature."""

    @overload
    def __call__(self, item: A, /) -> R: ...

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class Decorated(Function[D, V], Generic[D, V, P, R]):
    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise NotImplementedError


class ForFunction(Generic[In, Out]):
    @overload
    def __call__(
        self: "ForFunction", handler: Takes[Item[D], P, Awaitable[V]], /
    ) -> Decorated[D, V, P, Later[V]]: ...

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self: "ForFunction", handler: Takes[Item[D], P, V], /
    ) -> Decorated[D, V, P, V]: ...

    @overload
    def __call__(
        self, handler: Takes[Item[In], P, Awaitable[Out]], /
    ) -> Decorated[In, Out, P, Later[Out]]: ...

    @overload
    def __call__(self, handler: Takes[Item[In], P, Out], /) -> Decorated[In, Out, P, Out]: ...

    def __call__(self, handler: Any, /) -> Any: ...


class ForWorkflow(Generic[In, Out]):
    @overload
    def __call__(
        self: "ForWorkflow", handler: Takes[Run[D], P, Awaitable[V]], /
    ) -> Decorated[D, V, P, Later[V]]: ...

    @overload
    def __call__(
        self, handler: Takes[Run[In], P, Awaitable[Out]], /
    ) -> Decorated[In, Out, P, Later[Out]]: ...

    def __call__(self, handler: Any, /) -> Any: ...


class ForBatch(Generic[In]):
    @overload
    def __call__(
        self: "ForBatch", handler: Takes[list[Item[D]], P, R], /
    ) -> Decorated[D, None, P, R]: ...

    @overload
    def __call__(self, handler: Takes[list[Item[In]], P, R], /) -> Decorated[In, None, P, R]: ...

    def __call__(self, handler: Any, /) -> Any: ...

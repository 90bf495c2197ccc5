"""An operation is one method. Its route, its call in `Admin` and its command follow from that.

The signature is the definition. `Operations` runs the body, and `Admin` inherits the same method
but sends the arguments to the service.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Meta, Struct, defstruct
from msgspec.inspect import ListType, LiteralType, NoneType, Type, UnionType, type_info

from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import InvalidInput

if TYPE_CHECKING:
    from fairlane._operations.local import Local

Method = TypeVar("Method", bound=Callable[..., Struct])


@dataclass(frozen=True)
class About:
    """Annotates each parameter of an operation. `parameters.py` has those that are shared."""

    description: str  # for the command's help and the OpenAPI document
    sent_as: Any = None  # its type in a request, if that is not its type in Python
    read: Callable[[Any], object] | None = None  # makes that of a value, or of text; idempotent
    metavar: str | None = None


class Parameter(NamedTuple):
    name: str
    kind: Any  # in a request
    default: Any  # NODEFAULT if it is required
    positional: bool
    about: About

    @classmethod
    def of(cls, declared: inspect.Parameter) -> "Parameter":
        about = declared.annotation.__metadata__[-1]
        default = msgspec.NODEFAULT if declared.default is declared.empty else declared.default
        positional = declared.kind is not declared.KEYWORD_ONLY
        return cls(declared.name, about.sent_as or declared.annotation, default, positional, about)

    @property
    def repeats(self) -> bool:
        return isinstance(self._type, ListType)

    @property
    def element(self) -> Type:
        """The type of its value, or of each of its values."""
        found = self._type
        return found.item_type if isinstance(found, ListType) else found

    @property
    def _type(self) -> Type:
        found = type_info(self.kind)
        members = found.types if isinstance(found, UnionType) else [found]
        return next(each for each in members if not isinstance(each, NoneType))

    def read(self, value: Any) -> Any:
        try:
            value = self.about.read(value) if self.about.read else value
        except (InvalidInput, TypeError) as error:
            raise InvalidInput(f"`{self.name}`: {error}") from None
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, str) and self.choices and each not in self.choices:
                # The nearest spelling would mislead: `failed` is nearest to `cancelled`.
                known = ", ".join(f"`{choice}`" for choice in self.choices)
                raise InvalidInput(f"unknown {self.name} `{each[:100]}`; use one of {known}")
        try:
            msgspec.json.encode(value)
        except (UnicodeError, TypeError):
            raise InvalidInput(f"`{self.name}` is neither UTF-8 text nor a number") from None
        return value

    @property
    def choices(self) -> list[str]:
        found = self.element
        return list(map(str, found.values)) if isinstance(found, LiteralType) else []


@dataclass(frozen=True)
class Operation:
    body: Callable[..., Struct]
    path: str
    method: str
    id: str
    direct: bool
    customers: bool
    added: tuple[Parameter, ...] = ()  # that its route takes, and its body does not

    def taking(self, parameter: Parameter) -> "Operation":
        return replace(self, added=(parameter,))

    @property
    def name(self) -> str:
        return self.body.__name__

    @property
    def summary(self) -> str:
        return (self.body.__doc__ or "").partition("\n")[0]

    @property
    def reply(self) -> Any:
        return self.body.__annotations__["return"]

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        _, *declared = inspect.signature(self.body).parameters.values()
        return {each.name: each for each in (*map(Parameter.of, declared), *self.added)}

    @cached_property
    def arguments(self) -> type[Struct]:
        fields = [
            (name, Annotated[each.kind, Meta(description=each.about.description)], _default(each))
            for name, each in self.parameters.items()
        ]
        title = f"{self.name.title().replace('_', '')}Request"
        return defstruct(title, fields, kw_only=True, forbid_unknown_fields=True)

    def read(self, values: Mapping[str, Any]) -> Struct:
        """Checks arguments. Any may come as text, as in a query, and None is its default."""
        known = self.parameters
        given = {
            name: known[name].read(value) if name in known else value
            for name, value in values.items()
            if value is not None
        }
        try:
            return msgspec.convert(given, self.arguments, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInput(describe(error, self.arguments, "parameter")) from None
        except UnicodeError:
            raise InvalidInput("a parameter's name is not UTF-8 text") from None


def _default(parameter: Parameter) -> Any:
    value = parameter.default
    return msgspec.field(default_factory=lambda: list(value)) if type(value) is tuple else value


class Operable:
    """The base of each class that defines operations."""

    _local: "Local"  # only where their bodies run

    def _perform(self, operation: Operation, arguments: Struct) -> Any:
        raise NotImplementedError


def operation(
    path: str,
    method: str = "GET",
    *,
    id: str | None = None,
    direct: bool = False,
    customers: bool = False,
) -> Callable[[Method], Method]:
    """Makes a method an operation. Its docstring's first line is the summary.

    A GET has its arguments in the query, and a POST in a JSON body. Names never go in the path,
    since clients rewrite one that holds a name such as `..`.

    `id` is its OpenAPI `operationId`, if not its name. With `direct`, `Admin` reaches the
    databases itself, and not through the service. With `customers`, a customer's token may
    call it, and `account` is then always the token's.
    """

    def decorate(body: Method) -> Method:
        defined = Operation(body, path, method, id or body.__name__, direct, customers)
        if customers and (method != "GET" or "account" not in defined.parameters):
            raise TypeError(f"customers can only read by `account`, which {path} does not")
        signature = inspect.signature(body)

        @wraps(body)
        def call(self: Operable, /, *args: Any, **kwargs: Any) -> Any:
            _, *given = signature.bind(self, *args, **kwargs).arguments.items()
            return self._perform(defined, defined.read(dict(given)))

        vars(call)["operation"] = defined
        return cast(Method, call)

    return decorate


def definition_of(method: Callable[..., object]) -> Operation:
    return cast(Operation, vars(method)["operation"])


def operations_of(kind: type[Operable]) -> list[Operation]:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    return [each.operation for each in members if hasattr(each, "operation")]

"""Reads an item's `data` as the type that its handler's annotation names."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from fairlane.executor.handlers import Fatal, Item
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.functions import Function
from fairlane.schemas.typed_values import Decoder as Decoder
from fairlane.schemas.typed_values import decode_any as decode_any
from fairlane.schemas.typed_values import decoder_of

# What a decoder raises for data that no later attempt could read either.
UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)

# From Python 3.14 annotations are evaluated when they are read, and some may name nothing.
LAZILY: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    LAZILY["annotation_format"] = Format.FORWARDREF


def misfit(error: BaseException) -> Fatal:
    return Fatal(f"the handler cannot take this item's `data`: {error}")


def decoder_for(handler: Callable[..., Any], function: Function | None = None) -> Decoder:
    """A decoder of the handler's `data_type` or, if it names none, of its function's."""
    if (kind := data_type(handler)) is Any and function:
        kind = function._data_type()
    return decode_any if kind in (Any, object) else decoder_of(kind)


def data_type(handler: Callable[..., Any]) -> Any:
    """For a handler that takes an `Item[T]` or a list of them, that `T`."""
    hint = _first_hint(handler)
    if not _is_item(hint):
        hint = next(iter(get_args(hint)), None)
    return get_args(hint)[0] if _is_item(hint) else Any


def _is_item(hint: Any) -> bool:
    return isinstance(origin := get_origin(hint), type) and issubclass(origin, Item)


def _first_hint(handler: Callable[..., Any]) -> Any:
    try:
        annotation = next(iter(inspect.signature(handler, **LAZILY).parameters.values())).annotation
    except (ValueError, StopIteration):  # a built-in, or no parameter
        return None
    # Only this annotation is evaluated: the others may name what is imported only for mypy.
    owner = inspect.unwrap(handler.func if isinstance(handler, partial) else handler)
    module = sys.modules.get(getattr(owner, "__module__", ""))
    names = getattr(owner, "__globals__", vars(module) if module else {})
    holder = SimpleNamespace(__annotations__={"item": annotation})
    try:
        return get_type_hints(holder, {"Item": Item, "Run": Item} | names, include_extras=True)[
            "item"
        ]
    except Exception as error:
        if "Item[" not in str(annotation) and "Run[" not in str(annotation):
            return None
        raise InvalidInput(
            f"cannot evaluate the annotation `{annotation}` ({error}); define its types at the "
            "top level of the module, above the handler"
        ) from None

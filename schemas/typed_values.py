"""Dataclasses, msgspec structs and pydantic models: writing, reading and comparing them."""

import operator
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache, reduce
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec
from msgspec import Raw, Struct

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.limits import MAX_DATA_DEPTH

Decoder = Callable[[Raw | bytes], Any]
Place = tuple[str, ...]  # the steps into a value

_TYPED = (Struct, UUID, date, time, Decimal, Enum)
_SCALARS = frozenset([str, int, float, bool, bytes, UUID, Decimal, date])


def is_typed(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(getattr(type(value), "__annotations__", None))  # a NamedTuple
    return isinstance(value, _TYPED) or is_dataclass(value) or hasattr(value, "model_dump")


def type_of(value: Any) -> Any:
    """With its parameters, if it was made as `Box[Page](...)` and had room to remember that."""
    return getattr(value, "__dict__", {}).get("__orig_class__", type(value))


def to_builtins(value: Any) -> Any:
    return msgspec.to_builtins(value, str_keys=True, enc_hook=_dump_model)


def _dump_model(value: Any, only: set[str] | None = None) -> Any:
    """A pydantic model, in the form that its own validation reads back."""
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, round_trip=True, include=only)


def unwritable_place(value: Any) -> str:
    """Where in a value `to_builtins` fails, which the libraries' errors do not say."""
    place = ""
    for _ in range(MAX_DATA_DEPTH):
        for step, part in parts(value).items():
            try:
                _dump_model(value, {step[1:]}) if _is_model(value) else to_builtins(part)
            except Exception:
                place, value = place + step, part
                break
        else:
            break
    return place


def decoder_of(kind: Any) -> Decoder:
    """Raises InvalidInput for a type that cannot be read from JSON."""
    try:
        return _pydantic_decoder(kind) if _holds_pydantic(kind) else _msgspec_decoder(kind)
    except (TypeError, NameError) as error:
        raise InvalidInput(f"`data` cannot be read as {kind!r}: {error}") from None


# A value's class is always hashable, which a handler's annotation need not be.
class_decoder = lru_cache(maxsize=1024)(decoder_of)
decode_any: Decoder = msgspec.json.Decoder().decode


def decoder_as(kind: Any) -> Decoder:
    """`decoder_of` for any annotation. None stands for a missing one."""
    if kind in (None, Any, object):
        return decode_any
    with suppress(TypeError):  # it cannot be hashed
        return class_decoder(kind)
    return decoder_of(kind)


def _msgspec_decoder(kind: Any) -> Decoder:
    if isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType):
        raise TypeError("use a dataclass, a TypedDict, or a msgspec or pydantic type")
    return msgspec.json.Decoder(kind, dec_hook=_nested_model).decode


def _nested_model(kind: Any, value: Any) -> Any:
    if not _is_model(kind):
        raise TypeError(f"a field of type {kind!r} cannot be read from JSON")
    return _read_part(class_decoder(kind), value)


def _read_part(decode: Decoder, plain: Any) -> Any:
    """For one library inside the other, which adds the part's own place to an error."""
    try:
        return decode(msgspec.json.encode(plain))
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(str(error).replace(" - at `$.", " - field `")) from None


def _is_model(thing: Any) -> bool:
    return hasattr(thing, "model_validate_json")


def _holds_pydantic(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__") or any(map(_holds_pydantic, get_args(kind)))


def _pydantic_decoder(kind: Any) -> Decoder:
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(_read_as_written(kind))

    def decode(data: Raw | bytes) -> Any:
        try:
            return adapter.validate_json(bytes(data))
        except ValidationError as error:
            # pydantic's own text is long, and quotes the customer's data.
            faults = (
                f"{each['msg']} - at `{'.'.join(map(str, ('$', *each['loc'])))}`"
                for each in error.errors()
            )
            raise ValueError("; ".join(faults)) from None

    return decode


def _read_as_written(kind: Any) -> Any:
    """Has msgspec read the dataclasses and structs beside a model, since it wrote them.

    pydantic would take their base64 for the bytes themselves, and drop `init=False` fields.
    """
    from pydantic import PlainValidator

    origin: Any = get_origin(kind) or kind
    if origin in (list, tuple, dict, Union, UnionType) and get_args(kind):
        members = tuple(map(_read_as_written, get_args(kind)))
        return reduce(operator.or_, members) if origin in (Union, UnionType) else origin[members]
    is_class = is_dataclass(origin) or hasattr(origin, "__struct_fields__")
    if not is_class or _holds_pydantic(origin):
        return kind
    try:
        decode = _msgspec_decoder(kind)
    except TypeError:  # pydantic takes unions that msgspec does not
        return kind
    return Annotated[Any, PlainValidator(lambda plain: _read_part(decode, plain))]


def parts(value: Any) -> dict[str, Any]:
    """What a value holds, each under the step that leads to it, such as `.name` or `[0]`."""
    if isinstance(value, Struct):
        return {f".{name}": getattr(value, name, None) for name in value.__struct_fields__}
    if is_dataclass(value):
        return {f".{each.name}": getattr(value, each.name, None) for each in fields(value)}
    if isinstance(value, list | tuple | deque):
        if names := getattr(value, "_fields", None):
            return {f".{name}": part for name, part in zip(names, value, strict=True)}
        return {f"[{n}]": part for n, part in enumerate(value)}
    if _is_model(value):
        declared = {name: vars(value).get(name) for name in type(value).model_fields}
        value = declared | (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    if isinstance(value, Mapping):
        return {
            f".{key}" if isinstance(key, str) else f"[{key!r}]": part for key, part in value.items()
        }
    return {}


def changes(sent: Any, got: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each place where `got` differs, and how. No value is quoted, since it may be a secret.

    It goes field by field, because a class's own `==` may leave fields out.
    """
    kind = type(sent)
    if sent is got or (kind in _SCALARS and kind is type(got) and sent == got):
        return
    if isinstance(sent, Mapping) and isinstance(got, Mapping):
        if sent.keys() != got.keys():
            yield place, "would arrive with other keys"
            return
        for key, part in sent.items():
            yield from changes(part, got[key], (*place, f".{key}"))
    elif _class_of(sent) is _class_of(got) and (before := parts(sent)):
        after = parts(got)
        for step, part in before.items():
            if step in after:
                yield from changes(part, after.pop(step), (*place, step))
            else:
                yield (*place, step), "would be lost"
        for step in after:
            yield (*place, step), "would be added"
    elif not _equal(sent, got):
        other = f"as {type(got).__name__}, not {kind.__name__}"
        yield place, f"would arrive {'with another value' if kind is type(got) else other}"


def _class_of(value: Any) -> Any:
    """pydantic makes a class for `Box[Page]`, whose values equal those of `Box`."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _equal(sent: Any, got: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(got, datetime) and sent.tzinfo and got.tzinfo:
        return not sent - got  # `==` is never true across zones in the hour that repeats
    kind: Any = type(sent)
    if kind.__eq__ is not object.__eq__:
        with suppress(ValueError, ArithmeticError):  # an array's `==` is neither true nor false
            return bool(sent == got)
    if is_dataclass(sent) or isinstance(sent, Struct):  # it has no fields
        return kind is type(got)
    with suppress(Exception):
        return pickle.dumps(sent) == pickle.dumps(got)
    return False


def open_steps(kind: Any) -> set[str]:
    """The fields of a generic class whose types are left for the handler to name."""
    if not isinstance(kind, type) or not getattr(kind, "__parameters__", ()):
        return set()
    if _is_model(kind):
        hints = {name: each.annotation for name, each in kind.model_fields.items()}  # type: ignore[attr-defined]
    else:
        hints = get_type_hints(kind)
    return {f".{name}" for name, hint in hints.items() if _is_open(hint)}


def _is_open(hint: Any) -> bool:
    return isinstance(hint, TypeVar) or any(map(_is_open, get_args(hint)))

"""Decoding of users' JSON and TOML, with errors that name the field."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, inspect

from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.limits import MAX_DATA_BYTES, MAX_DATA_DEPTH

T = TypeVar("T")

_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))


def decode_json(text: bytes | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(describe(error, kind)) from None
    except msgspec.DecodeError as error:
        raise InvalidInput(f"not JSON: {error}") from None
    except UnicodeDecodeError:
        raise InvalidInput("not UTF-8 text") from None
    except RecursionError:
        raise InvalidInput(f"nested more than {MAX_DATA_DEPTH} deep") from None


def describe(error: msgspec.ValidationError, kind: Any, noun: str = "field") -> str:
    """Reword msgspec's complaint: a plain field path, and the nearest name to a misspelt one."""
    message, found, path = str(error).rpartition(" - at `$")
    if not found:
        message, path = path, ""
    path = path.strip(".`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        message = unknown_name(noun, unknown[1], _fields_at(kind, path))
    return f"`{path[:200]}`: {message[:400]}" if path else message[:400]


def _fields_at(kind: Any, path: str) -> list[str]:
    fields = _fields(inspect.type_info(kind))
    for name in re.findall(r"\w+", re.sub(r"\[.*?\]", "", path)):
        fields = _fields(fields.get(name))
    return list(fields)


def _fields(info: inspect.Type | None) -> dict[str, inspect.Type | None]:
    match info:
        case inspect.StructType():
            tag: dict[str, inspect.Type | None] = {info.tag_field: None} if info.tag_field else {}
            return tag | {field.encode_name: field.type for field in info.fields}
        case inspect.UnionType():
            return {name: kind for member in info.types for name, kind in _fields(member).items()}
        case inspect.ListType():
            return _fields(info.item_type)
        case inspect.DictType():
            return _fields(info.value_type)
    return {}


def check_data(data: bytes, limit: int = MAX_DATA_BYTES) -> None:
    if len(data) > limit:
        raise ValueError(
            f"`data` is {len(data)} bytes; the limit is {limit}, "
            "so store it elsewhere and send a reference"
        )
    if not data.isascii():
        try:
            data.decode()  # msgspec checks the syntax of raw JSON, but not its encoding
        except UnicodeDecodeError:
            raise ValueError("`data` is not UTF-8") from None
    if data[:1] != b'"' and data.count(b"[") + data.count(b"{") > MAX_DATA_DEPTH:
        brackets = _brackets(data)
        for _ in range(MAX_DATA_DEPTH):
            brackets = brackets.replace(b"[]", b"")  # the innermost level
        if brackets:
            raise ValueError(f"`data` is nested more than {MAX_DATA_DEPTH} deep")


def _brackets(text: bytes) -> bytes:
    """Those of valid JSON that are outside its strings, all made square."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(_SQUARE, _NOT_MARKS).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2])

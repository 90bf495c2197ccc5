"""JSON Schemas of structs, in which each field is described by its comment in the source.

The comment follows the field on its line, or stands just above it. Reading it only when a schema is
asked for costs the structs nothing.
"""

import ast
import inspect
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from io import StringIO
from typing import Any, get_args

import msgspec
from msgspec import Struct
from msgspec.inspect import StructType, multi_type_info

from fairlane.schemas.events import Event

Schema = dict[str, Any]

# For a field that has no comment: these names mean the same wherever they are.
_COMMON = {
    "account": "the account, which is one customer",
    "env": "the environment",
    "function": "the function, which names a handler",
    "id": "the item's id, unique within its account, environment and function",
    "key": "the key, which groups a function's items for limits and order",
    "data": "the item's data: any JSON",
    "progress": "the last progress that a run saved: any JSON",
    "tier": "the tier",
    "shard": "the shard",
    "database": "the database",
    "executor": "the executor's name",
    "queued": "how many items wait",
    "running": "how many items are running",
    "dead": "how many items are dead letters",
    "attempts": "how many attempts have failed",
    "expiries": "how many of its leases have run out",
    "error": "the error of its last failure",
    "enqueued_at": "when the log took its enqueue",
    "due_at": "when it is, or was, due to start",
    "expires_at": "when the lease runs out, unless it is renewed",
    "leases_ended": "how many leases have ended so far",
    "executor_time": "the seconds that those leases have held a slot",
    "next": "pass it as `after` for the next page; null on the last",
    "unreachable": "the databases that did not answer, and are left out",
    "type": "the kind of event",
}


def described(
    kinds: Sequence[Any], prefix: str, adjust: Callable[[type[Struct], Schema], None] | None = None
) -> tuple[list[Schema], dict[str, Schema]]:
    """A reference for each of `kinds`, and by name the schemas that those lead to."""
    structs = list(_structs(multi_type_info(kinds), set()))
    references, schemas = msgspec.json.schema_components(
        [*kinds, *structs], ref_template=prefix + "{name}"
    )
    for struct, reference in zip(structs, references[len(kinds) :], strict=True):
        schema = schemas[reference["$ref"].removeprefix(prefix)]
        for name, field in schema["properties"].items():
            if "description" not in field and (text := _comment(struct, name) or _COMMON.get(name)):
                field["description"] = f"{text[0].upper()}{text[1:].rstrip('.')}."
        if struct.__struct_config__.tag == "enqueue":  # the type of an event that names none
            schema["required"].remove("type")
        if adjust:
            adjust(struct, schema)
    return list(references[: len(kinds)]), schemas


def event_schema() -> Schema:
    """Describes one event, for producers in other languages."""
    references, definitions = described(get_args(Event), "#/$defs/")
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Fairlane event",
        "oneOf": references,
        "$defs": definitions,
    }


def _structs(info: object, seen: set[type]) -> Iterator[type[Struct]]:
    if isinstance(info, StructType):
        if info.cls in seen:
            return
        seen.add(info.cls)
        yield info.cls
    if isinstance(info, Struct):  # msgspec describes types and their fields with structs
        info = msgspec.structs.astuple(info)
    for inner in info if isinstance(info, tuple) else ():
        yield from _structs(inner, seen)


def _comment(struct: type[Struct], encoded: str) -> str | None:
    names = dict(zip(struct.__struct_encode_fields__, struct.__struct_fields__, strict=True))
    bases = (each for each in struct.__mro__ if each.__module__.startswith("fairlane."))
    found = (_comments(each.__module__).get((each.__name__, names.get(encoded))) for each in bases)
    return next(filter(None, found), None)


@cache
def _comments(module: str) -> dict[tuple[str, str | None], str]:
    """By class and field."""
    source = inspect.getsource(sys.modules[module])
    after: dict[int, str] = {}
    alone: dict[int, str] = {}
    for token in tokenize.generate_tokens(StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines = alone if token.line.lstrip().startswith("#") else after
            lines[token.start[0]] = token.string.removeprefix("#").strip()

    def above(line: int) -> str:
        return f"{above(line - 1)} {alone[line - 1]}".strip() if line - 1 in alone else ""

    return {
        (kind.name, ast.unparse(field.target)): after.get(field.end_lineno or 0)
        or above(field.lineno)
        for kind in ast.parse(source).body
        if isinstance(kind, ast.ClassDef)
        for field in kind.body
        if isinstance(field, ast.AnnAssign)
    }

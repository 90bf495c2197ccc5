"""The OpenAPI document."""

import json
from functools import cache
from typing import Any, get_args

import msgspec

from fairlane._http.descriptions import Schema, described
from fairlane._http.handlers import VERSION
from fairlane._http.route import Route
from fairlane.schemas.error_replies import ErrorReply
from fairlane.schemas.events import Event
from fairlane.schemas.limits import MAX_REQUEST_EVENTS

_SCHEMAS = "#/components/schemas/"


@cache
def document(routes: tuple[Route, ...]) -> dict[str, Any]:
    events = get_args(Event)
    replies = [route.reply for route in routes if not isinstance(route.reply, str)]
    bodies = [route.arguments for route in routes if route.method == "POST"]
    kinds = list(dict.fromkeys([ErrorReply, *replies, *bodies, *events]))
    references, schemas = described(kinds, _SCHEMAS, _for_generators)
    named = dict(zip(kinds, references, strict=True))
    schemas["EventsRequest"]["properties"]["events"] |= {
        "items": {"oneOf": [named[kind] for kind in events]},
        "maxItems": MAX_REQUEST_EVENTS,
    }

    def refer(kind: Any) -> dict[str, Any]:
        return {"application/json": {"schema": _open(named[kind])}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        reply = {route.reply: {}} if isinstance(route.reply, str) else refer(route.reply)
        roles = dict.fromkeys([route.token, "admin", *["customer"] * route.customers])
        operation = {
            "operationId": route.name,
            "summary": route.summary,
            "tags": [route.role or "any"],
            "security": [*({"token": [role]} for role in roles), {}] if route.token else [],
            "parameters": _parameters(route),
            "responses": {
                str(route.status): {"description": "Done", "content": reply},
                "default": {"description": "An error", "content": refer(ErrorReply)},
            },
        }
        if route.method == "POST":
            operation["requestBody"] = {"required": True, "content": refer(route.arguments)}
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Fairlane",
            "version": VERSION,
            "description": "A call's tag is the role of `fairlane serve` that answers it.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _for_generators(struct: type[msgspec.Struct], schema: Schema) -> None:
    """Type generators take a field that has a `default` as one that is always there.

    Where it may be left out, the default moves one level down, which means the same to a validator.
    """
    config = struct.__struct_config__
    optional = config.omit_defaults or config.forbid_unknown_fields  # only requests forbid them
    for name, field in schema["properties"].items():
        if optional and "default" in field:
            default, description = field.pop("default"), field.pop("description", None)
            *others, last = field.get("anyOf", [field])
            field = {"anyOf": [*others, last | {"default": default}]}
            if description:
                shown = "" if default is None else f" By default, {json.dumps(default)}."
                field["description"] = description + shown
        schema["properties"][name] = _open(field)


def _open(schema: Schema) -> Schema:
    """They also take an object that lists no properties as one that has none."""
    if schema.get("type") == "object":
        inner = schema.get("additionalProperties")
        return schema | {"additionalProperties": _open(inner) if inner else True}
    return schema


def _parameters(route: Route) -> list[dict[str, Any]]:
    in_path = route.path.partition("{")[2].rstrip("}")
    fields: dict[str, Any] = (
        {in_path: {"type": "string", "description": f"The {in_path}."}} if in_path else {}
    )
    required = [in_path]
    if route.method == "GET" and route.arguments:
        (schema,) = msgspec.json.schema_components([route.arguments])[1].values()
        fields |= schema["properties"]
        required += schema["required"]
    return [
        {
            "name": name,
            "in": "path" if name == in_path else "query",
            "required": name in required,
            "description": schema.pop("description"),
            "schema": schema,
        }
        for name, schema in fields.items()
    ]

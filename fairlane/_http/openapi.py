"""The OpenAPI document."""

import json
from functools import cache
from typing import Any

import msgspec

from fairlane._http.handlers import VERSION
from fairlane._http.route import Route
from fairlane.schemas.error_replies import ErrorReply
from fairlane.schemas.event_json import json_schema
from fairlane.schemas.limits import MAX_REQUEST_EVENTS

_SCHEMAS = "#/components/schemas/"


@cache
def document(routes: tuple[Route, ...]) -> dict[str, Any]:
    event = json.loads(json.dumps(json_schema()).replace("#/$defs/", _SCHEMAS))
    schemas: dict[str, Any] = {}

    def refer(kind: Any) -> dict[str, Any]:
        (schema,), found = msgspec.json.schema_components([kind], ref_template=_SCHEMAS + "{name}")
        schemas.update(found)
        return {"application/json": {"schema": schema}}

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
    schemas["EventsRequest"]["properties"]["events"] |= {
        "items": {"oneOf": event["oneOf"]},
        "maxItems": MAX_REQUEST_EVENTS,
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Fairlane",
            "version": VERSION,
            "description": "A call's tag is the role of `fairlane serve` that answers it.",
        },
        "paths": paths,
        "components": {
            "schemas": schemas | event["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(route: Route) -> list[dict[str, Any]]:
    in_path = route.path.partition("{")[2].rstrip("}")
    fields: dict[str, Any] = {in_path: {"type": "string"}} if in_path else {}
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
            "schema": schema,
        }
        for name, schema in fields.items()
    ]

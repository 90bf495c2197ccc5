"""Every route. The server and the OpenAPI document are both made from this table."""

from dataclasses import replace
from functools import partial
from typing import Any

from fairlane._http import handlers
from fairlane._http.access import Caller
from fairlane._http.descriptions import event_schema
from fairlane._http.handlers import Context
from fairlane._http.openapi import document
from fairlane._http.results import read_results
from fairlane._http.route import Handler, Route
from fairlane._http.waiters import WAIT
from fairlane._operations import Operations
from fairlane._operations.definition import Operation, definition_of, operations_of
from fairlane.schemas.assignments import AssignmentsReply, AssignmentsRequest, FullAccountsReply
from fairlane.schemas.leases import LeaseReply, LeaseRequest, ResultReply, ResultRequest, Waiting

# A lease request is only names, and those cost many times their size once decoded.
_MAX_LEASE_REQUEST_BYTES = 4 << 20


async def _event_schema(context: Context, _: None) -> dict[str, Any]:
    return event_schema()


async def _openapi(context: Context, _: None) -> dict[str, Any]:
    return document(ROUTES)


async def _caller(context: Context, _: None) -> Caller:
    return Caller(sorted(context.caller))


def _route(call: Operation, handler: Handler | None = None) -> Route:
    return Route(
        call.id,
        call.method,
        call.path,
        call.summary.rstrip("."),
        handler or partial(handlers.operate, call.name),
        call.reply,
        call.arguments,
        role="admin",
        token="read" if call.method == "GET" else "admin",
        customers=call.customers,
        operation=call,
    )


_OPERATOR = {call.name: _route(call) for call in operations_of(Operations)}
_OPERATOR["explain"] = _route(definition_of(Operations.explain).taking(WAIT), handlers.explain)

# All that `--metrics` serves.
PROBES = (
    Route("health", "GET", "/healthz", "The process is alive", handlers.health, handlers.Health),
    Route("metrics", "GET", "/metrics", "Prometheus metrics", handlers.scrape, "text/plain"),
)

ROUTES = (
    Route(
        "publish",
        "POST",
        "/v1/events",
        "Publish events. A 5xx may be partly published, and carries the ids for a safe retry",
        handlers.publish,
        handlers.EventsReply,
        handlers.EventsRequest,
        role="admin",
        token="publish",
        customers=True,
        status=202,
        listed="events",
    ),
    Route(
        "assign",
        "POST",
        "/v1/assignments",
        "Look up accounts' shards, assigning those that are new",
        handlers.assign,
        AssignmentsReply,
        AssignmentsRequest,
        role="metadata",
        token="publish",
        listed="accounts",
    ),
    Route(
        "full",
        "GET",
        "/v1/full",
        "The accounts that have reached their `max_queued`, and the full mailboxes",
        handlers.full_accounts,
        FullAccountsReply,
        role="metadata",
        token="publish",
    ),
    Route(
        "lease",
        "POST",
        "/v1/leases",
        "Lease items, waiting up to `wait` seconds for the first",
        handlers.lease,
        LeaseReply,
        LeaseRequest,
        role="dequeue",
        token="execute",
        max_bytes=_MAX_LEASE_REQUEST_BYTES,
    ),
    Route(
        "waiting",
        "POST",
        "/v1/waiting",
        "How much work this service has for a lease request. Only other services need it",
        handlers.waiting,
        Waiting,
        LeaseRequest,
        role="dequeue",
        token="execute",
        max_bytes=_MAX_LEASE_REQUEST_BYTES,
    ),
    Route(
        "report",
        "POST",
        "/v1/results",
        "End or extend leases. Repeating a result is harmless",
        handlers.settle,
        ResultReply,
        ResultRequest,
        role="dequeue",
        token="execute",
        read=read_results,
    ),
    *_OPERATOR.values(),
    replace(_OPERATOR["account"], name="account_by_path", path="/v1/accounts/{account}"),
    Route(
        "activity",
        "GET",
        "/v1/activity",
        "This process's running totals",
        handlers.activity,
        handlers.Activity,
        role="admin",
        token="read",
    ),
    Route(
        "caller",
        "GET",
        "/v1/caller",
        "The roles of the caller's token",
        _caller,
        Caller,
        role="admin",
        token="read",
    ),
    Route("dashboard", "GET", "/", "The dashboard", handlers.static, "text/html", role="admin"),
    Route("asset", "GET", "/static/{file}", "Its files", handlers.static, "*/*", role="admin"),
    *PROBES,
    Route(
        "readiness",
        "GET",
        "/readyz",
        "Whether it can serve; 503 with the same body if not",
        handlers.readiness,
        handlers.Readiness,
    ),
    Route("event_schema", "GET", "/v1/schema", "An event's JSON Schema", _event_schema, dict),
    Route("openapi", "GET", "/openapi.json", "This document", _openapi, dict),
)

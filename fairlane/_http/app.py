"""What happens around every handler: access, arguments, errors and headers."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from aiohttp import web

from fairlane._http import customers
from fairlane._http.access import Access
from fairlane._http.bodies import SMALL_BYTES, BodyReader, TooLarge, decode_body
from fairlane._http.connections import Connections
from fairlane._http.handlers import Context, Parts, Threads, json_response
from fairlane._http.route import Route
from fairlane._http.tokens import Customer, Unauthenticated
from fairlane._operations.definition import Operation
from fairlane.schemas.error_replies import ErrorReply
from fairlane.schemas.errors import (
    Denied,
    FairlaneError,
    InvalidInput,
    NotFound,
    QueueFull,
    Refused,
    Unavailable,
)

logger = logging.getLogger("fairlane.http")


class _WrongMethod(FairlaneError):
    code = "method_not_allowed"


class _Internal(FairlaneError):
    code = "internal"


_STATUSES = (
    (TooLarge, 413),
    (InvalidInput, 400),
    (Unauthenticated, 401),
    (Denied, 403),
    (NotFound, 404),
    (_WrongMethod, 405),
    (QueueFull, 429),
    (Refused, 409),
    (Unavailable, 503),
    (FairlaneError, 500),
)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
    "Server": "fairlane",
}


class _Endpoint:
    def __init__(
        self,
        route: Route,
        parts: Parts,
        access: Access,
        connections: Connections,
        crowd: customers.Crowd,
    ) -> None:
        self._route = route
        self._parts = parts
        self._access = access
        self._connections = connections
        self._bodies = BodyReader(route.max_bytes)
        self._threads = Threads()
        # Apart from the application's own calls, so that pages never hold those up.
        self._crowd = crowd
        self._customer_bodies = BodyReader(customers.MAX_BODY_BYTES)
        self._customer_threads = Threads()

    async def answer(self, request: web.Request) -> web.StreamResponse:
        cors = self._access.cors_headers(request) if self._route.customers else {}
        if cors and request.method == "OPTIONS":
            return web.Response(status=204, headers=cors)
        try:
            response = await self._handle(request)
        except FairlaneError as error:
            response = _error_response(error)
            if response.status == 405:
                response.headers["Allow"] = self._route.method
        except Exception:
            logger.exception("%s %s failed", self._route.method, self._route.path)
            response = _error_response(_Internal("the service failed; its log has the cause"))
        self._parts.metrics.requests[self._route.path, response.status] += 1
        response.headers.update(cors)
        return response

    async def close(self, _: web.Application) -> None:
        await asyncio.to_thread(self._threads.close)
        await asyncio.to_thread(self._customer_threads.close)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        route = self._route
        if request.method.replace("HEAD", "GET") != route.method:
            raise _WrongMethod(f"{route.path} takes {route.method}, not {request.method}")
        caller = self._access.admit(request, route.token)
        customer = caller if isinstance(caller, Customer) else None
        if customer and not route.customers:
            raise Denied("a customer's token cannot make this call")
        if route.role and route.role not in self._parts.roles:
            raise NotFound(f"{route.path} needs a service with `--role {route.role}`")
        async with AsyncExitStack() as held:
            if customer:
                held.enter_context(self._crowd.admitted(customer.account))
            self._connections.waiting(request)  # anew, for the body
            arguments = await self._arguments(request, held, customer)
            self._connections.serving(request)
            if isinstance(caller, Customer):
                with customers.plain_outages():
                    reply = await self._serve_customer(request, caller, arguments)
            else:
                context = Context(self._parts, request, caller, self._threads)
                reply = await route.handler(context, arguments)
        return (
            reply if isinstance(reply, web.StreamResponse) else json_response(reply, route.status)
        )

    async def _serve_customer(
        self, request: web.Request, customer: Customer, arguments: object
    ) -> object:
        threads, in_turn = self._customer_threads, partial(self._crowd.in_turn, customer.account)
        context = Context(self._parts, request, frozenset(), threads, customer)
        handle = partial(self._route.handler, context, arguments)
        check = partial(
            threads.run, partial(customers.refuse_erased, self._parts.backend, customer)
        )
        await in_turn(check)
        if self._route.method == "POST":
            return await handle()
        try:
            waits = getattr(arguments, "wait", 0)  # on the event loop, so it needs no turn
            return customers.for_customer(await (handle() if waits else in_turn(handle)))
        finally:
            await in_turn(check)  # again, since the name may have changed owners during the read

    async def _arguments(
        self, request: web.Request, held: AsyncExitStack, customer: Customer | None
    ) -> object:
        route = self._route
        if route.arguments is None:
            return None
        if route.operation and route.method == "GET":
            query = _query(request, route.operation)
            return route.operation.read(
                customers.own_account(customer, query) if customer else query
            )
        if request.query_string:
            raise InvalidInput(f"{route.path} takes a JSON body, and no query")
        body = await (self._customer_bodies if customer else self._bodies).read(request, held)
        read = route.read or partial(decode_body, kind=route.arguments, listed=route.listed)
        decode = partial(read, body)
        return decode() if len(body) <= SMALL_BYTES else await self._threads.run(decode)


def _query(request: web.Request, operation: Operation) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in (*request.query.items(), *request.match_info.items()):
        if name in operation.parameters and operation.parameters[name].repeats:
            values.setdefault(name, []).append(text)
        elif name in values:
            raise InvalidInput("a parameter is given twice")
        else:
            values[name] = text
    return values


def make_app(
    routes: Iterable[Route], parts: Parts, access: Access, connections: Connections
) -> web.Application:
    async def begin_reply(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)
        connections.waiting(request, replying=True)

    app, crowd = web.Application(), customers.Crowd()
    for route in routes:
        endpoint = _Endpoint(route, parts, access, connections, crowd)
        app.router.add_route("*", route.path.replace("}", r":[\s\S]+}"), endpoint.answer)
        app.on_cleanup.append(endpoint.close)
    app.router.add_route("*", r"/{path:[\s\S]*}", _no_route)
    app.on_response_prepare.append(begin_reply)
    return app


async def _no_route(request: web.Request) -> web.Response:
    return _error_response(NotFound("no such route; a service lists its own at /openapi.json"))


def _error_response(error: FairlaneError) -> web.Response:
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    response = json_response(ErrorReply.of(error), status)
    if status == 429:
        response.headers["Retry-After"] = "1"
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response

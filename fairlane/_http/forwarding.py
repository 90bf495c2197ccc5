"""Takes lease requests and results to the owners of their databases, here or one hop away."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from fairlane._http.peers import Peer, Peers, Sender
from fairlane.dequeue.following import Following
from fairlane.dequeue.polling import SHORT_SECONDS, Poller
from fairlane.dequeue.scheduler.tokens import parse_token
from fairlane.dequeue.service import Delivery, DequeueService
from fairlane.dequeue.spreading import Splitter
from fairlane.fdb_layer.owners import TERM_MS
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import (
    RETRY,
    Lease,
    LeaseReply,
    LeaseRequest,
    Result,
    ResultReply,
    ResultRequest,
    ResultStatus,
    Waiting,
)

T = TypeVar("T")

Route = Peer | None  # None is this service

_RETRY_SECONDS = 0.1
_SURVEY_SECONDS = 0.5  # the longest that one owner's silence delays a request to the others
_HOLD_SECONDS = TERM_MS / 1000 + 1  # results wait here for the successor of an owner that has ended


class Forwarder:
    def __init__(self, service: DequeueService) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._poller = Poller(service)
        self._peers = Peers(service.backend.config.server)
        self._splitter = Splitter[Route]()
        self._shards = service.backend.config.shards()
        self._routes: dict[str, Route] = {}  # of the databases that have an owner
        self._remote = False  # whether any of those is another service
        self._changed: asyncio.Future[None] = self._loop.create_future()  # set when they change
        self._background: set[asyncio.Task[Any]] = set()
        self._closed = False
        service.crew.on_change = self._review_soon
        self._review()

    async def lease(self, request: LeaseRequest, sender: Sender) -> list[Lease]:
        if self._is_passed_on(sender):
            return (await self._poller.lease(request)).leases
        until = self._loop.time() + request.wait
        while True:
            routes = self._routes_of(request)
            if routes == [None]:
                leases = (await self._poller.lease(request)).leases
            elif len(routes) == 1:
                leases = await self._lease({routes[0]: request}, sender)
            else:
                leases = await self._spread(routes, request, sender)
            if leases or self._closed:
                return leases
            if (left := until - self._loop.time()) < SHORT_SECONDS / 10:
                break
            request = replace(request, wait=left)
            if left < SHORT_SECONDS:  # such a request is not held open
                await asyncio.sleep(left)
        for trouble in filter(None, map(self._peers.trouble, filter(None, routes))):
            raise Unavailable(trouble)
        return []

    async def waiting(self, request: LeaseRequest, sender: Sender) -> Waiting:
        self._is_passed_on(sender)
        return await self._poller.waiting(request)

    async def settle(self, results: Sequence[Result], sender: Sender) -> list[ResultStatus]:
        if self._is_passed_on(sender):
            return await self._poller.settle(results)
        following = Following(results, self._service.owners)
        while following.results:
            following.take(await self._settle_all(following.results, sender))
        return following.statuses

    async def _settle_all(self, results: Sequence[Result], sender: Sender) -> list[ResultStatus]:
        if not self._remote:
            return await self._poller.settle(results)
        places: dict[str, list[int]] = defaultdict(list)
        for place, result in enumerate(results):
            token = parse_token(result.token)
            places[token[0] if token else ""].append(place)
        statuses = [RETRY] * len(results)

        async def settle(database: str, own: list[int]) -> None:
            answers = await self._settle(database, [results[place] for place in own], sender)
            for place, status in zip(own, answers, strict=True):
                statuses[place] = status

        await asyncio.gather(*(settle(*each) for each in places.items()))
        return statuses

    def undelivered(self, leases: Iterable[Lease], sender: Sender) -> None:
        """Take back leases whose reply is known not to have arrived."""
        own, others = [], []
        for lease in leases:
            token = parse_token(lease.token)
            if token and self._routes.get(token[0]):
                others.append(Result(lease.token, "release", held=0))
            else:
                own.append(lease)
        self._service.undelivered(Delivery(own))
        if others:
            self._start(self.settle(others, Sender(sender.token)))

    def end_polls(self) -> None:
        """Results are still taken."""
        self._closed = True
        self._poller.close()
        self._announce()

    async def close(self) -> None:
        if self._background:
            await asyncio.wait(self._background, timeout=1)
        for task in list(self._background):
            task.cancel()
        await self._peers.close()

    def _is_passed_on(self, sender: Sender) -> bool:
        if sender.meant_for not in (None, self._service.crew.process):
            raise Unavailable("another service than the owner answers at that address")
        return sender.meant_for is not None

    def _routes_of(self, request: LeaseRequest) -> list[Route]:
        if self._closed or not self._remote:
            return [None]
        shards = self._service.filter_of(request).shards
        databases = self._routes if shards is None else {self._shards[each] for each in shards}
        return list({route: None for x, route in self._routes.items() if x in databases}) or [None]

    async def _spread(
        self, routes: list[Route], request: LeaseRequest, sender: Sender
    ) -> list[Lease]:
        """It asks who has work first, since polls of several owners might all bring leases."""
        now, changed = replace(request, wait=0), self._changed
        asked = {x: self._start(self._waiting(x, now, sender)) for x in routes}
        await asyncio.wait(asked.values(), timeout=_SURVEY_SECONDS)
        found = {route: task.result() for route, task in asked.items() if not task.cancel()}
        parts = self._splitter.split(self._service.filter_of(request), request.max, found)
        if not parts and request.wait >= SHORT_SECONDS:
            polls = [self._start(self._waiting(route, request, sender)) for route in routes]
            try:
                await _first(*polls, changed)
            finally:
                for poll in polls:
                    poll.cancel()
            return []
        shares = {route: replace(now, max=part) for route, part in parts.items() if part}
        leases = await self._lease(shares, sender)
        try:
            # What an owner could not use goes to the others. They may also have news to read.
            for route in parts or found:
                if (left := request.max - len(leases)) and not changed.done():
                    leases += await self._lease({route: replace(now, max=left)}, sender)
        except asyncio.CancelledError:
            self.undelivered(leases, sender)
            raise
        if not leases and request.wait:
            await asyncio.sleep(SHORT_SECONDS / 5)  # an owner may have offered more than it had
        return leases

    async def _waiting(self, route: Route, request: LeaseRequest, sender: Sender) -> Waiting:
        if route is None:
            return await self._poller.waiting(request)
        call = self._peers.call(route, "/v1/waiting", request, Waiting, sender.token, request.wait)
        if (waiting := await call) is None:
            await asyncio.sleep(min(request.wait, _RETRY_SECONDS))
        return waiting or Waiting()

    async def _lease(self, requests: dict[Route, LeaseRequest], sender: Sender) -> list[Lease]:
        """It stops waiting when a database changes owner, since the old one may be frozen."""
        tasks = [self._start(self._lease_at(*each, sender)) for each in requests.items()]
        changed, leases = self._changed, []
        try:
            for task in tasks:
                await _first(task, changed)
        except asyncio.CancelledError:
            for task, request in zip(tasks, requests.values(), strict=True):
                task.add_done_callback(partial(self._take_back, sender))
                if request.wait:  # hanging up tells the owner
                    task.cancel()
            raise
        for task in tasks:
            if task.done():
                leases += task.result()
            else:
                task.add_done_callback(partial(self._take_back, sender))
        return leases

    async def _lease_at(self, route: Route, request: LeaseRequest, sender: Sender) -> list[Lease]:
        if route is None:
            return (await self._poller.lease(request)).leases
        call = self._peers.call(
            route, "/v1/leases", request, LeaseReply, sender.token, request.wait
        )
        if (reply := await call) and reply.leases:
            return reply.leases
        if reply is None or request.wait >= SHORT_SECONDS:  # it may be stopping
            await asyncio.sleep(min(request.wait, _RETRY_SECONDS / (1 if reply is None else 10)))
        return []

    def _take_back(self, sender: Sender, task: asyncio.Task[list[Lease]]) -> None:
        if not task.cancelled():
            self.undelivered(task.result(), sender)

    async def _settle(
        self, database: str, results: list[Result], sender: Sender
    ) -> list[ResultStatus]:
        until = self._loop.time() + _HOLD_SECONDS
        while route := self._routes.get(database):
            body = ResultRequest(results)
            task = self._start(
                self._peers.call(route, "/v1/results", body, ResultReply, sender.token)
            )
            while not task.done() and self._routes.get(database) == route:
                await _first(task, self._changed)
            if not task.cancel() and (reply := task.result()):
                return reply.results
            if self._closed or self._loop.time() > until or self._peers.trouble(route):
                return [RETRY] * len(results)
            if self._routes.get(database) == route:
                await asyncio.wait([self._changed], timeout=_RETRY_SECONDS)
        return await self._poller.settle(results)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._background.add(task := self._loop.create_task(work))
        task.add_done_callback(self._background.discard)
        return task

    def _review_soon(self) -> None:
        with suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self._review)

    def _review(self) -> None:
        own = self._service.crew.process
        routes = {
            name: None if holder.process == own else Peer(holder.process, holder.address)
            for name, owner in self._service.owners.items()
            if (holder := owner.holder) and holder.serves
        }
        if routes != self._routes:
            self._routes, self._remote = routes, any(routes.values())
            self._peers.keep_only(set(routes.values()))
            self._announce()
            if self._remote:
                self._poller.interrupt()

    def _announce(self) -> None:
        self._changed.set_result(None)
        self._changed = self._loop.create_future()


async def _first(*futures: asyncio.Future[Any]) -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)

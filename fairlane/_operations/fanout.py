"""Runs one query on several databases, and waits only once for one that is down."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.meta import Status, read_status, require_ready
from fairlane.fdb_layer.topology import Mismatch
from fairlane.processors.backend import Backend
from fairlane.schemas.errors import NotFound, Refused, Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.routes import Assignment

T = TypeVar("T")

_PROBE_SECONDS = 1.5
_MAX_VISITS = 3


class Side(NamedTuple, Generic[T]):
    home: Home | None
    found: T

    @property
    def holds(self) -> bool:
        return self.home is not None and not self.home.vacated


class Location(NamedTuple, Generic[T]):
    at: Assignment | None  # None if no database that answered knows the account
    sides: dict[str, Side[T]]
    missing: list[str]  # databases that have some of it, or may have, and did not answer


class Fanout:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.errors: dict[str, str] = {}
        self.statuses: dict[str, Status] = {}
        self.answered: set[str] = set()
        self.mismatched: set[str] = set()  # those that the configuration does not fit

    def each(
        self, work: Callable[[Database], T], names: Iterable[str] | None = None
    ) -> dict[str, T]:
        """The answers of the databases that give one. The others are noted in `errors`."""
        answers = {}
        for name in self.backend.databases if names is None else names:
            try:
                if name not in self.errors:
                    answers[name] = work(self._probe(name))
            except (Unavailable, Refused) as error:
                self.errors[name] = str(error)
                if isinstance(error, Mismatch):
                    self.answered.add(name)
                    self.mismatched.add(name)
        return answers

    def _probe(self, name: str) -> Database:
        database = self.backend.databases.get(name)
        if database is None:
            raise Unavailable(f"database `{name}` is not in the configuration")
        if name not in self.statuses:
            read = partial(read_status, database=name)
            status = database.engine.read(read, timeout=_PROBE_SECONDS)
            self.answered.add(name)
            self.statuses[name] = status or database.engine.read(
                partial(require_ready, database=name)
            )
        return database

    def follow(self, account: str, work: Callable[[UnitOfWork], T]) -> Location[T]:
        """Do `work` wherever the account has a part.

        A move's destination is read after its source, so nothing slips between the two reads.
        """
        at = self._assignment(account)

        def read(unit: UnitOfWork) -> Side[T]:
            return Side(unit.account(layout.account_id(account)).home, work(unit))

        todo = [at.database] if at else list(self.backend.databases)
        named = {at.database} if at else set()
        sides: dict[str, Side[T]] = {}
        visits: Counter[str] = Counter()
        while todo:
            name = todo.pop(0)
            visits[name] += 1
            sides |= self.each(lambda database: database.view(read), [name])
            if name not in sides or (home := sides[name].home) is None:
                continue
            latest = at is None or home.at.epoch >= at.epoch
            at = home.at if latest else at
            other = home.source if home.state == "incoming" else home.at.database
            if other and other != name:
                named |= {other} if latest else set()
                if visits[other] < (_MAX_VISITS if latest and home.departed else 1):
                    todo = [*(each for each in todo if each != other), other]
        missing = [name for name in self.errors if name in named or at is None]
        return Location(at, sides, missing)

    def _assignment(self, account: str) -> Assignment | None:
        """None if the metadata cannot be asked."""
        backend = self.backend
        name = backend.config.metadata_database
        found = self.each(
            lambda _: backend.directory.find([account]) if self.statuses[name].directory else None,
            [name],
        ).get(name)
        if found == {}:
            raise unknown_account(account)
        return found[account] if found else None

    def unavailable(self, missing: list[str]) -> Unavailable:
        return Unavailable(
            "; ".join(f"database `{name}` is needed: {self.errors[name]}" for name in missing)
        )


def unknown_account(account: str) -> NotFound:
    return NotFound(f"unknown account `{account}`; an account exists from its first event")

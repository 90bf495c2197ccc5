"""A database, and the transactions in which any process may change homes and hand work over."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import TypeVar

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.account_names import follow_home
from fairlane.fdb_layer.arrivals import Arrival, write_arrivals
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Engine, Row, Transaction
from fairlane.fdb_layer.homes import NONCE_BYTES, Residence, Settled, SettledHomes, next_version
from fairlane.fdb_layer.meta import check_format, read_cursors
from fairlane.fdb_layer.outbox import Outbox
from fairlane.fdb_layer.settings import fields_in, scope_span
from fairlane.fdb_layer.shard_totals import ShardTotals, add_to_shard
from fairlane.fdb_layer.stored_defaults import DefaultsCache
from fairlane.runtime.clock import Clock
from fairlane.schemas.config import Config
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Homed, pack

T = TypeVar("T")

# Runs first in each attempt, to give the engine hints.
Opening = Callable[[Transaction], object]

_PAGE_ROWS = 2_000


@dataclass(frozen=True)
class Database:
    name: str
    engine: Engine
    config: Config
    clock: Clock
    rng: Random
    settled: SettledHomes = field(default_factory=SettledHomes, compare=False)
    defaults: DefaultsCache = field(default_factory=DefaultsCache, compare=False)

    def change(
        self,
        work: Callable[["UnitOfWork"], T],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        *,
        opening: Opening = bool,
    ) -> T:
        """Run `work`, and then write the arrivals and outcomes that it has gathered."""

        def attempt(tx: Transaction) -> tuple[T, UnitOfWork]:
            unit = UnitOfWork(self, tx)
            result = work(unit)
            unit.flush()
            return result, unit

        result, unit = self.transact(attempt, timeout, opening=opening)
        unit.committed()
        return result

    def transact(
        self,
        work: Callable[[Transaction], T],
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        *,
        opening: Opening = bool,
    ) -> T:
        """Every write but a round's goes through here, so that none lands in a newer format."""

        def attempt(tx: Transaction) -> T:
            opening(tx)
            check_format(tx.get(layout.FORMAT), self.name)
            return work(tx)

        return self.engine.transact(attempt, timeout=timeout)

    def view(
        self, work: Callable[["UnitOfWork"], T], timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self.engine.read(lambda tx: work(UnitOfWork(self, tx)), timeout=timeout)


class UnitOfWork:
    """One attempt at a transaction that is not the owner's. It reads each account's home once."""

    def __init__(self, database: Database, tx: Transaction) -> None:
        self.database = database
        self.tx = tx
        self.now_ms = database.clock.now_ms()
        self.window_ms = database.config.dedupe_window.ms
        self.accounts: dict[bytes, Residence] = {}
        self.outbox = Outbox()
        self.arrivals: list[Arrival] = []
        self._noticed: dict[bytes, None] = {}
        self._settled: Settled | None = None

    @cached_property
    def defaults(self) -> DefaultsTable:
        return self.database.defaults.at(self.tx.get(layout.DEFAULTS_VERSION) or b"", self.tx)

    def settled_homes(self) -> Settled:
        """What `SettledHomes` knows. The commit fails if any of that changes meanwhile."""
        if (version := self.tx.get(layout.HOMES_VERSION)) is None:
            self._revise_homes(bytes(layout.ACCOUNT_BYTES))
            return {}
        self._settled = self.database.settled.at(version)
        return self._settled

    def load_accounts(self, ids: Iterable[bytes]) -> None:
        wanted = [node for node in dict.fromkeys(ids) if node not in self.accounts]
        pages = self.tx.scan_many(list(map(scope_span, wanted)), snapshot=True)
        for node, rows in zip(wanted, pages, strict=True):
            self.accounts[node] = account = Residence(node, fields_in(node, rows))
            self.tx.conflict(account.prefix + layout.INFO)  # not the fields that the owner writes

    def account(self, node: bytes) -> Residence:
        if node not in self.accounts:
            self.load_accounts([node])
        return self.accounts[node]

    def notify(self, account: bytes) -> None:
        """Have processors and the owner read the account's home again."""
        self._noticed[account] = None

    def set_home(self, home: Home) -> Home:
        account, tx = self.account(layout.account_id(home.account)), self.tx
        old, home = account.home, account.allowed_home(home)
        if home == old:
            return home
        account.home = home = replace(home, version=old.version + 1 if old else home.version)
        tx.set(account.prefix + layout.INFO, pack(home))
        follow_home(tx, old, home)
        for each, change in ((old, -1), (home, 1)):
            if each and not each.departed:
                add_to_shard(tx, each.at.shard, ShardTotals(accounts=change))
        if home.unsettled:
            tx.set(layout.UNSETTLED + account.id, b"")
        elif old and old.unsettled:
            tx.clear(layout.UNSETTLED + account.id)
            tx.clear(layout.TRANSFERS + account.id)
        if old and old.state != "gone" and home.state == "gone":
            for space in layout.spaces_to_clear(layout.Owner.ACCOUNT):
                tx.clear_range(space + account.id, layout.end_of(space + account.id))
        if old and old.state == "owner":
            self._revise_homes(account.id)
        if home.unsettled or old:
            self.notify(account.id)
            tx.add(layout.MOVE_SIGNAL, 1)
        returned = old is not None and old.since != home.since
        self.outbox.add(Homed(home, read_cursors(tx) if returned else None))
        return home

    def set_erased(self, account: Residence, stamp: bytes) -> None:
        account.erased = stamp
        self.tx.set(account.prefix + layout.ERASED, stamp)
        self.tx.set(layout.ERASED_USAGE + account.id + self.database.rng.randbytes(8), b"")
        self.tx.abort_readers(account.prefix + layout.INFO)
        self._revise_homes(account.id)
        self.notify(account.id)

    def flush(self) -> None:
        """Nothing may change afterwards."""
        nonce = layout.time(self.now_ms) + self.database.rng.randbytes(8)
        for account in self._noticed:
            self.tx.set(layout.NOTICES + account + nonce, b"")
        if self.arrivals or self._noticed:
            # Even an empty one, so that whoever waits for the arrivals waits for the notices too.
            write_arrivals(self.tx, self.arrivals or [Arrival()], nonce)
        self.outbox.write(self.tx, nonce)

    def committed(self) -> None:
        if self._settled is not None:
            self._settled |= {
                account.id: (home.at.shard, account.erased)
                for account in self.accounts.values()
                if (home := account.home) and home.state == "owner" and not account.being_erased
            }

    def _revise_homes(self, account: bytes) -> None:
        old, nonce = self.tx.get(layout.HOMES_VERSION), self.database.rng.randbytes(NONCE_BYTES)
        self.tx.set(layout.HOMES_VERSION, next_version(old or b"", account, nonce))
        self._settled = None


def all_rows(database: Database, prefix: bytes, page: int = _PAGE_ROWS) -> Iterator[list[Row]]:
    """Pages of the rows under a prefix, each read in a transaction of its own."""
    span = layout.under(prefix, page)
    while rows := database.engine.read(lambda tx: tx.scan(span, snapshot=True)):  # noqa: B023
        yield rows
        if len(rows) < page:
            return
        span = layout.under(prefix, page, layout.after(rows[-1][0]))

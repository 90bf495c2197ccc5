"""A database, and the unit of work that caches scopes within one of its transactions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from random import Random
from typing import TypeVar

from msgspec.structs import replace

from fairlane.fdb_layer import layout, shard_totals, work_signal
from fairlane.fdb_layer.engines.seam import DEFAULT_TIMEOUT_SECONDS, Engine, Row, Span, Transaction
from fairlane.fdb_layer.groups.tally import Tally
from fairlane.fdb_layer.inbox import revisions
from fairlane.fdb_layer.inbox.rows import Inbox, SharedGrants
from fairlane.fdb_layer.inbox.terms import TermsCache
from fairlane.fdb_layer.meta import check_format, read_cursors
from fairlane.fdb_layer.queue import backlog_watch, notices
from fairlane.fdb_layer.queue.account import Account
from fairlane.fdb_layer.queue.front import read_fronts
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.item_queue import SCOPE_ROWS
from fairlane.fdb_layer.queue.key_queue import KeyQueue
from fairlane.fdb_layer.queue.outbox import Outbox
from fairlane.fdb_layer.queue.scope import Scope
from fairlane.fdb_layer.queue.total_limits import TotalLimits
from fairlane.fdb_layer.stored_defaults import DefaultsCache
from fairlane.fdb_layer.sweep_index import SweepIndex
from fairlane.fdb_layer.timers import PAUSE_END, PURGE_PAGE, RESUME, Timers
from fairlane.fdb_layer.wait_index import WaitIndex
from fairlane.runtime.clock import Clock
from fairlane.schemas.config import Config
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Homed, Rules, pack
from fairlane.schemas.records import FunctionName, Record, Skip
from fairlane.schemas.settings import PURGED_WITHIN, Configured

T = TypeVar("T")

_PAGE_ROWS = 2_000
_VERSIONS = Span(layout.FORMAT, layout.after(layout.DEFAULTS_VERSION), 2)


@dataclass(frozen=True)
class Database:
    name: str
    engine: Engine
    config: Config
    clock: Clock
    rng: Random
    terms: TermsCache = field(default_factory=TermsCache, compare=False)
    defaults: DefaultsCache = field(default_factory=DefaultsCache, compare=False)
    skips: Counter[str] = field(default_factory=Counter, compare=False)  # by this process
    leases: Counter[str] = field(default_factory=Counter, compare=False)  # that it has ended

    def change(
        self, work: Callable[["UnitOfWork"], T], timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        """Run `work`, then refresh the pointers and counters of all that it touched."""

        def attempt(tx: Transaction) -> tuple[T, UnitOfWork]:
            # Not a snapshot read, so nothing is decided on defaults that have changed meanwhile.
            versions = dict(tx.scan(_VERSIONS))
            check_format(versions.get(layout.FORMAT), self.name)
            unit = UnitOfWork(self, tx)
            unit.defaults = self.defaults.at(versions.get(layout.DEFAULTS_VERSION, b""), tx)
            result = work(unit)
            unit.flush()
            return result, unit

        result, unit = self.engine.transact(attempt, timeout=timeout)
        self.terms.update(unit.learned)
        self.skips.update(unit.skips)
        self.leases.update(ended=unit.leases_ended, spent_ms=unit.spent_ms)
        return result

    def transact(
        self, work: Callable[[Transaction], T], timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        """Every write goes through here or `change`, so that none lands in a newer format."""

        def attempt(tx: Transaction) -> T:
            check_format(tx.get(layout.FORMAT), self.name)
            return work(tx)

        return self.engine.transact(attempt, timeout=timeout)

    def view(
        self, work: Callable[["UnitOfWork"], T], timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> T:
        return self.engine.read(lambda tx: work(UnitOfWork(self, tx)), timeout=timeout)


class UnitOfWork:
    """One attempt at a transaction. Loads are pipelined, and each scope is read once."""

    def __init__(self, database: Database, tx: Transaction) -> None:
        self.database = database
        self.tx = tx
        self.now_ms = database.clock.now_ms()
        self.window_ms = database.config.dedupe_window.ms
        self.accounts: dict[bytes, Account] = {}
        self.functions: dict[bytes, Function] = {}
        self.outbox = Outbox()
        self.sweep_index = SweepIndex(self.window_ms)
        self.wait_index = WaitIndex()
        self.timers = Timers(tx, self.now_ms)
        self.groups = Tally(tx, self.now_ms, self.window_ms)
        self.inbox = Inbox(tx)
        self.shared_grants = SharedGrants(tx)
        self.total_limits = TotalLimits(tx, self.now_ms)
        self.learned = TermsCache()  # true only if this attempt commits
        self.freed: set[bytes] = set()  # limited accounts that have had a slot back
        self.skips: list[str] = []  # the reason for each item that it has skipped
        self.leases_ended = self.spent_ms = 0
        self.wake_scanners = False
        self._notices = 0
        self._revised: dict[bytes, None] = {}

    @cached_property
    def defaults(self) -> DefaultsTable:
        return self.database.defaults.at(self.tx.get(layout.DEFAULTS_VERSION) or b"", self.tx)

    def use_defaults(self, defaults: DefaultsTable) -> None:
        """Once this transaction has changed them."""
        self.defaults = defaults
        for account in self.accounts.values():
            account.use_defaults(defaults)
        for function in self.functions.values():
            function.use_defaults()

    def notify(self, notice: int) -> None:
        self._notices |= notice

    def load(
        self, accounts: Iterable[bytes], fronts: Mapping[bytes, int], also: Sequence[Span] = ()
    ) -> list[list[Row]]:
        """Load accounts and functions, and return the rows of `also`, in one round trip."""
        owners = (node[: layout.ACCOUNT_BYTES] for node in fronts)
        wanted = {node: 0 for node in (*accounts, *owners) if node not in self.accounts}
        wanted |= {node: front for node, front in fronts.items() if node not in self.functions}
        spans = [
            layout.under(layout.scope_prefix(node), SCOPE_ROWS + wanted[node]) for node in wanted
        ]
        results = self.tx.scan_many([*spans, *also], snapshot=True)
        for node, span, rows in zip(wanted, spans, results, strict=False):
            scope: Scope
            if len(node) == layout.ACCOUNT_BYTES:
                self.accounts[node] = scope = Account(
                    self.tx, self.now_ms, node, rows, self.defaults
                )
            else:
                account = self.accounts[node[: layout.ACCOUNT_BYTES]]
                self.functions[node] = scope = Function(account, node, rows, span.limit)
            scope.guard()
        return results[len(spans) :]

    def load_accounts(self, ids: Iterable[bytes]) -> None:
        self.load(ids, {})

    def account(self, node: bytes) -> Account:
        if node not in self.accounts:
            self.load_accounts([node])
        return self.accounts[node]

    def load_functions(self, fronts: Mapping[bytes, int]) -> None:
        """Load functions, each with at least the given number of its first items."""
        self.load((), fronts)

    def function(self, node: bytes) -> Function:
        if node not in self.functions:
            self.load_functions({node: 0})
        return self.functions[node]

    def named(self, name: FunctionName) -> Function:
        """A function of an account that lives here, created if it is new."""
        function = self.function(layout.function_id(name))
        if not function.exists:
            function.create(name)
            self.sweep_index.add(function.prefix, self.now_ms)  # it may never get a record
        return function

    def load_key_queues(self, fronts: Mapping[bytes, int]) -> None:
        """Load key queues of functions that are loaded."""
        owners = {node: self.functions[node[: layout.FUNCTION_BYTES]] for node in fronts}
        wanted = [node for node in fronts if node not in owners[node].key_queues]
        spans = [
            layout.under(layout.scope_prefix(node), SCOPE_ROWS + fronts[node]) for node in wanted
        ]
        results = self.tx.scan_many(spans, snapshot=True)
        for node, span, rows in zip(wanted, spans, results, strict=True):
            owners[node].key_queues[node] = key_queue = KeyQueue(
                self.tx, self.now_ms, node, rows, span.limit
            )
            key_queue.function = owners[node].settings
            if owners[node].info.tailored:
                key_queue.guard()
        ranked = (
            (owners[node].key_queues[node].front(priority), 1)
            for node in wanted
            if owners[node].info.priorities
            for priority in owners[node].fronts
        )
        read_fronts(self.tx, ranked)

    def assume_key_queue(self, function: Function, node: bytes) -> None:
        """Stand in for a key queue that has no limit, and of which only the count changes."""
        if node not in function.key_queues:
            function.key_queues[node] = key_queue = KeyQueue(
                self.tx, self.now_ms, node, [], SCOPE_ROWS
            )
            key_queue.function = function.settings

    def key_queue(self, node: bytes) -> KeyQueue:
        key_queues = self.functions[node[: layout.FUNCTION_BYTES]].key_queues
        if node not in key_queues:
            self.load_key_queues({node: 0})
        return key_queues[node]

    def environment(self, node: bytes) -> Scope:
        rows = self.tx.scan(layout.under(layout.scope_prefix(node), SCOPE_ROWS))
        return Scope(self.tx, self.now_ms, node, rows)

    def scope(self, node: bytes) -> Scope:
        """Of any level. A key's function must be loaded."""
        loaders: dict[int, Callable[[bytes], Scope]] = {
            layout.ACCOUNT_BYTES: self.account,
            layout.ENVIRONMENT_BYTES: self.environment,
            layout.FUNCTION_BYTES: self.function,
            layout.KEY_QUEUE_BYTES: self.key_queue,
        }
        return loaders[len(node)](node)

    def adopt(self, rules: Rules) -> None:
        """Merge rules into any scope. A key's function must be loaded; a function must exist."""
        node = rules.id
        self.revise(node[: layout.ACCOUNT_BYTES])
        scope = self.scope(node)
        was_paused = scope.settings.paused
        if rules.configured and (purged := rules.configured.purges()[0]) > scope.purged:
            self._note_purge(node, purged)
        if len(node) == layout.KEY_QUEUE_BYTES:
            key_queue = self.key_queue(node)
            key_queue.adopt(rules)
            function = self.functions[node[: layout.FUNCTION_BYTES]]
            if rules.configured and not function.info.tailored:
                function.update(tailored=True)
            key_queue.stale = True
        elif len(node) == layout.FUNCTION_BYTES:
            scope.adopt(rules)
        elif scope.rules() != rules:
            weight = scope.settings.weight
            scope.adopt(rules)
            reweighed = scope.settings.weight != weight
            self._notices |= notices.reconfigured(node) if reweighed else notices.freed(node)
        if was_paused and (scope.inherited.settings.paused or not scope.settings.paused):
            self.timers.set(RESUME, self.now_ms, node)
        for end_ms in scope.timed_pauses().values():
            self.timers.set(PAUSE_END, end_ms, node)
        if len(node) >= layout.FUNCTION_BYTES:
            function = self.functions[node[: layout.FUNCTION_BYTES]]
            if function.holds_back and not function.info.unfiled:
                function.update(unfiled=True)
        if len(node) > layout.ACCOUNT_BYTES and not (
            scope.configured and scope.configured.values()
        ):
            self.sweep_index.add(scope.prefix, self.now_ms)

    def _note_purge(self, node: bytes, stamp: bytes) -> None:
        account = self.account(node[: layout.ACCOUNT_BYTES])
        within = Configured(account.known_home.account, {PURGED_WITHIN: (stamp, None)})
        account.adopt(Rules(account.id, within))
        account.environment_purges.clear()
        if not account.known_home.departed:
            self.start_clearing(node)

    def start_clearing(self, node: bytes) -> None:
        """Have the scope's purged items removed, by `queue/purging.py`."""
        self.tx.set(layout.PURGES + node, b"")
        self.timers.set(PURGE_PAGE, self.now_ms, node)

    def count_skip(self, marker: Record) -> None:
        """Count an item that has just ended, if a skip ended it."""
        if isinstance(end := marker.end, Skip):
            self.skips.append(end.reason)

    def revise(self, account: bytes) -> None:
        """Say that the account's home, settings or list of functions is no longer as it was."""
        self._revised[account] = None

    def set_home(self, home: Home) -> Home:
        account = self.account(layout.account_id(home.account))
        old, home = account.home, account.allowed_home(home)
        if home == old:
            return home
        account.home = home = replace(home, version=old.version + 1 if old else home.version)
        self.tx.set(account.prefix + layout.INFO, pack(home))
        if old is None or old.at.shard != home.at.shard:
            account.use_defaults(self.defaults)
            for function in self.functions.values() if old else ():
                function.use_defaults()
        if home.unsettled:
            self.tx.set(layout.UNSETTLED + account.id, b"")
        elif old and old.unsettled:
            self.tx.clear(layout.UNSETTLED + account.id)
            self.tx.clear(layout.TRANSFERS + account.id)
        if old and old.copies_markers and not home.copies_markers:
            prefix = layout.NEW_MARKERS + account.id
            self.tx.clear_range(prefix, layout.end_of(prefix))
        if old and home.departed and not old.departed:  # its new database does the clearing
            self.tx.clear_range(
                layout.PURGES + account.id, layout.end_of(layout.PURGES + account.id)
            )
        if old and old.state != "gone" and home.state == "gone":
            for space in layout.spaces_to_clear(layout.Owner.ACCOUNT):
                self.tx.clear_range(space + account.id, layout.end_of(space + account.id))
        if home.unsettled or old:
            self.revise(account.id)
            self.tx.add(layout.MOVE_SIGNAL, 1)
            self._notices |= notices.freed(account.id)
        returned = old is not None and old.since != home.since
        self.outbox.add(Homed(home, read_cursors(self.tx) if returned else None))
        return home

    def flush(self) -> None:
        """Write what has been gathered. Nothing may change afterwards."""
        nonce = self.database.rng.randbytes(8)
        stale = []
        for function in self.functions.values():
            for key_queue in function.key_queues.values():
                if key_queue.stale:
                    self.wait_index.add_new_items(key_queue)
                    key_queue.refresh(nonce)
                    function.stale = True
                    if not function.info.keyed:
                        function.update(keyed=True)
                key_queue.flush()
            if function.stale:
                self.wait_index.add_new_items(function)
                stale.append(function)
        spans = {each.id: each.first_children(1) if each.serves_keys else [] for each in stale}
        firsts = iter(self.tx.scan_many(list(chain(*spans.values())), snapshot=True))
        for function in stale:
            function.refresh([row for _ in spans[function.id] for row in next(firsts)], nonce)
            self.wake_scanners |= function.pointer is not None
        for function in self.functions.values():
            function.flush()
            if function.released and function.account.concurrency is not None:
                self.freed.add(function.account.id)
        for account in self.accounts.values():
            account.flush()
            backlog_watch.follow(account, account.id in self._revised)
            self.leases_ended += account.ended
            self.spent_ms += account.spent_ms
        shard_totals.record_changes(self.tx, self.accounts.values(), self.shared_grants)
        self.inbox.flush()
        self.total_limits.flush()
        self.wake_scanners |= bool(self.total_limits.ended)  # another service may have the next
        self.shared_grants.flush()
        if self._revised:
            revisions.revise(self.tx, list(self._revised), self.database.rng)
        for group in {node[:1] for node in self.freed}:
            self._notices |= notices.freed(group)
        if self._notices:
            self.tx.add(layout.NOTICES, self._notices, notices.WIDTH)
        if self._notices or self.wake_scanners:
            work_signal.send(self.tx, nonce)
        self.groups.flush(self.timers, self.sweep_index)
        self.sweep_index.write(self.tx, nonce)
        self.wait_index.write(self.tx, nonce)
        self.outbox.write(self.tx, layout.time(self.now_ms) + nonce)


def all_rows(database: Database, prefix: bytes, page: int = _PAGE_ROWS) -> Iterator[list[Row]]:
    """Pages of the rows under a prefix, each read in a transaction of its own."""
    span = layout.under(prefix, page)
    while rows := database.engine.read(lambda tx: tx.scan(span, snapshot=True)):  # noqa: B023
        yield rows
        if len(rows) < page:
            return
        span = layout.under(prefix, page, layout.after(rows[-1][0]))

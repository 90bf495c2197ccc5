"""What a database's owner has in memory, and how a scope is read into it when first needed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from random import Random
from weakref import finalize

from fairlane.dequeue.scheduler.earlier_ends import EarlierEnds
from fairlane.dequeue.scheduler.exclusives import LastEnds
from fairlane.dequeue.scheduler.function_reads import FunctionReads
from fairlane.dequeue.scheduler.groups.tally import Tally
from fairlane.dequeue.scheduler.limits import Scope, Total
from fairlane.dequeue.scheduler.ordering import Ordering
from fairlane.dequeue.scheduler.queues import Entry, Line, Queue, add_queue, new_entry
from fairlane.dequeue.scheduler.scopes import Account, AsideLease, Function, Running, dismantle
from fairlane.dequeue.scheduler.shares.charges import Charge
from fairlane.dequeue.scheduler.unsure import Unsure
from fairlane.dequeue.scheduler.usage import Book
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import Fault
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.outbox import Outbox
from fairlane.fdb_layer.queues import Info, key_pointers, line_span
from fairlane.fdb_layer.records import decode_copy
from fairlane.fdb_layer.rosters import Roster
from fairlane.fdb_layer.search.shelves import Catalog
from fairlane.fdb_layer.settings import SCOPE_ROWS, fields_in, scope_span
from fairlane.fdb_layer.sweep_index import SweepIndex
from fairlane.fdb_layer.timers import Timers
from fairlane.fdb_layer.wait_index import WaitIndex
from fairlane.schemas.config import Config
from fairlane.schemas.defaults import NO_DEFAULTS, TierFunction
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName, Record, Skip
from fairlane.schemas.routes import Assignment
from fairlane.schemas.stamps import STAMP_BYTES

FAR_MS = 600_000  # an item that is not due within this keeps nothing in memory

_ALL_ROWS = 1 << 30
_HOME_ASIDE = pack(Home("", "replaying", Assignment("", "", 0), 0))


class State:
    """Memory is ahead of the database only within a round. If that fails, it is all thrown away.

    Invariants: the items that run or are not filed are all in memory, with their functions and
    queues. A function or queue that is in memory is never read again.
    """

    def __init__(self, database: str, config: Config, rng: Random) -> None:
        self.database = database
        self.config = config
        self.rng = rng
        self.window_ms = config.dedupe_window.ms
        self.defaults = NO_DEFAULTS
        self.accounts: dict[bytes, Account] = {}
        finalize(self, dismantle, self.accounts).atexit = False
        self.functions: dict[bytes, Function] = {}
        self.totals: dict[TierFunction, Total] = {}
        self.running: Counter[TierFunction] = Counter()
        self.pending: dict[Roster, int] = {}  # each with its time, the oldest first
        self.unfiled = self.unfiled_bytes = 0
        self.grants: dict[bytes, Roster] = {}
        self.expiries: list[tuple[int, bytes]] = []  # a heap of grants
        self.wakes: list[tuple[int, bytes]] = []  # a heap of scopes
        self.most_wakes = 0
        self.unread: dict[bytes, bytes] = {}  # by shard's prefix, as `Function.unread`
        self.full: dict[bytes, int] = {}  # see `max_queued.py`
        self.unsure = Unsure()
        self.ordering = Ordering()
        self.last_ends = LastEnds()
        self.earlier_ends = EarlierEnds()
        self.aside: dict[bytes, Fault] = {}  # by account; see `aside.py`
        self.leases_aside: dict[bytes, AsideLease] = {}  # by identity
        self.resuming: bytes | None = None
        self.cancelling: set[bytes] = set()  # groups whose cancel has not reached every member
        # Work that later rounds go on with.
        self.away: dict[Account, int | None] = {}  # see `moves.py`
        self.revoking: dict[Running, None] = {}
        self.reviews: dict[Function, bytes] = {}  # where each one's pass over its keys goes on
        self.full_review: bytes | None = None
        self.crowded: dict[Function, None] = {}  # they have too many keys in memory
        self.dozing: dict[bytes, int] = {}  # functions, since each filed an item that is far off
        self.headroom = self.excess = 0  # of memory; see `evicting.py`
        self.next_account = b""  # this and the next two: see `finding.py`
        self.overflowing: dict[bytes, tuple[bytes, bool]] = {}
        self.rotated_ms = 0
        self.purging: dict[bytes, list[bytes]] = {}  # by scope, identities in memory to look at
        self.filing_rests_until_ms = self.packing_rests_until_ms = 0
        self.loaded_ms = self.tidied_ms = 0
        self.outbox_name = b""  # of the last round's rows
        self.book = Book()
        self.catalog = Catalog(self.window_ms)
        # What may have become able or unable to start an item; see `readiness.py`.
        self.touched_queues: dict[Queue, None] = {}
        self.touched_functions: dict[Function, None] = {}
        self.touched_accounts: dict[Account, None] = {}
        self.touched_wholly: set[Account] = set()  # with all their functions
        self.unoffered: list[tuple[Account, bytes]] = []  # see `Account.unloaded`
        # How long each lease lasted, apart for those that were cut short; see `Charges.end`.
        self.ended: dict[tuple[Charge, bool], list[float]] = defaultdict(list)

    def begin(self, tx: Transaction, now_ms: int) -> None:
        """A round, or a report's look at the database."""
        self.tx = tx
        self.now_ms = now_ms
        self.unsure.begin_round()
        self.outbox = Outbox()
        self.sweep_index = SweepIndex(self.window_ms)
        self.wait_index = WaitIndex()
        self.timers = Timers(tx, now_ms)
        self.groups = Tally(tx, now_ms, self.window_ms)
        self.new: list[Entry] = []
        self.run_reads = 0  # of workflows' signals and children, which lead to few writes
        self.new_queues = 0  # how many it has brought into memory
        self.rosters: dict[Roster, None] = {}  # those that have changed
        self.backlogs: dict[Function, list[int]] = {}  # the change in filed and in dead items
        self.far_off: dict[Queue, None] = {}  # it has filed an item there that is not due for long
        self.unfiled_from: dict[Queue, None] = {}
        self.exclusive: dict[Queue, None] = {}  # whose list of exclusive items may have changed
        self.recounted: dict[Account, None] = {}
        self.leases_ended = self.spent_ms = self.expired = self.missed_ticks = 0
        self.skips: list[str] = []  # the reason for each item that it has skipped
        self.waits: list[float] = []  # in seconds, of each item that it has leased
        self.used_up: list[tuple[Scope, int, float]] = []  # limits, starts and a job's length
        self.deaths: list[tuple[FunctionName, str]] = []  # by expiry

    def count_skip(self, marker: Record) -> None:
        """Count an item that has just ended, if a skip ended it."""
        if isinstance(end := marker.end, Skip):
            self.skips.append(end.reason)

    def account(self, node: bytes) -> Account:
        if node not in self.accounts:
            self.load_accounts([node])
        return self.accounts[node]

    def function(self, node: bytes) -> Function:
        if node not in self.functions:
            self.load_functions([node])
        return self.functions[node]

    def named(self, name: FunctionName) -> Function:
        """Created if it is new."""
        function = self.function(layout.function_id(name))
        if not function.exists:
            function.exists, function.info = True, Info(name)
            function.update(self.tx)
            function.inherit(self.defaults)
            self.tx.set(layout.NAMES + function.id, pack(name))
            # It may stay empty. If it does not, its first marker will keep it for as long.
            self.sweep_index.add(layout.FUNCTIONS + function.id, self.now_ms + self.window_ms)
        return function

    def queue(self, function: Function, node: bytes) -> Queue:
        if (queue := function.queues.get(node)) is None:
            if node != function.id and function.info.keyed:
                self.load_queues([node])
                return function.queues[node]
            queue = add_queue(function, node)
            self.new_queues += 1
        return queue

    def scope(self, node: bytes) -> Scope:
        """Of any level. A key's function must exist."""
        if len(node) == layout.KEY_QUEUE_BYTES:
            self.touched_queues[
                queue := self.queue(self.function(node[: layout.FUNCTION_BYTES]), node)
            ] = None
            return queue
        if len(node) == layout.FUNCTION_BYTES:
            return self.function(node)
        account = self.account(node[: layout.ACCOUNT_BYTES])
        if len(node) == layout.ACCOUNT_BYTES:
            return account
        return account.environments.setdefault(node, Scope(id=node))

    def total(self, function: Function) -> Total | None:
        """None too if its account has left, since its new tier's totals are another owner's."""
        if self.defaults.totals and function.account.known_home.at.database == self.database:
            return self.total_named(function.total)
        return None

    def total_named(self, name: TierFunction) -> Total | None:
        limits = self.defaults.totals.get(name)
        if limits is None:
            return None
        if (total := self.totals.get(name)) is None:
            node = layout.total_id(*name)
            total = Total(id=node, name=name, running=self.running[name])
            total.read(fields_in(node, self.tx.scan(scope_span(node))))
            total.concurrency, total.throttle = limits.total_concurrency, limits.total_throttle
            total.follow_clock(self.now_ms)
            self.totals[name] = total
        return total

    def count_running(self, name: TierFunction, change: int) -> None:
        self.running[name] += change
        if total := self.totals.get(name):
            total.running += change

    def load_accounts(self, nodes: Iterable[bytes]) -> None:
        self._load(nodes, [])

    def load_functions(self, nodes: Iterable[bytes]) -> None:
        """With their accounts, in one round trip."""
        if wanted := list(dict.fromkeys(filterfalse(self.functions.__contains__, nodes))):
            self._load((node[: layout.ACCOUNT_BYTES] for node in wanted), wanted)

    def load_queues(self, nodes: Iterable[bytes]) -> None:
        """Of functions that are loaded. It reads only the keys of those that have stored any."""
        wanted = {
            node: function
            for node in nodes
            if len(node) == layout.KEY_QUEUE_BYTES
            and node not in (function := self.functions[node[: layout.FUNCTION_BYTES]]).queues
            and function.exists
            and function.info.keyed
        }
        if not wanted:
            return
        pages = self.tx.scan_many(list(map(scope_span, wanted)))
        self.new_queues += len(wanted)
        cut = []
        for (node, function), rows in zip(wanted.items(), pages, strict=True):
            queue = add_queue(function, node, fields_in(node, rows))
            cut += self._take_first_rows(queue, rows)
        self.read_lines(cut)

    def read_lines(self, wanted: Sequence[tuple[Queue, int, int]]) -> None:
        """Read so many more items of each queue's line of that priority."""
        spans = [
            line_span(queue.id, priority, queue.lines[priority].more or b"", count + 1)
            for queue, priority, count in wanted
        ]
        pages = self.tx.scan_many(spans) if spans else []
        for (queue, priority, count), rows in zip(wanted, pages, strict=True):
            line = queue.lines[priority]
            line.depth, line.more = count, _position(rows[count][0]) if len(rows) > count else None
            for _, value in rows[:count]:
                self.take_filed(queue, value)
            if line.more is None and not line.entries:
                del queue.lines[priority]
            self.touched_queues[queue] = None

    def take_filed(self, queue: Queue, value: bytes) -> None:
        """Bring a row of a queue into memory, unless it is there."""
        copy, function = decode_copy(value), queue.function
        identity = function.id + layout.digest(copy.record.id)
        if identity not in function.waiting:
            entry = function.waiting[identity] = new_entry(identity, copy.record, copy.data)
            entry.filed = True
            self.headroom -= 2
            queue.add(entry)

    def _load(self, account_ids: Iterable[bytes], function_ids: list[bytes]) -> None:
        accounts = list({node: None for node in account_ids if node not in self.accounts})
        spans = [scope_span(node) for node in accounts]
        spans += [layout.under(layout.ENVIRONMENTS + node, _ALL_ROWS) for node in accounts]
        reads = FunctionReads(self.accounts, function_ids)
        pages = self.tx.scan_many(spans + reads.spans) if spans or reads.spans else []
        for node, rows, environments in zip(accounts, pages, pages[len(accounts) :], strict=False):
            self._add_account(node, rows, environments)
        stored = reads.finish(self.tx, pages[len(spans) :])
        cut, keyed = [], []
        self.headroom -= 2 * len(function_ids)
        for node in function_ids:
            account, rows = self.accounts[node[: layout.ACCOUNT_BYTES]], stored.get(node, [])
            function = Function(id=node, account=account, seen_ms=self.now_ms)
            if rows:
                function.read(fields_in(node, rows)).inherit(self.defaults)
            self.functions[node] = account.functions[node] = function
            if account.unloaded.pop(node, None) or function.filed:
                self.touched_functions[function] = None
            if function.filed:
                cut += self._take_first_rows(self.queue(function, node), rows)
                keyed += [
                    (function, x) for x in (0, *function.info.priorities) if function.info.keyed
                ]
        self.read_lines(cut)
        firsts = (
            self.tx.scan_many([key_pointers(x.id, y, b"", 1) for x, y in keyed]) if keyed else []
        )
        for (function, priority), rows in zip(keyed, firsts, strict=True):
            if rows:
                function.unread[priority] = key_position(rows[0][0])

    def _add_account(self, node: bytes, rows: list[Row], environments: list[Row]) -> None:
        if node in self.aside:
            rows, environments = [(layout.ACCOUNTS + node + layout.INFO, _HOME_ASIDE)], []
        account = self.accounts[node] = Account(id=node, seen_ms=self.now_ms)
        account.read(fields_in(node, rows))
        account.inherit(self.defaults)
        for key, value in environments:
            if key.endswith(layout.SETTINGS):
                account.environments[key[1:-1]] = each = Scope(id=key[1:-1])
                each.configure(value)
                each.resolve()
        if account.packing:
            self.away[account] = None
        self.touched_accounts[account] = None

    def _take_first_rows(self, queue: Queue, rows: list[Row]) -> list[tuple[Queue, int, int]]:
        """Of those read with its fields. Returns the lines that the read may not have reached."""
        self.touched_queues[queue] = None
        items = [row for row in rows if len(row[0]) > len(queue.id) + 2]
        cut = items.pop()[0] if len(rows) == SCOPE_ROWS else None
        for key, value in items:
            if layout.time_at(_position(key), 0) > self.now_ms + FAR_MS:
                cut = key
                break
            self.take_filed(queue, value)
        if cut is None:
            return []
        priority = layout.priority_at(cut, len(queue.id) + 2)
        queue.lines.setdefault(priority, Line([])).more = _position(cut)
        later = [
            x for x in queue.function.info.priorities if layout.band(x) > layout.band(priority)
        ]
        queue.lines |= {each: Line([], b"") for each in later}
        return [(queue, each, 1) for each in later]


def _position(key: bytes) -> bytes:
    return key[-layout.TIME_BYTES - STAMP_BYTES :]


def key_position(pointer: bytes) -> bytes:
    """Of a key's pointer: its time, and then its key's digest."""
    return pointer[layout.FUNCTION_BYTES - layout.KEY_QUEUE_BYTES - layout.TIME_BYTES :]

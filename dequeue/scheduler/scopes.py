"""Accounts, their functions, and the items that run: what the owner has in memory of each."""

from functools import lru_cache
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from fairlane.dequeue.scheduler.limits import Scope
from fairlane.dequeue.scheduler.queues import Entry, Queue
from fairlane.dequeue.scheduler.shares.charges import Charge
from fairlane.dequeue.scheduler.unloaded import Unloaded, key_rules_of
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.homes import Housed, Residence
from fairlane.fdb_layer.queues import Info, decode_info
from fairlane.fdb_layer.rosters import Holder, Roster, Terms
from fairlane.fdb_layer.settings import Fields, decode_configured
from fairlane.schemas.defaults import DefaultsTable, TierFunction
from fairlane.schemas.events import LAST_MS
from fairlane.schemas.messages import pack

_FIRST_ESTIMATE_MS = 100.0


T = TypeVar("T")


@lru_cache(maxsize=1024, typed=True)
def shared(value: T) -> T:
    """One object for equal values that very many accounts have, to save memory."""
    return value


class Running(Struct, gc=False, eq=False):
    """A leased item. Its entry has the item as it was leased, and the record as it is now."""

    entry: Entry
    grant: Roster
    slot: int
    holder: Holder
    terms: Terms
    total: TierFunction  # where it counts until it ends, whatever moves meanwhile
    charge: Charge | None = None  # None if an earlier owner granted it
    # Of its key's share: how much of its time has been charged, and how much is still prepaid.
    charged_ms: int = 0
    ahead_ms: float = 0


class Account(Scope, Housed):
    __slots__ = (
        *("blocked", "booked", "environments", "erased", "filed", "functions", "home"),
        *("leases_awaited", "purged_within", "seen_ms", "stored_functions", "unfiled", "unloaded"),
    )

    def __init__(self, node: bytes, fields: Fields) -> None:
        self.purged_within = b""  # the stamp of the latest purge of it, or of any part of it
        super().__init__(node, fields)
        self.environments: dict[bytes, Scope] = {}  # those that have settings
        self.functions: dict[bytes, Function] = {}
        self.unloaded: dict[bytes, Unloaded] = {}
        self.stored_functions: int | None = None  # see `function_reads.py`
        self.unfiled = self.seen_ms = 0
        self.blocked = False  # as the share tree has it
        self.read_home(fields)

    def read_home(self, fields: Fields) -> None:
        """With the fields that a move changes."""
        residence = Residence(self.id, fields)
        home, self.erased = residence.home, residence.erased
        self.home = home and replace(home, at=shared(home.at))
        self.filed = layout.read_counters(fields.get(layout.BACKLOG), 1)[0]
        awaited = fields.get(layout.LEASES_AWAITED)
        self.leases_awaited = any(awaited) if awaited else None  # None until a move's first batch
        self.booked = shared(fields[layout.BOOKED].decode()) if layout.BOOKED in fields else None

    def configure(self, stored: bytes | None) -> None:
        self.stored = stored
        self.purged, self.purged_within = (
            decode_configured(stored).purges() if stored else (b"", b"")
        )

    def inherit(self, defaults: DefaultsTable) -> None:
        """From the tier that its home names."""
        self.inherited = defaults.inherited(self.shard)
        self.resolve()

    @property
    def shard(self) -> str:
        return self.home.at.shard if self.home else ""

    @property
    def away(self) -> bool:
        """Whether it does not live here, so that its rows are the mover's to take."""
        return self.home is None or self.home.departed

    @property
    def packing(self) -> bool:
        """Whether it has left or is about to, so that its items are filed at once."""
        return self.away or self.known_home.state == "preparing"

    @property
    def awaits_leases(self) -> bool:
        """Whether it is moving here, and some of its running items may not have arrived."""
        state = self.known_home.state
        if self.leases_awaited is None:
            return state == "incoming"
        return self.leases_awaited and state in ("incoming", "catching_up")

    @property
    def queued(self) -> int:
        return self.filed + self.unfiled

    def room(self, now_ms: int) -> int:
        home = self.home
        if home is None or (
            home.state != "owner"
            and (home.departed or home.state == "replaying" or self.awaits_leases)
        ):
            return 0
        return Scope.room(self, now_ms)


class Function(Scope):
    __slots__ = (
        *("account", "by_age", "by_share", "charged_ms", "clock", "dead", "estimate_ms"),
        *("exists", "filed", "info", "leases", "pointer", "queues", "ready", "seen_ms"),
        *("resting_until_ms", "total", "unfiled", "unread", "waiting"),
        *("newcomers", "newest_next"),
    )

    info: Info  # only if it exists
    total: TierFunction

    def __init__(self, account: Account, node: bytes, fields: Fields) -> None:
        super().__init__(node, fields)
        self.account = account
        self.exists = layout.INFO in fields
        if self.exists:
            self.info = decode_info(fields[layout.INFO])
        self.filed, self.dead = layout.read_counters(fields.get(layout.BACKLOG), 2)
        self.pointer = fields.get(layout.POINTER)
        self.unfiled = self.seen_ms = 0
        self.resting_until_ms = 0  # set while its items wait to be cleared by a purge
        self.waiting: dict[bytes, Entry] = {}  # those in memory, by identity
        self.leases: dict[bytes, Running] = {}
        self.queues: dict[bytes, Queue] = {}
        # By priority, where its keys' pointers that have not been read begin, if there are any.
        self.unread: dict[int, bytes] = {}
        # The queues that could start an item now, and their order; see `keys.py`.
        self.ready: dict[Queue, None] = {}
        self.by_share: list[tuple[int, float, int, int, Queue]] = []
        self.by_age: list[tuple[int, int, int, Queue]] = []
        self.newcomers: list[Queue] = []
        self.newest_next = False
        self.clock, self.estimate_ms, self.charged_ms = 0.0, _FIRST_ESTIMATE_MS, 0

    def inherit(self, defaults: DefaultsTable) -> None:
        """From its name, and from its account's tier."""
        if self.exists:
            shard, name = self.account.shard, self.info.name.function
            self.inherited, self.total = defaults.inherited(shard, name), _total(shard, name)
            self.resolve()

    def update(self, tx: Transaction, **changes: object) -> None:
        self.info = replace(self.info, **changes)
        tx.set(layout.FUNCTIONS + self.id + layout.INFO, pack(self.info))

    @property
    def queued(self) -> int:
        return self.filed + self.unfiled

    @property
    def environment(self) -> Scope | None:
        """None if it has no settings."""
        environments = self.account.environments
        return environments.get(self.id[: layout.ENVIRONMENT_BYTES]) if environments else None

    def room(self, now_ms: int) -> int:
        return 0 if now_ms < self.resting_until_ms else Scope.room(self, now_ms)

    def next_start_ms(self) -> int:
        return max(Scope.next_start_ms(self), self.resting_until_ms)

    @property
    def key_rules(self) -> bytes:
        return key_rules_of(self.settings)

    def unread_ms(self) -> int:
        """When the first of the keys that are not in memory is due."""
        if self.info.lacks_older and self.settings.ordered:
            return LAST_MS
        return min((layout.time_at(each, 0) for each in self.unread.values()), default=LAST_MS)


_total = lru_cache(maxsize=1 << 12)(TierFunction.on)

"""Accounts, their functions, and the items that run: what the owner has in memory of each."""

from functools import lru_cache
from typing import Self, TypeVar

from msgspec import Struct, field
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
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName

_FIRST_ESTIMATE_MS = 100.0
_NO_INFO, _NO_TOTAL = Info(FunctionName("", "", "")), TierFunction("", "")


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


class AsideLease(Struct, gc=False):
    """A lease of an account that is set aside."""

    grant: Roster
    total: TierFunction
    counted_until_ms: int = 0  # 0 while it takes no slot of that total


class Ranks(Struct, gc=False, eq=False):
    """The order of a function's queues that are ready."""

    by_share: list[tuple[int, float, int, int, Queue]] = []
    by_age: list[tuple[int, int, int, Queue]] = []
    newcomers: list[Queue] = []
    newest_next: bool = False


class Account(Scope, Housed, kw_only=True):
    home: Home | None = None
    erased: bytes = b""
    purged_within: bytes = b""  # the stamp of the latest purge of it, or of any part of it
    booked: str | None = None
    leases_awaited: bool | None = None  # None until a move's first batch
    environments: dict[bytes, Scope] = field(default_factory=dict)  # those that have settings
    functions: "dict[bytes, Function]" = field(default_factory=dict)
    unloaded: dict[bytes, Unloaded] = field(default_factory=dict)
    stored_functions: int | None = None  # see `function_reads.py`
    filed: int = 0
    unfiled: int = 0
    seen_ms: int = 0
    blocked: bool = False  # as the share tree has it

    def read(self, fields: Fields) -> Self:
        self.read_home(fields)
        return Scope.read(self, fields)

    def read_home(self, fields: Fields) -> None:
        """With the fields that a move changes."""
        residence = Residence(self.id, fields)
        home, self.erased = residence.home, residence.erased
        self.home = home and replace(home, at=shared(home.at))
        self.filed = layout.read_counters(fields.get(layout.BACKLOG), 1)[0]
        awaited = fields.get(layout.LEASES_AWAITED)
        self.leases_awaited = any(awaited) if awaited else None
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


class Function(Scope, kw_only=True):
    account: Account
    exists: bool = False
    info: Info = _NO_INFO  # these two only if it exists
    total: TierFunction = _NO_TOTAL
    pointer: bytes | None = None
    filed: int = 0
    unfiled: int = 0
    dead: int = 0
    seen_ms: int = 0
    resting_until_ms: int = 0  # set while its items wait to be cleared by a purge
    waiting: dict[bytes, Entry] = field(default_factory=dict)  # those in memory, by identity
    leases: dict[bytes, Running] = field(default_factory=dict)
    queues: dict[bytes, Queue] = field(default_factory=dict)
    # By priority, where its keys' pointers that have not been read begin, if there are any.
    unread: dict[int, bytes] = field(default_factory=dict)
    # The queues that could start an item now, and their order if they are several; see `keys.py`.
    ready: dict[Queue, None] = field(default_factory=dict)
    ranks: Ranks | None = None
    clock: float = 0.0
    estimate_ms: float = _FIRST_ESTIMATE_MS
    charged_ms: int = 0

    def read(self, fields: Fields) -> Self:
        if layout.INFO in fields:
            self.exists, self.info = True, decode_info(fields[layout.INFO])
        if layout.BACKLOG in fields:
            self.filed, self.dead = layout.read_counters(fields[layout.BACKLOG], 2)
        self.pointer = fields.get(layout.POINTER)
        return Scope.read(self, fields)

    def dismantle(self) -> None:
        """Its queues refer to it."""
        self.queues, self.ready, self.ranks = {}, {}, None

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


def dismantle(accounts: dict[bytes, Account]) -> None:
    for account in accounts.values():
        for function in account.functions.values():
            function.dismantle()
        account.functions = {}

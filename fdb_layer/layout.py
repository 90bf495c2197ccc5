"""Every key, in format version 3. Names appear as digests, and times as six bytes of milliseconds.

Ids nest, so that one prefix covers an account, a function or a key queue in any space:

    account = 12 bytes    environment = account + 6    function = environment + 8
    key queue = function + 12

Only pointers name a shard, which is why a move within a database copies nothing.
"""

from enum import Enum, auto
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from fairlane.fdb_layer.engines.seam import Span
from fairlane.schemas.limits import MAX_PRIORITY
from fairlane.schemas.records import FunctionName

FORMAT_VERSION = 3

ACCOUNT_BYTES = 12
ENVIRONMENT_BYTES = 18
FUNCTION_BYTES = 26
KEY_QUEUE_BYTES = 38
IDENTITY_BYTES = 38  # a function, and the digest of an item's id
TOTAL_BYTES = 16
SCHEDULE_BYTES = 38
TIME_BYTES = 6


class Owner(Enum):
    """What the rows of a key space belong to."""

    DATABASE = auto()  # they stay when an account leaves
    ACCOUNT = auto()  # the key goes on with an account's id
    FUNCTION = auto()  # the key goes on with a function's id, and so with its account's too


class Space(NamedTuple):
    prefix: bytes
    owner: Owner
    # Whether the rows outlast their owner's departure, because something else removes them.
    kept: bool


SPACES: dict[bytes, Space] = {}


def _space(prefix: bytes, owner: Owner, *, kept: bool = False) -> bytes:
    if prefix in SPACES:
        raise ValueError(f"two key spaces have the prefix {prefix!r}")
    SPACES[prefix] = Space(prefix, owner, kept)
    return prefix


# The table of key spaces. Each comment gives the rest of the key, and then the value.

# Scopes: id + field, as listed below. An account's home stays, to say where the account went.
ACCOUNTS = _space(b"a", Owner.ACCOUNT, kept=True)
ENVIRONMENTS = _space(b"e", Owner.ACCOUNT, kept=True)
FUNCTIONS = _space(b"f", Owner.FUNCTION)  # a function's own queue has the items with no key
KEY_QUEUES = _space(b"k", Owner.FUNCTION)

NAMES = _space(b"n", Owner.FUNCTION)  # function -> FunctionName
RECORDS = _space(b"i", Owner.FUNCTION)  # identity -> Copy, with a small payload
DEAD = _space(b"d", Owner.FUNCTION)  # function + time of death + stamp -> Copy
PAYLOADS = _space(b"p", Owner.FUNCTION)  # function + stamp + chunk -> part of a large payload
KEY_POINTERS = _space(b"c", Owner.FUNCTION)  # function + band + time + key's digest -> nothing
ORDER = _space(b"o", Owner.FUNCTION)  # key queue + stamp -> band + due, unless the stamp's time
NEW_MARKERS = _space(b"y", Owner.FUNCTION)  # as RECORDS, for markers written since a move began
ORDER_WAITS = _space(b"x", Owner.FUNCTION)  # function -> OrderWait
MOVED_LEASES = _space(b"V", Owner.FUNCTION)  # identity -> MovedLease, until a move has sent it
SCHEDULES = _space(b"C", Owner.FUNCTION)  # function + 12 bytes of its id -> ScheduleState
PAUSED_SCHEDULES = _space(b"P", Owner.FUNCTION)  # the same -> its due time; it has no timer
MAILBOXES = _space(b"b", Owner.FUNCTION)  # a run's identity + field; see `journals.py`
FULL_MAILBOXES = _space(b"B", Owner.FUNCTION)  # a run's identity -> FullMailbox
HELD = _space(b"h", Owner.FUNCTION, kept=True)  # function + stamp + chunk -> part of a HeldEvent

ASSIGNMENTS = _space(b"z", Owner.ACCOUNT, kept=True)  # account -> name, Assignment; metadata only
UNSETTLED = _space(b"v", Owner.ACCOUNT, kept=True)  # account -> is it filed; in a move or replay
FULL = _space(b"N", Owner.ACCOUNT)  # account -> its name, and the `max_queued` that it has reached
TRANSFERS = _space(b"w", Owner.ACCOUNT, kept=True)  # account -> Transfer: its move from here
LAST_BATCH = _space(b"t", Owner.ACCOUNT, kept=True)  # account -> the last move batch taken in
SWEEP_LATER = _space(b"M", Owner.ACCOUNT, kept=True)  # account, then as SWEEP_INDEX: set aside
PURGES = _space(b"Q", Owner.ACCOUNT, kept=True)  # any scope -> the next key to clear of its purge
ERASURES = _space(b"U", Owner.ACCOUNT, kept=True)  # account -> Erasure: how far its removal is
CHANGES = _space(b"l", Owner.ACCOUNT)  # account + stamp -> HeldEvent; see `replay/changes.py`
ASIDE = _space(b"L", Owner.ACCOUNT)  # account -> Fault; see `aside.py`
KEPT = _space(b"O", Owner.ACCOUNT)  # account + kind + name + chunk -> its result or its arrival
GROUPS = _space(b"J", Owner.ACCOUNT)  # account + group's digest + field; see `groups.py`
WAITERS = _space(b"K", Owner.ACCOUNT)  # account + kind + item, then a waiter; see `waiters.py`
INCOMPLETE = _space(b"F", Owner.ACCOUNT)  # account + group's digest -> nothing; it lacks members

POINTERS = _space(b"s", Owner.DATABASE)  # shard + \0 + time + function -> FunctionName
CURSORS = _space(b"R", Owner.DATABASE)  # partition id -> Cursor
ARRIVALS = _space(b"1", Owner.DATABASE)  # sequence + nonce + number + chunk -> part of an Arrival
NOTICES = _space(b"2", Owner.DATABASE)  # account + nonce -> nothing; its home has changed
PENDING = _space(b"3", Owner.DATABASE)  # roster id + field: waiting items that are not filed
LEASES = _space(b"4", Owner.DATABASE)  # grant id + field: running items
COUNTERS = _space(b"q", Owner.DATABASE)  # a word -> a row of counters
SHARD_TOTALS = _space(b"S", Owner.DATABASE)  # shard -> counters; see `shard_totals.py`
OUTBOX = _space(b"u", Owner.DATABASE)  # time + nonce + number -> a record for `outcomes`
SWEEP_INDEX = _space(b"m", Owner.DATABASE)  # time + nonce + number -> keys that may expire by then
ACCOUNT_NAMES = _space(b"0", Owner.DATABASE)  # as `account_names.py` sorts it -> its name
LISTED = _space(b"5", Owner.DATABASE)  # number -> a round's entries for SHELVES
SHELVES = _space(b"6", Owner.DATABASE)  # the index of items by time; see `search/shelves.py`
RUNS = _space(b"7", Owner.DATABASE)  # number -> the runs that a round has ended; see `usage/`
TALLIES = _space(b"8", Owner.DATABASE)  # a byte of accounts' ids + number -> their latest usage
LEDGER = _space(b"9", Owner.DATABASE)  # day + function + field -> usage by the hour
ERASED_USAGE = _space(b"T", Owner.DATABASE)  # account + nonce -> nothing; its usage has yet to go
WAITS = _space(b"A", Owner.DATABASE)  # time + nonce + number -> queues; see `wait_index.py`
POLLS = _space(b"X", Owner.DATABASE)  # digest of an executor and its filter -> activity.Poll
REPORTS = _space(b"Y", Owner.DATABASE)  # process -> activity.Report
HISTORY = _space(b"Z", Owner.DATABASE)  # time -> Sample
TIMERS = _space(b"W", Owner.DATABASE)  # kind + due + subject -> nothing; see `timers.py`
RECEIPTS = _space(b"r", Owner.DATABASE)  # hour + identity + receipt -> nothing; see `receipts.py`
HORIZONS = _space(b"H", Owner.DATABASE)  # the last snapshot, or a database -> what may still act
ENDED_MOVES = _space(b"E", Owner.DATABASE)  # time + account -> nothing; see `moves/history.py`
REPLAYS = _space(b"j", Owner.DATABASE)  # source database -> how far an unfinished replay has read

DEFAULTS = _space(b"D", Owner.DATABASE)  # tier and function -> Default
TOTAL_LIMITS = _space(b"G", Owner.DATABASE)  # tier and function + field: a total limit's scope
TOPOLOGY = _space(b"I", Owner.DATABASE)  # one row: Topology, its name and the tiers
GENERAL = _space(b"!", Owner.DATABASE)  # a word -> one of the rows below

FORMAT = GENERAL + b"format"  # the version, as decimal text
DEFAULTS_VERSION = FORMAT + b"+defaults"  # random bytes, new with each change of the defaults
REVIEWED = GENERAL + b"reviewed"  # the tiers' `max_queued` that FULL allows for
MIGRATION = GENERAL + b"upgrade"  # how far an unfinished migration has come
STATUS = GENERAL + b"status"  # meta.Status
SERIALS = GENERAL + b"serials"  # of checkpoints; see `setbacks.py`
SETBACKS = GENERAL + b"setbacks"  # the last times that the database or its log went back
OWNER = GENERAL + b"owner"  # owners.Ownership
OWNER_SIGNAL = GENERAL + b"vacancy"  # changes when an owner gives the database up
SEQUENCE = GENERAL + b"sequence"  # rises with each transaction that writes arrivals
HOMES_VERSION = GENERAL + b"homes"  # changes when a settled account's home does
MOVE_SIGNAL = GENERAL + b"move"  # changes when the mover has something to do
TIMER_SIGNAL = GENERAL + b"timer"  # changes when a timer is set that is due soon
TICKED = GENERAL + b"ticked"  # the time of the last ticks, which shows a step of the clock
REPAIR = GENERAL + b"repair"  # changes with each repair, so that two never add the same correction
WORK_DONE = COUNTERS + b"work"  # activity.Work, summed over all processes

# The fields of a scope. A queue's items come last, so that one range read gets both.
SETTINGS = b"\x00"  # Configured
INFO = b"\x01"  # an account's Home, or a function's Info
BUCKET = b"\x02"  # Bucket
USAGE = b"\x03"  # two counters: runs and their milliseconds, as far as the LEDGER has them
BACKLOG = b"\x04"  # three counters: filed items, dead letters, changes
BOOKED = b"\x05"  # of an account: the shard whose totals have its BACKLOG
LEASES_AWAITED = b"\x06"  # of an account that is moving here: whether some are still to come
ASKED_TIER = b"\x07"  # of an account: a tier that an event named, but that it was not on
POINTER = b"\x08"  # of a function, its pointer's key; of a key, its pointers' times by priority
ERASED = b"\x09"  # of an account: the stamp of its last erase, which is all that stays of it
ITEMS = b"\x10"  # + band + due + stamp -> Copy

# Priority 0 has an empty band. The others have one byte each, from this one on, highest first.
# No time starts with such a byte, so those items sort after all that have no priority.
_FIRST_BAND = 0xF0
_NO_BAND = _FIRST_BAND + MAX_PRIORITY


# Under the 100 kB that FDB allows a value, with room to spare.
CHUNK_BYTES = 90_000


def spaces_to_clear(owner: Owner) -> list[bytes]:
    """The spaces that are cleared by range when a function or an account leaves the database."""
    return [each.prefix for each in SPACES.values() if each.owner is owner and not each.kept]


def digest(name: str, size: int = 12) -> bytes:
    return blake2b(name.encode(), digest_size=size).digest()


@lru_cache(maxsize=1 << 15)
def account_id(account: str) -> bytes:
    return digest(account)


def environment_id(account: str, env: str) -> bytes:
    return account_id(account) + digest(env, 6)


def function_id(name: FunctionName) -> bytes:
    account, env, function = name
    return account_id(account) + _within_account(env, function)


@lru_cache(maxsize=1 << 10)  # accounts share their functions' names
def _within_account(env: str, function: str) -> bytes:
    return digest(env, 6) + digest(f"{len(env)}:{env}{function}", 8)


def key_queue_id(function: bytes, key: str) -> bytes:
    return function + digest(key)


def schedule_id(function: bytes, name: str) -> bytes:
    return function + digest(name)


def scope_prefix(node: bytes) -> bytes:
    """The prefix of the scope of an account, environment, function or key queue."""
    return _SCOPE_SPACES[len(node)] + node


_SCOPE_SPACES = {
    ACCOUNT_BYTES: ACCOUNTS,
    ENVIRONMENT_BYTES: ENVIRONMENTS,
    FUNCTION_BYTES: FUNCTIONS,
    KEY_QUEUE_BYTES: KEY_QUEUES,
    TOTAL_BYTES: TOTAL_LIMITS,
}
SCOPE_BYTES = {space: size for size, space in _SCOPE_SPACES.items()}


def record_key(function: bytes, item_id: str) -> bytes:
    return RECORDS + function + digest(item_id)


def default_key(tier: str | None, function: str | None) -> bytes:
    return DEFAULTS + digest(tier or "") + digest(function or "")


@lru_cache(maxsize=1 << 10)
def total_id(tier: str, function: str) -> bytes:
    return digest(f"{tier}:{function}", TOTAL_BYTES)


def shard_prefix(shard: str) -> bytes:
    return POINTERS + shard.encode() + b"\0"


def time(time_ms: int) -> bytes:
    return time_ms.to_bytes(TIME_BYTES)


def time_at(key: bytes, start: int) -> int:
    return int.from_bytes(key[start : start + TIME_BYTES])


def after(key: bytes) -> bytes:
    """The next possible key."""
    return key + b"\0"


def end_of(prefix: bytes) -> bytes:
    """The first key past all that start with `prefix`."""
    kept = prefix.rstrip(b"\xff")
    return kept[:-1] + bytes([kept[-1] + 1])


def under(prefix: bytes, limit: int, begin: bytes = b"") -> Span:
    return Span(max(prefix, begin), end_of(prefix), limit)


def counters(*values: int) -> int:
    """Pack deltas, eight bytes each, so that one atomic add changes several counters."""
    return sum(value << (64 * place) for place, value in enumerate(values))


def read_counters(value: bytes | None, count: int) -> list[int]:
    value = value or b""
    return [
        int.from_bytes(value[8 * place : 8 * place + 8], "little", signed=True)
        for place in range(count)
    ]


def band(priority: int) -> bytes:
    return bytes([_NO_BAND - priority]) if priority else b""


def band_range(prefix: bytes, priority: int) -> tuple[bytes, bytes]:
    """Where a queue's items, or a function's pointers to key queues, have one priority."""
    if not priority:
        return prefix, prefix + bytes([_FIRST_BAND])
    return prefix + band(priority), prefix + bytes([_NO_BAND - priority + 1])


def priority_at(key: bytes, start: int) -> int:
    return _NO_BAND - key[start] if key[start] >= _FIRST_BAND else 0


def function_of(key: bytes) -> bytes:
    return key[1 : 1 + FUNCTION_BYTES]


def key_queue_of(key: bytes) -> bytes:
    return key[1 : 1 + KEY_QUEUE_BYTES]


def is_item(key: bytes) -> bool:
    """Whether a key of a function's or a key queue's space is an item's, not a scope's."""
    size = FUNCTION_BYTES if key.startswith(FUNCTIONS) else KEY_QUEUE_BYTES
    return key[1 + size : 2 + size] == ITEMS

"""What Fairlane itself puts on topics. Field names and tags are a stored format."""

from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from fairlane.schemas.defaults import Default
from fairlane.schemas.homes import Home, PastMove
from fairlane.schemas.records import Copy, FunctionName, Record
from fairlane.schemas.routes import Assignment
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.settings import Bucket, Configured
from fairlane.schemas.stamps import STAMP_BYTES, Cursors
from fairlane.schemas.usage import Cell, Counts, Used

pack = msgspec.msgpack.Encoder().encode

# The most in one batch or snapshot part: it must fit a record, and be one transaction's work.
PART_BYTES = 750_000
PART_FUNCTIONS = 100


class _Message(Struct, tag_field="type", omit_defaults=True):
    """Each subclass spells out its tag, so that renaming the class changes no stored byte."""


# On `events` and `bulk`, as JSON.


class Forwarded(Struct, omit_defaults=True):
    stamp: Annotated[bytes, Meta(min_length=STAMP_BYTES, max_length=STAMP_BYTES)]
    event: Raw
    past: bytes | None = None  # see `Stamped`


class Forward(Struct):
    """Events that reached the wrong database, with their stamps."""

    forward: Assignment
    events: list[Forwarded]


FORWARD_PREFIX = b'{"forward":'


# On `rejected`, as JSON.


class Rejection(Struct):
    topic: str
    partition: int
    offset: int
    index: int
    time_ms: int
    reason: str
    first_bytes: str


# Parts of both moves and snapshots.


class Rules(Struct, omit_defaults=True):
    """The settings and throttle state of the account, environment, function or key with this id."""

    id: bytes
    configured: Configured | None = None
    bucket: Bucket | None = None


class Part(Struct, omit_defaults=True):
    """Some of one function's state."""

    name: FunctionName
    rules: list[Rules] = []
    copies: list[Copy] = []
    last: bool = False
    schedules: list[ScheduleState] = []
    in_order: bool = False  # with it, the destination has the oldest items of each key


class HeldEvent(Struct, omit_defaults=True):
    stamp: bytes
    text: bytes
    bulk: bool = False
    via: Assignment | None = None
    past: bytes | None = None  # see `Stamped`


# On `moves`, as MessagePack.


class MoveBatch(_Message, tag="Parcel"):
    """One step of a move. The source sends the next when this one's receipt has come back."""

    account: str
    origin: Assignment
    to: Assignment
    transfer: bytes
    sequence: int
    switched: bool = False
    rules: list[Rules] = []  # of the account and its environments
    parts: list[Part] = []
    awaited: list[bytes] | None = None
    running: int = 0  # not 0 if later batches have leases
    leased: list[Part] = []  # running items, which come again among the `parts` of some batch
    leases: dict[bytes, bytes] = {}  # their packed terms, by identity
    last_move: bytes = b""
    final: bool = False
    history: tuple[PastMove, ...] = ()  # in the final batch


class Receipt(_Message, tag="Receipt"):
    """The destination has committed a batch."""

    account: str
    transfer: bytes
    sequence: int


class Fence(_Message, tag="Fence"):
    """A replay has taken the account away from the database that reads this."""

    account: str
    to: Assignment


MoveMessage = MoveBatch | Receipt | Fence
decode_move_message = msgspec.msgpack.Decoder(MoveMessage).decode


# On `outcomes`, as MessagePack arrays of these.


class Ended(_Message, tag="Ended"):
    """Records as they stood when leases ended, or when a cancel, discard or redrive acted."""

    name: FunctionName
    since: int
    records: list[Record]
    rules: list[Rules] = []  # a pause that a handler asked for
    result: bytes | None = None  # then there is one record, whose result it is


class Ticked(_Message, tag="Ticked"):
    """A schedule as it stood after making items of the ticks at `times`."""

    name: FunctionName
    since: int
    schedule: ScheduleState
    times: list[int]


class Homed(_Message, tag="Homed"):
    home: Home
    # On an account's return: events before these were forwarded or belong to an earlier stay.
    floor: Cursors | None = None


class Assigned(_Message, tag="Assigned"):
    assignments: dict[str, Assignment]


class Defaulted(_Message, tag="Defaulted"):
    default: Default


class Erased(_Message, tag="Erased"):
    stamps: dict[bytes, bytes]  # of each account's last erase, by its digest


class Checkpoint(_Message, tag="Progress"):
    """All that the database did before these cursors is in the log."""

    cursors: Cursors
    serial: int = 0  # see `fdb_layer/setbacks.py`
    setback_ms: int = 0  # a snapshot from before this may not be enough for a replay


class SnapshotPart(_Message, tag="SnapshotPart"):
    snapshot: bytes
    account: str = ""
    since: int = 0
    rules: list[Rules] = []
    parts: list[Part] = []
    held: list[HeldEvent] = []
    usage: list[tuple[Cell, Counts]] = []


class SnapshotEnd(_Message, tag="SnapshotEnd"):
    """Makes a snapshot count. Its parts and all later outcomes lie at or after `outcomes`."""

    snapshot: bytes
    started_ms: int
    cursors: Cursors
    outcomes: list[int]
    parts: int = 0  # how many it wrote, since the log may have lost some meanwhile


OutcomeMessage = (
    Ended
    | Ticked
    | Homed
    | Assigned
    | Defaulted
    | Erased
    | Checkpoint
    | SnapshotPart
    | SnapshotEnd
    | Used
)
decode_outcomes = msgspec.msgpack.Decoder(list[OutcomeMessage]).decode

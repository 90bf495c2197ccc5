"""Publishing a database's outbox to its `outcomes` topic, from which a replay learns results.

An account's results and homes keep their order in one partition. All else goes to the database's
main partition: assignments, checkpoints and snapshots, and in format 1 everything.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.meta import read_cursors, read_status
from fairlane.fdb_layer.queue.outbox import clear_outbox, read_outbox
from fairlane.ingest.log.partitioning import partition_of
from fairlane.ingest.log.seam import Entry, Log
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import PART_BYTES, Checkpoint, OutcomeMessage, pack
from fairlane.schemas.routes import Topic
from fairlane.schemas.stamps import Cursors

_PAGE_ROWS = 200

# Accounts share this many record keys, so that a record holds the results of many.
# Changing it would reorder an account's outcomes.
_KEYS = 32


class _Addressed(Struct, gc=False):
    """As much of any outcome as says whose it is."""

    name: tuple[str, Raw, Raw] | None = None
    home: Home | None = None


_split = msgspec.msgpack.Decoder(list[Raw]).decode
_decode_addresses = msgspec.msgpack.Decoder(list[_Addressed]).decode


def main_partition(database: str, partitions: int) -> int:
    return partition_of(database, partitions)


def outcome_entry(database: str, value: bytes | Sequence[OutcomeMessage]) -> Entry:
    """A record for the main partition."""
    packed = value if isinstance(value, bytes) else pack(value)
    return Entry(Topic(database, "outcomes"), database, packed)


class Published(NamedTuple):
    anything: bool
    checkpoint: Cursors


def publish_outbox(log: Log, database: Database, checkpoint: Cursors | None = None) -> Published:
    """Publish all that was committed before the call, then a checkpoint unless it is the same.

    Safe to run twice at once: whoever reads the topic merges what it finds.
    """

    def read(tx: Transaction) -> tuple[list[Row], Cursors]:
        status = read_status(tx, database.name)
        if status is None or not status.ready:
            return [], {}
        return read_outbox(tx, _PAGE_ROWS), read_cursors(tx)

    anything = False
    while True:
        rows, cursors = database.engine.read(read)
        complete = len(rows) < _PAGE_ROWS
        if rows:
            anything = True
            log.append(list(_entries(database.name, rows)))
        if complete and cursors and cursors != checkpoint:
            # Only now, since partitions have no order among them.
            anything = True
            log.append([outcome_entry(database.name, [Checkpoint(cursors)])])
        if rows:
            database.transact(partial(clear_outbox, rows=rows))
        if complete:
            return Published(anything, cursors)


def _entries(database: str, rows: list[Row]) -> Iterator[Entry]:
    groups: dict[int | None, list[Raw]] = defaultdict(list)
    for _, value in rows:
        for message, of in zip(_split(value), _decode_addresses(value), strict=True):
            account = of.name[0] if of.name else of.home and of.home.account
            groups[crc32(account.encode()) % _KEYS if account else None].append(message)
    topic = Topic(database, "outcomes")
    for group, messages in groups.items():
        key = database if group is None else f"{database}/{group}"
        for value in _records(messages):
            yield Entry(topic, key, value)


def _records(messages: list[Raw]) -> list[bytes]:
    value, half = pack(messages), len(messages) // 2
    if len(value) <= PART_BYTES or not half:
        return [value]
    return _records(messages[:half]) + _records(messages[half:])

"""The row that says who a database is, and the check of a configuration against its accounts."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.assignments import all_assignments
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.meta import Status, check_not_newer, read_topology
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.schemas.errors import Refused
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import pack
from fairlane.schemas.topology import Topology


class Mismatch(Refused):
    """The configuration does not fit what a database holds. Waiting will not cure it."""


def stored_status(tx: Transaction) -> Status | None:
    """In any format that this release can migrate."""
    value = tx.get(layout.STATUS)
    return msgspec.msgpack.decode(value, type=Status) if value else None


def update_topology(database: Database, change: Callable[[Topology], Topology]) -> None:
    def work(tx: Transaction) -> None:
        old = read_topology(tx)
        new = change(old or Topology(database.name))
        check_name(database, new.name)
        if new != old:
            tx.set(layout.TOPOLOGY, pack(new))

    before_migration(database, work)


def before_migration(database: Database, work: Callable[[Transaction], None]) -> None:
    """For the topology and the cursors, which format 2 has too.

    `init` settles them first, so that it migrates nothing if the configuration is wrong.
    """

    def attempt(tx: Transaction) -> None:
        check_not_newer(tx.get(layout.FORMAT), database.name)
        work(tx)

    database.engine.transact(attempt)


def check_name(database: Database, found: str | None) -> None:
    """`found` is None for a store that is only known to be another database."""
    if found != database.name:
        place = database.config.databases[database.name]
        what = f"database `{found}`" if found else "another database"
        raise Mismatch(
            f"`databases.{database.name}` names {place.cluster_file or place.path}, which holds "
            f"{what}. Two paths may be swapped or lead to one store, and a database cannot be "
            "renamed; correct the configuration"
        )


def check_accounts(database: Database) -> None:
    """Refuse a store whose accounts show it to be another database, or would be stranded."""
    config, stranded = database.config, dict[str, tuple[str, str]]()
    shards = config.shards()
    for home in all_homes(database):
        here = home.at.database == database.name
        # An erase fences an account where it is, and a replay may be restoring one that had left.
        if home.state not in ("fenced", "replaying") and here == home.departed:
            check_name(database, None if here else home.at.database)
        for shard, name in _places(home):
            if name not in config.databases or (shard and shards.get(shard) != name):
                stranded[home.account] = shard, name
        if home.request and home.request.shard not in shards:
            stranded[home.account] = home.request.shard, ""
    status = database.engine.read(stored_status)
    if status and status.directory:
        for account, at in all_assignments(database):
            if shards.get(at.shard) != at.database:
                stranded[account] = at.shard, at.database
    if stranded:
        raise would_strand(stranded)


def would_strand(accounts: dict[str, tuple[str, str]]) -> Mismatch:
    """`accounts` has each one's shard and database, either of which may be empty."""
    counts = Counter(accounts.values())
    places = [
        " of ".join(f"{kind} `{x}`" for kind, x in (("shard", shard), ("database", name)) if x)
        + f" ({count:,})"
        for (shard, name), count in sorted(counts.items())[:5]
    ]
    return Mismatch(
        f"this configuration would strand accounts, such as `{min(accounts)}`, on "
        f"{', '.join(places)}{', ...' * (len(counts) > 5)}. Put back what it leaves out, and "
        "move them away first with `fairlane retire`"
    )


def _places(home: Home) -> Iterator[tuple[str, str]]:
    """The shards and databases that an account needs."""
    if not home.vacated:
        yield home.at.shard, home.at.database
    if home.source and home.state in ("incoming", "replaying"):
        yield "", home.source

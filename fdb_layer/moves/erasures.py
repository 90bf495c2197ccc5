"""Erasing an account from one database. Every database applies every erase.

The erase's stamp is stored under the account's digest, for good, and the account is fenced. The
mover then keeps the events that have overtaken the erase, and removes the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.assignments import decode_assignment
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.moves.homes import in_pages
from fairlane.fdb_layer.moves.overtakers import with_pasts
from fairlane.schemas.erasures import base_after, erasure_before
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Erased, pack
from fairlane.schemas.stamps import Stamped

# These may already be a later account's of the same name.
_SPARED = (layout.ASSIGNMENTS, layout.HELD)


class Erasure(Struct, omit_defaults=True):
    """How far the removal has come."""

    # Until they have been held again: the stamp after which the account may have taken in events.
    later_than: bytes = b""
    successor: Home | None = None  # where a replay has taken the name's next account


_decode_erasure = msgspec.msgpack.Decoder(Erasure).decode


def note_erasure(unit: UnitOfWork, node: bytes, stamp: bytes) -> None:
    account, tx = unit.account(node), unit.tx
    if stamp <= account.erased:
        return
    unit.set_erased(account, stamp)
    unit.outbox.add(Erased({node: stamp}))
    assignment = tx.get(layout.ASSIGNMENTS + node)
    if assignment and decode_assignment(assignment)[1].epoch < base_after(stamp):
        tx.clear(layout.ASSIGNMENTS + node)
    if account.being_erased:
        unit.set_home(replace(account.known_home, state="fenced", request=None))
        _write(unit, node, replace(_read(unit, node), later_than=stamp))


def accepts_epoch(unit: UnitOfWork, node: bytes, epoch: int) -> bool:
    """False if the epoch is an erased account's, or if one is still being removed from here."""
    note_erasure(unit, node, erasure_before(epoch))
    account = unit.account(node)
    return epoch >= base_after(account.erased) and not account.being_erased


def keep_for_successor(unit: UnitOfWork, home: Home) -> None:
    """Remember a departure that `accepts_epoch` has refused, if it is of a later account."""
    account = unit.account(layout.account_id(home.account))
    if account.being_erased and home.at.epoch >= base_after(account.erased):
        _write(unit, account.id, replace(_read(unit, account.id), successor=home))


def awaited_events(unit: UnitOfWork, node: bytes) -> bytes:
    """The stamp to give `hold_again`, unless that has been done."""
    return _read(unit, node).later_than


def hold_again(
    unit: UnitOfWork, node: bytes, later_than: bytes, events: Sequence[Stamped], last: bool
) -> None:
    """Keep events that were published after the erase, but may have been applied before it."""
    erasure = _read(unit, node)
    if erasure.later_than == later_than:
        for each in with_pasts(unit, events):
            held.hold(unit.tx, each)
        if last:
            _write(unit, node, replace(erasure, later_than=b""))


def remove_rest(unit: UnitOfWork, node: bytes) -> None:
    """For an erased account that has no function left."""
    account, erasure, tx = unit.account(node), _read(unit, node), unit.tx
    for space, owner, _ in layout.SPACES.values():
        if owner is not layout.Owner.DATABASE and space not in _SPARED:
            tx.clear_range(space + node, layout.end_of(space + node))
    unit.set_erased(account, account.erased)
    account.home = replace(account.known_home, state="gone")  # it is not stored
    if erasure.successor and erasure.successor.at.epoch >= base_after(account.erased):
        unit.set_home(replace(erasure.successor, state="gone"))


def all_erasures(database: Database) -> Iterator[dict[bytes, bytes]]:
    """Pages of stamps, by account."""
    for rows in all_rows(database, layout.ACCOUNTS):
        if page := {key[1:-1]: stamp for key, stamp in rows if key[-1:] == layout.ERASED}:
            yield page


def store_erasures(database: Database, stamps: Mapping[bytes, bytes]) -> None:
    def store(nodes: list[bytes], unit: UnitOfWork) -> None:
        unit.load_accounts(nodes)
        for node in nodes:
            note_erasure(unit, node, stamps[node])

    for page in in_pages(list(stamps)):
        database.change(partial(store, page))


def _read(unit: UnitOfWork, node: bytes) -> Erasure:
    value = unit.tx.get(layout.ERASURES + node)
    return _decode_erasure(value) if value else Erasure()


def _write(unit: UnitOfWork, node: bytes, erasure: Erasure) -> None:
    unit.tx.set(layout.ERASURES + node, pack(erasure))

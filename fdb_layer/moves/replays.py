"""The changes of home with which a replay takes accounts, and lets them run again."""

from collections.abc import Sequence

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.intake import owning_state
from fairlane.fdb_layer.moves.erasures import accepts_epoch, keep_for_successor
from fairlane.fdb_layer.moves.history import set_home_and_index
from fairlane.schemas.erasures import base_of
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.homes import Home


def in_a_move(home: Home, source: str) -> Refused:
    return Refused(
        f"account `{home.account}` is between `{source}` and another database. Let its move end, "
        f"or if `{source}` is lost, add --source-lost while the other database answers. "
        "Other accounts can be replayed now with --account"
    )


def give_up(unit: UnitOfWork, homes: Sequence[Home]) -> None:
    """Fence a source that can be reached: from here it forwards, and leases nothing."""
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        old = unit.account(layout.account_id(home.account)).home
        if not accepts_epoch(unit, layout.account_id(home.account), home.at.epoch):
            keep_for_successor(unit, replace(home, since=0))
            continue
        if old and old.at == home.at and old.source == home.source:
            continue
        if old and (old.at.epoch >= home.at.epoch or old.state in ("leaving", "incoming")):
            raise in_a_move(old, unit.database.name)
        unit.set_home(home)


def check_vacant(unit: UnitOfWork, homes: Sequence[Home]) -> None:
    """Refuse accounts whose last stay at the destination has not ended."""
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        old = unit.account(layout.account_id(home.account)).home
        if old and base_of(old.at.epoch) < base_of(home.at.epoch):
            raise Unavailable(
                f"database `{unit.database.name}` has yet to finish erasing the last account "
                f"named `{home.account}`; see that its services run, and repeat the replay"
            )
        if old and old.at.epoch < home.at.epoch and old.state not in ("gone", "incoming"):
            raise in_a_move(old, home.source or unit.database.name)


def reserve(unit: UnitOfWork, homes: Sequence[Home]) -> list[str]:
    """Hold events for accounts that a source has given up. Return those still to be restored."""
    check_vacant(unit, homes)
    pending = []
    for home in homes:
        if not accepts_epoch(unit, layout.account_id(home.account), home.at.epoch):
            continue
        old = unit.account(layout.account_id(home.account)).home
        arriving = old is not None and old.at == home.at and old.state == "incoming"
        if old is None or old.at.epoch < home.at.epoch or arriving:
            since = home.at.epoch
            if old and arriving and old.last_move > home.last_move:  # a move waits behind this one
                home = replace(home, last_move=old.last_move, request=old.request)
            old = unit.set_home(replace(home, state="replaying", since=since, moved_ms=unit.now_ms))
        if old.state == "replaying" and old.at == home.at:
            pending.append(home.account)
    return pending


def release(unit: UnitOfWork, homes: Sequence[Home]) -> None:
    """Give restored accounts these homes, apart from any move that has been asked for since."""
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        old = unit.account(layout.account_id(home.account)).home
        if old is None or old.state != "replaying":
            continue
        if old.last_move > home.last_move:
            state = "owner" if home.state == "preparing" else home.state
            home = replace(home, state=state, last_move=old.last_move, request=old.request)
        if home.state == "owner":
            home = replace(home, state=owning_state(unit, home.account))
        set_home_and_index(unit, home)

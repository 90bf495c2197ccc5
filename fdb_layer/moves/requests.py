"""Applying a `move` event: it is noted in the account's home, where the mover finds it."""

from contextlib import suppress

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import (
    Move,
)
from fairlane.schemas.homes import MoveRequest
from fairlane.schemas.placement import target_shard


def request_move(unit: UnitOfWork, event: Move, stamp: bytes) -> None:
    home = unit.account(layout.account_id(event.account)).known_home
    if stamp <= home.last_move:
        return
    # The target was known when the event was read; a held event may outlive it.
    with suppress(InvalidInput):
        preferred = [home.at.shard, *([home.request.shard] if home.request else [])]
        shard = target_shard(unit.database.config, event.account, event.to, preferred)
        home = replace(home, last_move=stamp, request=MoveRequest(shard, event.force))
        if shard == home.at.shard:
            state = "owner" if home.state == "preparing" else home.state
            home = replace(home, state=state, request=None, force=event.force and state != "owner")
        unit.set_home(home)

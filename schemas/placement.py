"""Which shard an account goes to."""

import re
from collections.abc import Sequence
from hashlib import blake2b

import msgspec

from fairlane.schemas.config import Config
from fairlane.schemas.erasures import base_after, counted_epoch
from fairlane.schemas.errors import InvalidInput, unknown_name
from fairlane.schemas.events import Configure, Defaults, Enqueue, Event, Move
from fairlane.schemas.messages import Fence, MoveBatch, MoveMessage, decode_move_message
from fairlane.schemas.routes import Assignment
from fairlane.schemas.topology import Topology, tier_of

_SHARD = re.compile(r"[\w-]{1,60}-\d{1,4}", re.ASCII)
_MAX_EPOCH = 1 << 63


def choose_shard(account: str, shards: Sequence[str]) -> str:
    """A random choice seeded from the account, the same on every machine and Python version."""
    seed = int.from_bytes(blake2b(account.encode(), digest_size=8, person=b"shard").digest())
    return shards[seed % len(shards)]


def first_assignment(
    config: Config, topology: Topology, account: str, tier: str, erased: bytes = b""
) -> Assignment:
    database, shards = topology.open_shards(config, tier)
    return Assignment(choose_shard(account, shards), database, base_after(erased) + 1)


def target_shard(
    config: Config, topology: Topology, account: str, to: str, preferred: Sequence[str]
) -> str:
    """Read a move's `to`. A tier means the first `preferred` shard that is in it, if any is.

    A shard that takes no more accounts stands for its tier, and such a tier for its successor.
    """
    if to in config.shards() and topology.is_open(to):
        return to
    _, shards = topology.open_shards(config, tier_of(to))
    return next((each for each in preferred if each in shards), choose_shard(account, shards))


def check_targets(config: Config, event: Event) -> None:
    """Raise InvalidInput if the event names a tier or shard that the configuration lacks."""
    if isinstance(event, (Enqueue, Configure, Defaults)):
        if event.tier is not None and event.tier not in config.tiers:
            raise InvalidInput(f"`tier`: {unknown_name('tier', event.tier, config.tiers)}")
    elif isinstance(event, Move) and event.to not in (targets := [*config.tiers, *config.shards()]):
        raise InvalidInput(f"`to`: {unknown_name('shard or tier', event.to, targets)}")


def check_assignment(at: Assignment) -> None:
    """The shard need not be known, since the sender's configuration may be newer."""
    if not (_SHARD.fullmatch(at.shard) and counted_epoch(at.epoch) > 0 and at.epoch < _MAX_EPOCH):
        raise InvalidInput("the shard's name is malformed, or the epoch is out of range")


def read_move_message(config: Config, database: str, value: bytes | None) -> MoveMessage:
    """Read a record of `database`'s `moves` topic, or raise InvalidInput."""
    try:
        message = decode_move_message(value or b"")
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise InvalidInput(f"not a move's message: {error}") from None
    if isinstance(message, MoveBatch | Fence):
        other = message.origin if isinstance(message, MoveBatch) else message.to
        check_assignment(message.to)
        check_assignment(other)
        config.check_database(other.database)
        if other.database == database or (
            other is not message.to and message.to.database != database
        ):
            raise InvalidInput(f"this message does not belong on the topic of `{database}`")
    return message

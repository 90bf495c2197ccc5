"""An account's home, which says whether it lives in this database, and its last erase."""

import msgspec
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.settings import Fields
from fairlane.schemas.erasures import base_after, base_of
from fairlane.schemas.homes import Home

decode_home = msgspec.msgpack.Decoder(Home).decode

Settled = dict[bytes, tuple[str, bytes]]  # by account id, its shard and the stamp of its last erase

NONCE_BYTES = 8
_CHANGE_BYTES = layout.ACCOUNT_BYTES + NONCE_BYTES
_MOST_CHANGES = 32


class Housed:
    """An account in memory, which must have a home if it has any data."""

    __slots__ = ()
    id: bytes
    home: Home | None

    @property
    def known_home(self) -> Home:
        if self.home is None:
            raise LookupError(f"account {self.id.hex()} has data but no home")
        return self.home


class Residence(Housed):
    """What an account's rows say of where it is."""

    __slots__ = ("erased", "fields", "home", "id", "prefix")

    def __init__(self, node: bytes, fields: Fields) -> None:
        self.id = node
        self.prefix = layout.scope_prefix(node)
        self.fields = fields
        self.home = decode_home(fields[layout.INFO]) if layout.INFO in fields else None
        self.erased = fields.get(layout.ERASED, b"")

    @property
    def being_erased(self) -> bool:
        return self.home is not None and self.home.at.epoch < base_after(self.erased)

    def allowed_home(self, home: Home) -> Home:
        """`home`, unless a move or a replay would bring an erased account back with it."""
        if home.at.epoch >= base_after(self.erased):
            base = base_of(home.at.epoch)
            return replace(home, since=base) if home.since < base else home
        if self.home and not self.being_erased:
            return self.home
        return replace(home, state="fenced", request=None)


class SettledHomes:
    """The shards of accounts that live here and are not moving, so that their events need no read.

    Safe to share between threads. Each version has a dict of its own, and none is seen twice.
    """

    _MOST = 200_000

    def __init__(self) -> None:
        self._latest: tuple[bytes | None, Settled] = None, {}

    def at(self, version: bytes) -> Settled:
        known, accounts = self._latest
        if known != version or len(accounts) > self._MOST:
            changed = _changed_since(known, version)
            accounts = accounts.copy() if changed else {}
            for account in changed:
                accounts.pop(account, None)
            self._latest = version, accounts
        return accounts


def next_version(version: bytes, account: bytes, nonce: bytes) -> bytes:
    """A version lists the latest changes, so that one move does not cost a read of every home."""
    return (account + nonce + version)[: _MOST_CHANGES * _CHANGE_BYTES]


def _changed_since(known: bytes | None, version: bytes) -> list[bytes]:
    """The ids of those accounts, or none if `version` does not go back as far as `known`."""
    starts = range(0, len(version), _CHANGE_BYTES)
    for count, start in enumerate(starts):
        if known and known.startswith(version[start : start + _CHANGE_BYTES]):
            return [version[at : at + layout.ACCOUNT_BYTES] for at in starts[:count]]
    return []

"""An account's scope: its limits, and its home, which says whether it lives in this database."""

import msgspec
from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.fdb_layer.queue.scope import UNLIMITED, Scope, purges_in
from fairlane.schemas.defaults import NO_DEFAULTS, DefaultsTable
from fairlane.schemas.erasures import base_after, base_of
from fairlane.schemas.homes import Home

decode_home = msgspec.msgpack.Decoder(Home).decode


class Account(Scope):
    def __init__(
        self,
        tx: Transaction,
        now_ms: int,
        node: bytes,
        rows: list[Row],
        defaults: DefaultsTable = NO_DEFAULTS,
    ) -> None:
        super().__init__(tx, now_ms, node, rows)
        value = self.fields.get(layout.INFO)
        self.home: Home | None = decode_home(value) if value else None
        self.stored_home = self.home
        self.erased = self.fields.get(layout.ERASED, b"")
        self.environment_purges: dict[bytes, bytes] = {}  # of those that have been read
        self.granted = 0  # the change in its leases that are in its functions' own grants
        self.ended = self.spent_ms = 0  # of the leases that this transaction ends
        self.use_defaults(defaults)
        self.stored_max_queued = self.settings.max_queued

    def use_defaults(self, defaults: DefaultsTable) -> None:
        """Inherit from the tier that its home names."""
        self.defaults = defaults
        if self.home:
            self.inherit(defaults.inherited(self.home.at.shard))

    @property
    def purged_within(self) -> bytes:
        """The stamp of the latest purge of it or of any part of it, or nothing."""
        return purges_in(self.fields.get(layout.SETTINGS))[1]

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

    @property
    def stored_queued(self) -> int:
        return layout.read_counters(self.fields.get(layout.BACKLOG), 1)[0]

    @property
    def queued(self) -> int:
        """In its queues, with this transaction's changes. The inbox is not counted."""
        change = self._backlog.to_bytes(16, "little", signed=True)
        return self.stored_queued + layout.read_counters(change, 1)[0]

    @property
    def backlog_change(self) -> int:
        return self._backlog

    @property
    def count_changes(self) -> int:
        """What this transaction adds to its shard's totals, packed."""
        return self._backlog + (self.granted << 128)

    @property
    def known_home(self) -> Home:
        if self.home is None:
            raise LookupError(f"account {self.id.hex()} has data but no home")
        return self.home

    def end(self, count: int, spent_ms: int) -> None:
        super().end(count, spent_ms)
        self.ended += count
        self.spent_ms += spent_ms

    def free_slots(self) -> int:
        free = super().free_slots()
        return free if free == UNLIMITED else max(0, free - self.known_home.running_at_source)

    def room(self) -> int:
        return 0 if self.known_home.state == "replaying" else super().room()

"""Limits: how many items an account, function, key or total lets start now."""

from typing import Self

from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.settings import Fields, decode_bucket, decode_configured, settings_in
from fairlane.schemas.defaults import NOTHING_INHERITED, Inherited, TierFunction
from fairlane.schemas.fields import Throttle
from fairlane.schemas.messages import Rules, pack
from fairlane.schemas.settings import (
    Bucket,
    Configured,
    Settings,
    next_start_ms,
    spend,
    starts_allowed,
)
from fairlane.schemas.stamps import CLOCK_STEP_MS

UNLIMITED = 1 << 40


class Scope(Struct, gc=False, eq=False, kw_only=True):
    """Anything that has settings, and counts the leases that run under it.

    The garbage collector does not see scopes, since looking at them all would stall every account.
    So whoever lets go of one must break its cycles.
    """

    id: bytes
    inherited: Inherited = NOTHING_INHERITED
    settings: Settings = NOTHING_INHERITED.settings
    concurrency: int | None = None
    throttle: Throttle | None = None
    stored: bytes | None = None  # its own settings, packed
    purged: bytes = b""  # the stamp of its latest purge
    bucket: Bucket | None = None
    running: int = 0
    wake_ms: int = 0  # when time alone may next let one of its items start

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id.hex()}>"

    def read(self, fields: Fields) -> Self:
        """Take what its rows say."""
        if layout.BUCKET in fields:
            self.bucket = decode_bucket(fields[layout.BUCKET])
        if layout.SETTINGS in fields:
            self.configure(fields[layout.SETTINGS])
        return self

    @property
    def configured(self) -> Configured | None:
        return decode_configured(self.stored) if self.stored else None

    def configure(self, stored: bytes | None) -> None:
        """`resolve` must follow."""
        self.stored = stored
        self.purged = decode_configured(stored).purges()[0] if stored else b""

    def resolve(self) -> None:
        """Work out what holds, from its own settings and those that it inherits."""
        self.settings = settings = settings_in(self.stored, self.inherited)
        self.concurrency, self.throttle = settings.concurrency, settings.throttle

    @property
    def full(self) -> bool:
        return self.concurrency is not None and self.running >= self.concurrency

    def room(self, now_ms: int) -> int:
        free = UNLIMITED if self.concurrency is None else self.concurrency - self.running
        if free <= 0 or self.settings.paused:
            return 0
        if self.throttle is None:
            return free
        self.follow_clock(now_ms)
        return min(free, starts_allowed(self.throttle, self.bucket, now_ms))

    def follow_clock(self, now_ms: int) -> None:
        """If the clock has stepped back, its throttle refills from now on."""
        if self.bucket and self.bucket.at_ms > now_ms + CLOCK_STEP_MS:
            self.bucket = Bucket(now_ms, self.bucket.spent)

    def next_start_ms(self) -> int:
        """When its throttle next has room."""
        return next_start_ms(self.throttle, self.bucket) if self.throttle else 0

    def start(self, tx: Transaction, count: int, now_ms: int) -> None:
        self.running += count
        if self.throttle:
            self.store_bucket(tx, spend(self.throttle, self.bucket, now_ms, count))

    def store_bucket(self, tx: Transaction, bucket: Bucket) -> None:
        self.bucket = bucket
        tx.set(layout.scope_prefix(self.id) + layout.BUCKET, pack(bucket))

    def rules(self) -> Rules:
        return Rules(self.id, self.configured, self.bucket)

    def timed_pauses(self) -> dict[str, int]:
        configured = self.configured if self.settings.paused else None
        return configured.timed_pauses() if configured else {}


class Total(Scope, kw_only=True):
    """A function's limits for all of a tier's accounts together."""

    name: TierFunction

"""Limits: how many items an account, function, key or total lets start now."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Transaction
from fairlane.fdb_layer.settings import Fields, decode_bucket, decode_configured, settings_in
from fairlane.schemas.defaults import NOTHING_INHERITED, TierFunction
from fairlane.schemas.events import Throttle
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


class Scope:
    """Anything that has settings, and counts the leases that run under it."""

    __slots__ = (
        *("bucket", "concurrency", "id", "inherited", "purged", "running"),
        *("settings", "stored", "throttle", "wake_ms"),
    )

    def __init__(self, node: bytes, fields: Fields) -> None:
        self.id = node
        self.inherited = NOTHING_INHERITED
        self.settings: Settings = NOTHING_INHERITED.settings
        self.concurrency: int | None = None
        self.throttle: Throttle | None = None
        self.stored: bytes | None = None  # its own settings, packed
        self.purged = b""  # the stamp of its latest purge
        self.bucket = decode_bucket(fields[layout.BUCKET]) if layout.BUCKET in fields else None
        self.running = 0
        self.wake_ms = 0  # when time alone may next let one of its items start
        if layout.SETTINGS in fields:
            self.configure(fields[layout.SETTINGS])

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

    def free_slots(self) -> int:
        return UNLIMITED if self.concurrency is None else max(0, self.concurrency - self.running)

    def room(self, now_ms: int) -> int:
        if self.settings.paused:
            return 0
        if self.throttle is None:
            return self.free_slots()
        self.follow_clock(now_ms)
        return min(self.free_slots(), starts_allowed(self.throttle, self.bucket, now_ms))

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


class Total(Scope):
    """A function's limits for all of a tier's accounts together."""

    __slots__ = ("name",)

    def __init__(self, name: TierFunction, fields: Fields, limits: Settings) -> None:
        super().__init__(layout.total_id(*name), fields)
        self.name = name
        self.concurrency, self.throttle = limits.total_concurrency, limits.total_throttle

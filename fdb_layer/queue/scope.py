"""A scope is an account, environment, function or key. Each has settings, limits and counters."""

from datetime import datetime
from functools import lru_cache

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Transaction
from fairlane.schemas.defaults import NOTHING_INHERITED, Inherited
from fairlane.schemas.events import Throttle
from fairlane.schemas.messages import Rules, pack
from fairlane.schemas.settings import (
    Bucket,
    Configured,
    Settings,
    next_start_ms,
    settings_of,
    spend,
    starts_allowed,
)
from fairlane.schemas.times import to_datetime

UNLIMITED = 1 << 40

_decode_configured = msgspec.msgpack.Decoder(Configured).decode
_decode_bucket = msgspec.msgpack.Decoder(Bucket | None).decode


@lru_cache(maxsize=4096)
def settings_in(value: bytes | None, inherited: Inherited = NOTHING_INHERITED) -> Settings:
    if not value:
        return inherited.settings
    return settings_of(inherited.values | _decode_configured(value).values())


@lru_cache(maxsize=4096)
def purges_in(value: bytes | None) -> tuple[bytes, bytes]:
    return _decode_configured(value).purges() if value else (b"", b"")


def rules_in(row: Row) -> Rules | None:
    """What one field of a scope says, if it is one that travels."""
    key, value = row
    node, field = key[1:-1], key[-1:]
    if field == layout.SETTINGS:
        return Rules(node, _decode_configured(value))
    bucket = _decode_bucket(value) if field == layout.BUCKET else None
    return Rules(node, bucket=bucket) if bucket else None


class Scope:
    """A scope as one transaction sees it. Counter changes are gathered, and written by `flush`.

    The rows are a snapshot read. Whoever decides something on one takes its conflict.
    """

    inherited = NOTHING_INHERITED

    def __init__(self, tx: Transaction, now_ms: int, node: bytes, rows: list[Row]) -> None:
        self.tx = tx
        self.now_ms = now_ms
        self.id = node
        self.prefix = prefix = layout.scope_prefix(node)
        size = len(prefix)
        self.fields = {key[size:]: value for key, value in rows if len(key) == size + 1}
        self.settings = settings_in(self.fields.get(layout.SETTINGS))
        bucket = self.fields.get(layout.BUCKET)
        self.bucket: Bucket | None = _decode_bucket(bucket) if bucket else None
        self.running = int.from_bytes(self.fields.get(layout.LOAD, b"")[:8], "little", signed=True)
        self._load = 0
        self._backlog = 0

    @property
    def concurrency(self) -> int | None:
        return self.settings.concurrency

    @property
    def throttle(self) -> Throttle | None:
        return self.settings.throttle

    @property
    def configured(self) -> Configured | None:
        value = self.fields.get(layout.SETTINGS)
        return _decode_configured(value) if value else None

    @property
    def purged(self) -> bytes:
        """The stamp of its latest purge, or nothing."""
        return purges_in(self.fields.get(layout.SETTINGS))[0]

    def inherit(self, inherited: Inherited) -> None:
        if inherited is not self.inherited:
            self.inherited = inherited
            self.settings = settings_in(self.fields.get(layout.SETTINGS), inherited)

    def rules(self) -> Rules:
        return Rules(self.id, self.configured, self.bucket)

    def timed_pauses(self) -> dict[str, int]:
        configured = self.configured if self.settings.paused else None
        return configured.timed_pauses() if configured else {}

    def paused_until(self) -> datetime | None:
        """When its pause ends, if it does so by itself."""
        configured = None if self.inherited.settings.paused else self.configured
        until_ms = configured.paused_until_ms() if configured else None
        return None if until_ms is None else to_datetime(until_ms)

    def guard(self) -> None:
        """Abort if the settings, or the info beside them, change before the commit."""
        self.tx.conflict(self.prefix + layout.SETTINGS, self.prefix + layout.BUCKET)

    def free_slots(self) -> int:
        limit = self.concurrency
        return UNLIMITED if limit is None else max(0, limit - self.running)

    @property
    def blocked(self) -> bool:
        """Whether it is paused or full, so that time alone will not let an item start."""
        return self.settings.paused or self.free_slots() == 0

    def room(self) -> int:
        """How many items may start now."""
        if self.blocked:
            return 0
        throttle = self.throttle
        if throttle is None:
            return self.free_slots()
        return min(self.free_slots(), starts_allowed(throttle, self.bucket, self.now_ms))

    def next_start_ms(self) -> int:
        return next_start_ms(self.throttle, self.bucket) if self.throttle else 0

    def start(self, count: int) -> None:
        self.admit(count)
        self.count_running(count)

    def admit(self, count: int) -> None:
        """Take room for leases, without counting them as running."""
        if self._leases_must_conflict():
            self.exclude_other_leases()
        if self.throttle:
            self.bucket = spend(self.throttle, self.bucket, self.now_ms, count)
            self._write_bucket()

    def exclude_other_leases(self) -> None:
        # Not on the running count: a result that lands meanwhile only leaves more room.
        self.tx.conflict(self.prefix + layout.BUCKET)
        self.tx.abort_readers(self.prefix + layout.BUCKET)

    def count_running(self, count: int) -> None:
        self.running += count
        self._load += count

    def end(self, count: int, spent_ms: int) -> None:
        self.running -= count
        self._load += layout.counters(-count, count, spent_ms)

    def count(self, queued: int = 0, dead: int = 0) -> None:
        self._backlog += queued + (dead << 64)

    def adopt(self, rules: Rules) -> None:
        """Merge settings and throttle state from an event, a move or a replay."""
        if rules.configured:
            ours = self.configured
            value = pack(ours.merge(rules.configured) if ours else rules.configured)
            self.fields[layout.SETTINGS] = value
            self.settings = settings_in(value, self.inherited)
            self.tx.set(self.prefix + layout.SETTINGS, value)
        if rules.bucket and (self.bucket is None or rules.bucket > self.bucket):
            self.tx.conflict(self.prefix + layout.BUCKET)
            self.bucket = rules.bucket
            self._write_bucket()

    def flush(self) -> None:
        if self._load:
            self.tx.add(self.prefix + layout.LOAD, self._load, 24)
        if self._backlog:
            self.tx.add(self.prefix + layout.BACKLOG, self._backlog, 16)

    def _leases_must_conflict(self) -> bool:
        return self.concurrency is not None or self.throttle is not None

    def _write_bucket(self) -> None:
        self.tx.set(self.prefix + layout.BUCKET, pack(self.bucket))

"""The calls of `Admin` that reach the servers themselves."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from fairlane._admin.connection import Connection, ignore
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.times import seconds

if TYPE_CHECKING:
    from fairlane.processors.replay.rebuild import ReplayReport


class Maintenance(Connection):
    def init(self, *, progress: Callable[[str, str, int], object] = ignore) -> None:
        """Create topics, and prepare or migrate databases. Safe to repeat.

        During a migration, `progress` gets the database, the step and how many rows that has read.
        """
        from fairlane.processors.prepare import prepare

        prepare(self._backend, progress)

    def snapshot(
        self, database: str | None = None, *, progress: Callable[[str, int], object] = ignore
    ) -> dict[str, int]:
        """Snapshot one database or all, and return how many records each wrote to the log."""
        from fairlane.processors.replay.snapshot import take_snapshot

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return {
            name: take_snapshot(self._prepared, name, partial(progress, name)) for name in names
        }

    def replay(
        self,
        into: str,
        *,
        source: str | None = None,
        accounts: Sequence[str] = (),
        source_lost: bool = False,
        progress: Callable[[str, int, int], object] = ignore,
    ) -> "ReplayReport":
        """Rebuild accounts from the log. `progress` gets a phase, how much is done, and of what."""
        from fairlane.processors.gaps import refuse_gaps
        from fairlane.processors.replay.rebuild import replay

        if isinstance(accounts, str):
            raise InvalidInput("`accounts` must be a list of names")
        report = replay(self._backend, into, source, accounts, source_lost, progress)
        if not report.accounts:
            refuse_gaps(self._backend, into)
        return report

    def backup(self, file: str | PathLike[str]) -> int:
        """Write an embedded installation to one file, even while it runs. Return its size."""
        from fairlane._admin.backups import back_up

        return back_up(self._config, Path(file))

    def restore(self, file: str | PathLike[str]) -> datetime:
        """Put a backup into an empty installation. Return when the backup was made."""
        from fairlane._admin.backups import restore

        return restore(self._config, Path(file))

    def accept_gap(self, database: str | None = None) -> list[reports.LogGap]:
        """Let processors go on past events that retention removed unread, and list them."""
        from fairlane.processors.gaps import accept_gaps

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return [gap for name in names for gap in accept_gaps(self._prepared, name)]

    def export_rejected(self, database: str | None = None) -> Iterator[bytes | None]:
        """Each rejected event as a line to publish again, or None if the log no longer has it."""
        from fairlane.processors.rejections import rejected_lines

        if database is not None:
            self._config.check_database(database)
        names = self._config.databases if database is None else [database]
        return (line for name in names for line in rejected_lines(self._prepared, name))

    def retire(
        self,
        tier: str | None = None,
        *,
        database: str | None = None,
        to: str | None = None,
        keep: int = 0,
        timeout: float | timedelta | None = None,
        progress: Callable[[str], object] = ignore,
    ) -> int:
        """Move all accounts of a tier or a database `to` a tier, or onto its first `keep` shards.

        Return how many it moved, once the configuration can leave the emptied shards out. Raise
        Unavailable after `timeout`; a second call goes on. `progress` gets what it waits for.
        """
        from fairlane.processors.retirement import Retirement

        limit = float("inf") if timeout is None else seconds(timeout)
        return Retirement(self._prepared, tier, database).run(to, keep, limit, progress)

    def cancel_retirement(self, tier: str | None = None, *, database: str | None = None) -> None:
        """Let its shards take accounts again. Those that have left stay where they are."""
        from fairlane.processors.retirement import Retirement

        Retirement(self._prepared, tier, database).cancel()

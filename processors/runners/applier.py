"""What a runner needs from whatever applies a database's records."""

from collections.abc import Container, Mapping, Sequence
from typing import Protocol

from fairlane.ingest.log.seam import LogRecord
from fairlane.schemas.routes import Topic


class Rewound(Exception):
    """The log has lost records that were fetched. The runner must ask for positions again."""


class Applier(Protocol):
    """Any call may raise Unavailable, which is retried, or Refused, which stops the runner."""

    database: str

    def position(self, topic: Topic, partition: int) -> int:
        """The next offset to offer, by what is stored: the truth."""

    def apply_many(
        self, topic: Topic, batches: Mapping[int, Sequence[LogRecord]]
    ) -> dict[int, int]:
        """Return each partition's next offset. Safe to call for other partitions meanwhile.

        It skips records below the stored offset, and itself reads any gap before the first.
        It may leave the accounts that flood a partition behind, for `catch_up`.
        It stops short if another processor has written meanwhile.
        """

    def stored(self, topic: Topic, partition: int) -> int:
        """The offset below which all has been applied. Like `behind`, it asks no server."""

    def behind(self, topic: Topic, partition: int) -> bool: ...

    def passing_over(self, topic: Topic, partition: int) -> bool:
        """Whether the last records were nearly all left behind, and so cost little."""

    def crowded(self, sequence: int = 0) -> int:
        """0, unless the database's owner is behind, so that work which is not urgent should wait.

        Given what it last returned, it leaves out later arrivals. A steady stream has no last one.
        """

    def read_behind(self, topic: Topic, partition: int) -> None:
        """Read from the log what `catch_up` will need. Safe beside any other call."""

    def catch_up(self, topic: Topic, partition: int, waited: float = 0) -> None:
        """Apply one small batch of an account that is behind, `waited` seconds for the owner."""

    def maintain(self, holding: Container[tuple[Topic, int]]) -> bool:
        """Do some background work for these partitions, and say whether more is waiting."""

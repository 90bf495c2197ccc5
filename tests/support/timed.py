"""A rig for schedules, which names each tick by its time."""

from datetime import datetime

from fairlane._operations import Operations
from fairlane.dequeue.maintenance.sweeper import Sweeper
from fairlane.fdb_layer.database import all_rows
from fairlane.processors.replay.rebuild import replay
from fairlane.processors.replay.snapshot import take_snapshot
from fairlane.schemas.times import to_datetime, to_ms
from tests.support.rig import Rig

DAY = 86_400


class Timed(Rig):
    """Starts at midnight, UTC. A tick is named by its seconds from then."""

    def __init__(self, *given, **settings):
        super().__init__(*given, metadata={"database": "pro"}, **settings)
        self.advance(DAY - self.clock.now_ms() % (DAY * 1000) / 1000)
        self.start_ms = self.clock.now_ms()
        self.operations = Operations(self.backend)

    def schedule(self, account="acme", id="s", **fields):
        self.command("schedule", account, function="f", id=id, **fields)

    def unschedule(self):
        self.command("unschedule", "acme", function="f", id="s")

    def second_of(self, lease):
        return (to_ms(datetime.fromisoformat(lease.id.partition("@")[2])) - self.start_ms) / 1000

    def tick_id(self, second):
        return f"s@{to_datetime(self.start_ms + second * 1000):%Y-%m-%dT%H:%M:%SZ}"

    def ran(self, after=0):
        self.advance(after)
        return sorted(map(self.second_of, self.drain()))

    def undergo(self, upheaval):
        if upheaval == "takeover":
            replay(self.backend, "pro", "free", pause=lambda _: self.pump())
        elif upheaval in ("replay", "snapshot"):
            if upheaval == "snapshot":
                take_snapshot(self.backend, "free")
            self.engines["free"].transact(lambda tx: tx.clear_range(b"", b"\xff"))
            replay(self.backend, "free")
        elif upheaval != "restart":
            shard = "free-0" if self.operations.account("acme").shard != "free-0" else "free-1"
            trips = {"move": ["pro"], "rehome": [shard], "there and back": ["pro", "free"]}
            for to in trips[upheaval]:
                self.command("move", "acme", to=to)
        self.restart()

    def sweep(self):
        """With no event to move the log's time on."""
        sweeper = Sweeper(self.backend, self.service.owners["free"])
        for _ in range(2):
            self.advance(500)
            for _ in range(5):
                sweeper.step()
                self.pump()

    def rows(self, space):
        return [row for page in all_rows(self.databases["free"], space) for row in page]

"""Installations that a release stored: its databases' rows and its topics' records."""

import json
from base64 import b64decode
from itertools import count, repeat

from fairlane.fdb_layer.migrations import migrate
from fairlane.ingest.log.seam import LogRecord
from fairlane.schemas.routes import Topic
from tests.support.moving import MovingRig


def wipe(engine):
    engine.transact(lambda tx: tx.clear_range(b"", b"\xff"))


def upgrade(rig, **options):
    for database in rig.databases.values():
        migrate(database, **options)


class Installation:
    def __init__(self, file):
        self.text = file.read_text(encoding="ascii")
        self.header, *lines = map(json.loads, self.text.splitlines())
        self._topics = [line for line in lines if "topic" in line]
        self._rows = {}
        for line in lines:
            if "key" in line:
                rows = self._rows.setdefault(line["database"], {})
                rows[bytes.fromhex(line["key"])] = b64decode(line["value"])

    def spaces(self):
        return {key[:1].decode() for rows in self._rows.values() for key in rows}

    def log_bytes(self):
        partitions = (values for topic in self._topics for values in topic["records"])
        return b"".join(b64decode(value) for values in partitions for value in values)

    def load(self, engines=None):
        """A rig that holds it as it was stored: `upgrade` must follow."""
        rig, time_ms = MovingRig(engines), self.header["time_ms"]
        rig.clock.advance((time_ms - rig.clock.now_ms()) / 1000)
        for name, rows in self._rows.items():
            wipe(rig.engines[name])
            rig.engines[name].transact(lambda tx, rows=rows: [tx.set(*x) for x in rows.items()])
        for line in self._topics:
            topic = Topic(*line["topic"])
            assert rig.log.describe(topic).id.hex() == line["id"]
            for number, values in enumerate(line["records"]):
                times = line["times"][number] if "times" in line else repeat(time_ms)
                records = map(LogRecord, count(), times, map(b64decode, values))
                rig.log._topics[topic][number].records = list(records)
        rig.restart()
        return rig

"""Two races that must stop no processor and alarm no operator."""

from fairlane.fdb_layer.setbacks import read_serials
from fairlane.processors.apply import Processor
from fairlane.processors.outcomes import compare_serials, outcome_entry, publish_outbox
from fairlane.schemas.messages import Checkpoint
from tests.processors.test_floods import EVENTS, PARTITION, events, flood, read_head
from tests.support.moving import MovingRig


def test_going_back_over_what_another_processor_has_applied_and_retention_removed(monkeypatch):
    rig = MovingRig()
    flood(rig, "noisy", 400)
    processor, read = read_head(rig), rig.log.read
    processor.position(EVENTS, PARTITION)  # it forgets that it has passed over the flood

    def overtaken(topic, partition, *rest):
        if topic == EVENTS:
            monkeypatch.undo()
            Processor(rig.backend, "free").apply(EVENTS, PARTITION, read(EVENTS, PARTITION, 0))
            rig.log.trim(EVENTS, PARTITION, 2)
        return read(topic, partition, *rest)

    monkeypatch.setattr(rig.log, "read", overtaken)
    processor.maintain()
    assert processor.stored(EVENTS, PARTITION) == 2
    assert len(rig.drain()) == 400


def test_an_earlier_checkpoint_that_lands_late_is_no_loss():
    rig = MovingRig()
    database = rig.databases["free"]
    rig.send("free", events("acme", [1]))
    rig.drain()
    publish_outbox(rig.log, database)
    before = database.engine.read(read_serials)
    late = outcome_entry("free", [Checkpoint({}, before.confirmed - 1, 0)])
    rig.log.append([late, *[outcome_entry("free", [])] * 7])
    compare_serials(rig.log, database)
    assert database.engine.read(read_serials) == before

"""Waiting for a runner's topics, and noticing when one is made anew."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from fairlane.ingest.log.seam import Log
from fairlane.processors.runners.applier import Applier
from fairlane.runtime.retries import RetryPacer
from fairlane.schemas.errors import Refused, Unavailable
from fairlane.schemas.routes import INPUT_LANES, Topic

WATCH_TOPICS_SECONDS = 5.0


def await_topics(
    log: Log, appliers: Sequence[Applier], stop: threading.Event
) -> dict[Topic, bytes]:
    """Each topic's id once the log answers, or none after `stop`. Refused if it lacks one."""
    topics = [Topic(applier.database, lane) for applier in appliers for lane in INPUT_LANES]
    pacer = RetryPacer("reaching the log")
    while not stop.is_set():
        try:
            return {topic: log.describe(topic).id for topic in topics}
        except Unavailable as error:
            stop.wait(pacer.failed(error))
    return {}


def watch_topics(log: Log, ids: dict[Topic, bytes], halted: threading.Event) -> None:
    """A consumer knows topics by name, and would read a recreated one from the old offsets."""
    while not halted.wait(WATCH_TOPICS_SECONDS):
        with suppress(Unavailable):  # the fetching reports an outage
            for topic, known in ids.items():
                if log.describe(topic).id != known:
                    raise Refused(
                        f"the `{topic.lane}` topic of database `{topic.database}` was recreated; "
                        "restart the processor, which then reads the new one from its start"
                    )

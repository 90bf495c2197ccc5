"""The logs that events travel through.

Private: the public names are those of `fairlane` and `fairlane.testing`.
"""

from fairlane.ingest.log.seam import Log
from fairlane.runtime.clock import SystemClock
from fairlane.schemas.config import Config


def open_log(config: Config) -> Log:
    """Import only the client that the configuration needs."""
    if config.log.kafka is not None:
        from fairlane.ingest.log.kafka import KafkaLog

        return KafkaLog(config)

    from fairlane.ingest.log.embedded import EmbeddedLog

    return EmbeddedLog(config, SystemClock())

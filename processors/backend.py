"""The log, cache and databases of one installation, as the services hold them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from random import Random

from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines import open_engine
from fairlane.fdb_layer.engines.seam import Engine
from fairlane.fdb_layer.guard import Guard
from fairlane.ingest.cache import Cache, open_cache
from fairlane.ingest.directory import Directory
from fairlane.ingest.full_accounts import SERVICE_TTL_MS, FullAccounts, from_databases
from fairlane.ingest.log import open_log
from fairlane.ingest.log.seam import Log
from fairlane.ingest.publisher import Publisher
from fairlane.ingest.routing import Router
from fairlane.runtime.clock import Clock, SystemClock
from fairlane.schemas.config import Config
from fairlane.schemas.routes import Lane, Topic
from fairlane.schemas.stamps import partition_id


class Backend:
    # Returns once a database's owner has applied all that it has been handed so far. That may take
    # a scheduler, so whoever assembles the process sets it, from `dequeue/commands.py`.
    apply_arrivals: Callable[[Database], None]

    def __init__(
        self,
        config: Config,
        log: Log,
        cache: Cache,
        engines: Mapping[str, Engine],
        clock: Clock,
        rng: Random,
        *,
        guarded: bool = False,
    ) -> None:
        """`guarded` is for stores that outlast a configuration: each is compared with it first."""
        self.config = config
        self.log = log
        self.cache = cache
        self.clock = clock
        self.rng = rng
        self.databases = {
            name: Database(name, engine, config, clock, rng) for name, engine in engines.items()
        }
        self.guard = Guard(self.databases) if guarded else None
        if self.guard:
            self.databases = {
                name: replace(each, engine=self.guard.engines[name])
                for name, each in self.databases.items()
            }
        self.full = FullAccounts(from_databases(self.databases.values()), clock, SERVICE_TTL_MS)
        self.directory = Directory(self.databases[config.metadata_database], cache)

    def publisher(self) -> Publisher:
        """One that routes by the directory itself, not over HTTP. The caller closes it."""
        router = Router(self.config, self.cache, self.directory.lookup, self.clock)
        return Publisher(
            self.config,
            self.log,
            router,
            full=self.full,
            clock=self.clock,
            random_bytes=self.rng.randbytes,
        )

    def partitions(
        self, database: str, lanes: Iterable[Lane]
    ) -> dict[bytes, tuple[Topic, int, int, int]]:
        """By partition id: the topic, the number, the first offset retained and the next."""
        found = {}
        for lane in lanes:
            topic = Topic(database, lane)
            topic_id = self.log.describe(topic).id
            for number, (first, end) in enumerate(self.log.bounds(topic)):
                found[partition_id(topic_id, number)] = (topic, number, first, end)
        return found


@contextmanager
def open_backend(config: Config) -> Iterator[Backend]:
    """Waits for no server."""
    clock = SystemClock()
    with ExitStack() as stack:
        log = stack.enter_context(closing(open_log(config)))
        cache = stack.enter_context(closing(open_cache(config, clock)))
        engines = {
            name: stack.enter_context(closing(open_engine(place, config.namespace)))
            for name, place in config.databases.items()
        }
        yield Backend(config, log, cache, engines, clock, Random(), guarded=True)

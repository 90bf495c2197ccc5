"""Assembles a process from processors and HTTP services, on background threads."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial

from fairlane._http.handlers import Parts
from fairlane._http.routes import PROBES, ROUTES
from fairlane._http.server import Listener
from fairlane._metrics import Metrics
from fairlane._reporter import Reporter
from fairlane.dequeue.commands import apply_arrivals, stand_in
from fairlane.dequeue.presence import present
from fairlane.fdb_layer.topology import Mismatch
from fairlane.processors.backend import Backend, open_backend
from fairlane.processors.prepare import prepare
from fairlane.processors.removals import FormerTopics
from fairlane.runtime.addresses import Address
from fairlane.runtime.config import ConfigSource, load_config
from fairlane.runtime.retries import repeat
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.config import Config
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable, unknown_name
from fairlane.schemas.routes import LANES, Topic

logger = logging.getLogger("fairlane")

ROLES = ("dequeue", "metadata", "admin")

_PREPARE_AGAIN_SECONDS = 2


def running_dev(
    config: ConfigSource = None, *, runner: str | None = None, listen: Address | None = None
) -> AbstractContextManager[Supervisor]:
    """`fairlane dev` inside the calling process, for the length of a `with` block."""
    config = load_config(config)
    return running(
        config, roles=ROLES, databases=config.databases, runner=runner, listen=listen, init=True
    )


@contextmanager
def running(
    config: Config,
    *,
    roles: Collection[str] = (),
    databases: Collection[str] = (),
    runner: str | None = None,
    listen: Address | None = None,
    metrics: Address | None = None,
    init: bool = False,
    shards: Collection[str] = (),
    advertise: str | None = None,
) -> Iterator[Supervisor]:
    """Serve `roles` and process `databases`. A failure sets `halted`, and is raised at the end."""
    for name in databases:
        config.check_database(name)
    if (shards or advertise) and "dequeue" not in roles:
        raise InvalidInput("`--shard` and `--advertise` need the `dequeue` role")
    ownable = _databases_of(config, shards) if shards else None
    supervisor = Supervisor()
    with ExitStack() as stack:
        own = stack.enter_context
        listener = own(closing(Listener.for_services(config.server, listen))) if roles else None
        probes = own(closing(Listener(config.server, metrics))) if metrics else None
        backend = own(open_backend(config))
        backend.apply_arrivals = partial(apply_arrivals, backend)
        parts = Parts(Metrics(backend), frozenset(roles))
        parts.backend = backend
        parts.publisher = own(closing(backend.publisher()))
        locks = own(ExitStack())  # held until the threads have ended
        stack.callback(supervisor.finish)
        if init or config.log.path is not None:
            _prepare(backend, supervisor)
        if backend.guard:
            backend.guard.start()
        if databases:
            _start_processors(parts, databases, runner, supervisor)
        if listener:
            if "dequeue" in roles:
                address = advertise or listener.own_url(config)
                _start_dequeue(parts, address, ownable, locks, supervisor)
            if "admin" in roles:
                _start_admin(parts)
            listener.start(ROUTES, parts, supervisor)
            logger.info("serving %s on %s", ", ".join(roles), listener.url)
        _start_reporters(parts, supervisor)
        if probes:
            probes.start(PROBES, Parts(parts.metrics), supervisor)
        yield supervisor


def _databases_of(config: Config, shards: Collection[str]) -> frozenset[str]:
    places = config.shards()
    for shard in shards:
        if shard not in places:
            raise InvalidInput(f"`--shard`: {unknown_name('shard', shard, places)}")
    databases = frozenset(places[shard] for shard in shards)
    for database in sorted(databases):
        if rest := [x for x, place in places.items() if place == database and x not in shards]:
            raise InvalidInput(
                f"`--shard`: a service owns all of a database's shards or none; "
                f"for `{database}`, also give {', '.join(rest)}"
            )
    return databases


def _prepare(backend: Backend, supervisor: Supervisor) -> None:
    """A database that cannot be prepared just now does not keep the others from serving."""

    def keep_trying() -> None:
        while not supervisor.halted.wait(_PREPARE_AGAIN_SECONDS):
            with suppress(Refused, Unavailable):
                return prepare(backend)

    backend.log.create([Topic(name, lane) for name in backend.databases for lane in LANES])
    try:
        prepare(backend)
    except Mismatch:
        raise
    except (Refused, Unavailable) as error:
        logger.error("%s", error)
        supervisor.start("prepare", keep_trying)


def _start_processors(
    parts: Parts, databases: Collection[str], runner: str | None, supervisor: Supervisor
) -> None:
    from fairlane.processors.apply import Processor

    backend, config = parts.backend, parts.backend.config
    processors = [Processor(backend, name) for name in dict.fromkeys(databases)]
    parts.metrics.processors = processors
    for name in dict.fromkeys(databases) if "dequeue" not in parts.roles else ():
        title = f"standing in for the owner of {name}"
        step = partial(stand_in, backend, backend.databases[name], supervisor.halted)
        supervisor.start(title, partial(repeat, title, step, supervisor.halted))
    runner = runner or ("faust" if config.log.kafka else "direct")
    if runner == "faust":
        from fairlane.processors.runners.faust_app import run_faust

        supervisor.start(
            "faust", lambda: asyncio.run(run_faust(config, processors, supervisor.halted))
        )
    else:
        from fairlane.processors.runners.direct import run_direct

        supervisor.start(
            "direct", lambda: run_direct(config, backend.log, processors, supervisor.halted)
        )
    if config.metadata_database in databases:
        supervisor.start("former topics", lambda: FormerTopics(backend).run(supervisor.halted))
    logger.info("processing %s with the %s runner", ", ".join(databases), runner)


def _start_dequeue(
    parts: Parts,
    address: str,
    databases: frozenset[str] | None,
    locks: ExitStack,
    supervisor: Supervisor,
) -> None:
    from fairlane.dequeue.service import DequeueService
    from fairlane.dequeue.threads import start_threads

    has_ended = locks.enter_context(present(parts.backend))
    parts.dequeue = DequeueService(parts.backend, address, databases)
    parts.dequeue.crew.has_ended = has_ended
    parts.metrics.watch(parts.dequeue)
    start_threads(parts.dequeue, supervisor)
    logger.info("other services reach this one at %s", address)


def _start_admin(parts: Parts) -> None:
    from fairlane._operations import Operations

    parts.operations = Operations(parts.backend, with_executors=True)
    parts.metrics.status = parts.operations.status


def _start_reporters(parts: Parts, supervisor: Supervisor) -> None:
    for name, database in parts.backend.databases.items():
        title = f"reporting to {name}"
        step = partial(Reporter(parts.metrics, database).wait_and_report, supervisor.halted)
        supervisor.start(title, partial(repeat, title, step, supervisor.halted))

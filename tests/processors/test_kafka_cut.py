"""A broker that comes back from a crash without the end of its segments."""

import struct
from contextlib import ExitStack, suppress

import pytest

from fairlane import Admin, Producer
from fairlane._operations import Operations
from fairlane._services import running
from fairlane.ingest.log.partitioning import partition_of
from fairlane.processors.backend import open_backend
from fairlane.runtime.config import load_config
from fairlane.schemas.errors import Unavailable
from tests.servers import Kafka, write_config
from tests.support.runners import await_queued, until

ACCOUNTS = {partition_of(name, 3): name for name in "abcdefghijkl"}
LATER = dict(zip(ACCOUNTS.values(), (3, 5, 7), strict=True))  # fewer than were lost, as many, more


def cut(segment, offset):
    data, at = segment.read_bytes(), 0
    while (header := struct.unpack_from(">qi", data, at))[0] < offset:
        at += 12 + header[1]
    segment.write_bytes(data[:at])


def enqueue(producer, account, id):
    def confirmed():
        with suppress(Unavailable):
            return producer.enqueue(account, "f", id=id)

    until(confirmed, 90)


def test_events_after_a_cut_are_applied_by_running_and_by_restarted_processors(
    own_server, tmp_path
):
    """One broker serves every case, since its restart is what takes the time."""
    kafka = own_server(Kafka)
    if kafka.in_container:
        pytest.skip("the segments of a broker in a container are out of reach")
    with ExitStack() as stack:
        own, stopped, sites = stack.enter_context, ExitStack(), {}
        stack.push(stopped)
        for name in ("faust-running", "direct-running", "faust-stopped", "direct-stopped"):
            (tmp_path / name).mkdir()
            path = tmp_path / name / "fairlane.toml"
            write_config(path, kafka=kafka, namespace=name, log={"partitions": 3})
            config = load_config(path)
            own(Admin(config)).init()
            service = running(config, databases=["free"], runner=name.split("-")[0])
            (stopped.enter_context if "stopped" in name else own)(service)
            sites[name] = config, own(Producer(config)), Operations(own(open_backend(config)))
            for account in LATER:
                for id in ("kept", *(f"old{number}" for number in range(5))):
                    enqueue(sites[name][1], account, id)

        for config, *_ in sites.values():
            await_queued(config, 18, 90)
        stopped.close()
        kafka.kill()
        for segment in (kafka.folder / "data").glob("*.free.events-*/*.log"):
            cut(segment, 1)
        kafka.start()
        for name, (config, producer, _) in sites.items():
            for account, count in LATER.items():
                for number in range(count):
                    enqueue(producer, account, f"new{number}")
            if "stopped" in name:
                own(running(config, databases=["free"], runner=name.split("-")[0]))
        for config, _, operations in sites.values():
            await_queued(config, 18 + sum(LATER.values()), 90)
            warnings = operations.status().log_warnings
            assert sum("`free.events` has lost records" in each for each in warnings) == 3

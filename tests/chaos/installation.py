"""The servers and processes of a chaos run, in the plain shape or in production's."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.chaos import network
from tests.chaos.load import FUNCTIONS, PROBE_FUNCTIONS, SCENE_SETTINGS
from tests.servers import Certificates, FdbCluster, Kafka, KafkaCluster, Redis, ReplicatedFdb
from tests.servers.base import LOOPBACK, Cluster, Machine
from tests.support.deployment import FAIRLANE, Deployment

_TTL_SECONDS = 4
_DATABASES = ("fdb-free", "fdb-pro")
_ROLES = {"process": "processor", "serve": "service", "work": "executor"}
_PROCESSES = ("process1", "process2", "serve1", "serve2", "work1", "work2", "work3")


@dataclass
class Target:
    """One process that can be harmed."""

    name: str
    role: str
    process: object
    machine: Machine
    cluster: Cluster | None = None

    @property
    def ours(self):
        return self.role in _ROLES.values()


class _Site(Deployment):
    """Runs each process on the machine of its name, if there is one."""

    def __init__(self, folder, machines, **settings):
        super().__init__(folder, **settings)
        self._machines = machines

    def spawn(self, *arguments, url, **options):
        ip, enter = self._machines.get(self._next_name(arguments[0]), LOOPBACK)
        url, *arguments = (str(each).replace(LOOPBACK.ip, ip) for each in (url, *arguments))
        return super().spawn(*arguments, url=url, program=[*enter, *FAIRLANE], **options)


def install(folder, stack, *, production, embedded):
    """Start everything, and return the deployment and its targets."""
    databases = () if embedded else _DATABASES
    machines, settings = {}, {}
    if production:
        members = [f"{name}-{number}" for name in ("kafka", *databases) for number in range(3)]
        machines = network.connect([*members, "redis", *_PROCESSES])
        tls = Certificates(folder / "tls", [machine.ip for machine in machines.values()])
        os.environ.update(tls.fdb_env)
        token = secrets.token_hex(16)
        settings["server"] = {"token": token, "tokens": {"admin": [token]}}
        settings["url"] = f"http://{machines['serve1'].ip}:7480"
    servers, targets = {}, []
    for name, role, lone, clustered in (
        *((name, "FoundationDB process", FdbCluster, ReplicatedFdb) for name in databases),
        ("kafka", "broker", Kafka, KafkaCluster),
        ("redis", "Redis", Redis, None),
    ):
        if production and clustered:
            server = clustered(folder / name, tls, [machines[f"{name}-{n}"] for n in range(3)])
            targets += [
                Target(f"{name}-{number}", role, member, member.machine, server)
                for number, member in enumerate(server.members)
            ]
        else:
            server = lone(folder / name, *([machines[name]] if production else []))
            targets.append(Target(name, role, server, server.machine))
        servers[name] = server
    with ThreadPoolExecutor(len(servers)) as pool:
        list(pool.map(stack.enter_context, servers.values()))
    settings |= {"kafka": servers["kafka"], "redis": servers["redis"]}
    settings["clusters"] = [servers[name] for name in databases]
    site = stack.enter_context(_Site(folder, machines, **settings))
    _start_fairlane(site)
    targets += [
        Target(each.name, _ROLES[each.name[:-1]], each, machines.get(each.name, LOOPBACK))
        for each in site.services
    ]
    return site, targets


def _start_fairlane(site):
    site.init()
    for runner in ("faust", "direct"):
        site.process("--runner", runner, wait=False)
    services = [site.serve(wait=False) for _ in range(2)]
    for service, probe in zip((*services, services[0]), PROBE_FUNCTIONS, strict=True):
        site.work(
            module=Path(__file__).with_name("witness.py"),
            service=service,
            functions=[*FUNCTIONS, *SCENE_SETTINGS, probe],
            concurrency=150,
            ttl=_TTL_SECONDS,
            wait=False,
        )
    site.wait_until_ready()

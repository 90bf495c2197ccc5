"""Kill and freeze real servers and Fairlane's processes under load, then heal and audit."""

import argparse
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from random import Random

from fairlane import NotFound, Producer
from tests.chaos.audit import audit, limits_reached
from tests.chaos.faults import torment
from tests.chaos.history import read_leases
from tests.chaos.load import ACCOUNTS, FUNCTIONS, Load, settings
from tests.servers import FdbCluster, Kafka, Missing, Redis
from tests.support.deployment import Deployment

_TTL_SECONDS = 4
_DRAIN_SECONDS = 300
_BREACHES_SHOWN = 20
_began = time.monotonic()


def say(text):
    print(
        f"{time.strftime('%X', time.gmtime())} {time.monotonic() - _began:4.0f} s  {text}",
        flush=True,
    )


def start(folder, embedded, stack):
    """Return the deployment and its servers."""
    kinds = {"kafka": Kafka, "redis": Redis}
    if not embedded:
        kinds = {"fdb-free": FdbCluster, "fdb-pro": FdbCluster} | kinds
    servers = {name: stack.enter_context(kind(folder / name)) for name, kind in kinds.items()}
    clusters = [server for server in servers.values() if isinstance(server, FdbCluster)]
    site = stack.enter_context(
        Deployment(folder, kafka=servers["kafka"], redis=servers["redis"], clusters=clusters)
    )
    site.init()
    for runner in ("faust", "direct"):
        site.process("--runner", runner, wait=False)
    services = [site.serve(wait=False) for _ in range(2)]
    for service in (*services, services[0]):
        site.work(
            module=Path(__file__).with_name("witness.py"),
            service=service,
            functions=FUNCTIONS,
            concurrency=40,
            ttl=_TTL_SECONDS,
            wait=False,
        )
    site.wait_until_ready()
    site.publish(settings())
    site.drain()
    return site, servers


def suffer(site, servers, load, options):
    """Servers and processes fail independently, so their faults overlap. Return how many."""
    stop = threading.Event()
    groups = [servers, {service.name: service for service in site.services}]
    with ThreadPoolExecutor() as pool:
        try:
            loading = pool.submit(load.run, stop)
            faults = [
                pool.submit(torment, group, Random(f"{options.seed} {number}"), stop, say)
                for number, group in enumerate(groups)
            ]
            wait([loading, *faults], options.minutes * 60, FIRST_EXCEPTION)
        finally:
            stop.set()
    loading.result()
    return sum(each.result() for each in faults)


def judge(site, load):
    def state_of(item):
        try:
            return site.admin.explain(*item).state
        except NotFound:
            return "unknown"

    breaches = [f"{each.name} ended by itself" for each in site.services if not each.running()]
    try:
        site.drain(_DRAIN_SECONDS)
    except AssertionError as error:
        breaches.append(f"{error}: {site.admin.status()}")
    leases = read_leases(site.folder)
    breaches += audit(load.sent, load.acknowledged, leases, state_of)
    breaches += [f"rejected: {each}" for each in site.admin.rejected().rejected]
    report = site.report("check", status=None)
    if not report["ok"]:
        breaches.append(f"`fairlane check` failed: {report}")
    figures = load.counts | {
        "items acknowledged": len(load.acknowledged),
        "leases": len(leases),
        "leases cut": sum(not lease.accepted for lease in leases),
        "limits reached": limits_reached(leases),
        "moves made": sum(site.admin.account(account).epoch - 1 for account in ACCOUNTS),
    }
    say(", ".join(f"{name}: {count:,}" for name, count in figures.items()))
    return breaches


def run(folder, options):
    with ExitStack() as stack:
        site, servers = start(folder, options.embedded_databases, stack)
        producer = stack.enter_context(Producer(site.config))
        load = Load(producer, list(site.config.shards()), Random(options.seed), options.rate)
        say(f"started {', '.join([*servers, *(each.name for each in site.services)])}")
        say(f"healed after {suffer(site, servers, load, options)} faults; draining")
        return judge(site, load)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of faults (default 10)")
    parser.add_argument(
        "--seed",
        type=int,
        default=secrets.randbelow(10**6),
        help="of the load and the faults; timing still varies",
    )
    parser.add_argument("--rate", type=int, default=200, help="new items a second (default 200)")
    parser.add_argument(
        "--embedded-databases", action="store_true", help="LMDB in place of FoundationDB"
    )
    options = parser.parse_args()
    if not (0 < options.minutes <= 600 and 0 < options.rate <= 10_000):
        parser.error("--minutes must be above 0 and at most 600, and --rate from 1 to 10,000")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="fairlane-chaos-"))
    say(f"seed {options.seed}; logs and histories stay in {folder} unless the run passes")
    try:
        breaches = run(folder, options)
    except Missing as reason:
        shutil.rmtree(folder)
        sys.exit(f"A server is missing: {reason}\n--embedded-databases needs no FoundationDB.")
    for breach in breaches[:_BREACHES_SHOWN]:
        print(breach)
    if breaches:
        sys.exit(f"FAILED with seed {options.seed}: {len(breaches)} breaches; see {folder}")
    shutil.rmtree(folder)
    say("passed: nothing lost, no two live leases on an item, no limit passed, a clean check")


if __name__ == "__main__":
    main()

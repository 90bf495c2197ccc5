"""What a very large backlog costs its owner: memory, and the time to start cold."""

import time
from contextlib import contextmanager
from functools import partial

from benchmarks.bench import medians, progress
from benchmarks.programs.workloads import BULK, FUNCTIONS, Workload, long_tail, opening
from fairlane import LeaseClient

_FEW_ITEMS, _MANY_ITEMS = 1_000_000, 10_000_000
_FUNCTIONS = 1_000_000
_FILING_SECONDS = 60
_STARTS = 3


@contextmanager
def _installation(bench, queue):
    """With no executor, so that all its items wait."""
    with (
        bench.session(queue, executors=0, admin=True) as session,
        LeaseClient(session.config_file) as client,
    ):
        yield session, client


def _fill(session, total, workload):
    """Publish until `total` items wait, and the owner has taken them all in."""
    began = time.monotonic()
    session.stored(total - session.issued, workload._replace(batch=BULK.batch))
    session.reach(session.queued, total, "the owner to take the items in")
    session.settle(_FILING_SECONDS)
    progress(f"filled to {total:,} items in {time.monotonic() - began:.0f} s")


def _borrow(session, client, most):
    """Lease items and give them back. Return when the leases came."""
    leases = []
    for _ in session.waiting(lambda: leases, "a lease"):
        leases.extend(client.lease("bench", max=most, wait=1))
    came = time.monotonic()
    client.report({"token": each.token, "outcome": "release"} for each in leases)
    return came


def _memory(bench, queue):
    found = {}
    with _installation(bench, queue) as (session, client):
        _fill(session, bench.accounts, opening(bench.accounts))
        for total in map(bench.sized, (_FEW_ITEMS, _MANY_ITEMS)):
            _fill(session, total, long_tail(bench.accounts))
            _borrow(session, client, bench.options.concurrency)  # so it loads what leasing needs
            memory = session.memory_bytes().items()
            found[f"{queue}, {total:,} items"] = {name: size / 1e6 for name, size in memory}
    few, many = found.values()
    bench.result("memory", queue, many["dequeue"] / few["dequeue"])
    return found


def _start_cold(session, client):
    session.processes["dequeue"].stop()
    began = time.monotonic()
    session.processes["dequeue"].start()
    session.await_services()
    answered = time.monotonic()
    return {"to answer": answered - began, "to lease": _borrow(session, client, 1) - began}


def _cold_starts(bench, queue):
    each = len(FUNCTIONS)
    accounts = bench.sized(_FUNCTIONS // each)
    name = f"{queue}, {accounts * each:,} functions"
    with _installation(bench, queue) as (session, client):
        _fill(session, accounts * each, Workload("cold", accounts, turn=each, functions=each))
        found = medians(bench.alternate({name: partial(_start_cold, session, client)}, _STARTS))
    if found:
        bench.result("cold-start", queue, found[name]["to lease"])
    return found


def run_memory(bench):
    return {"resident MB": bench.by_subject(_memory)}


def run_cold_start(bench):
    return {"seconds from a cold start": bench.by_subject(_cold_starts)}

"""What the executor itself costs: in child processes beside Celery, and beside the last release.

Each worker is timed on a stored backlog, so that no publisher sets its pace.
"""

import io
import subprocess
import tarfile
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians
from benchmarks.ours import OURS
from benchmarks.programs.workloads import BULK
from benchmarks.session import ROOT
from tests.servers import Missing

RELEASE = "6684217"
CHILDREN = 10  # an executor's default concurrency

_ISOLATED_ITEMS = 10_000
_ASYNC_ITEMS = 40_000
_RELEASE_FOLDERS = ["dequeue", "fdb_layer", "ingest", "processors", "schemas"]
_POLL_SECONDS = 1.2  # longer than any worker's request for work stays open


def run_isolated(bench):
    items, cases = bench.items(_ISOLATED_ITEMS), {}
    children = bench.options.children or CHILDREN

    def prepare(queue):
        if queue in OURS:
            session = stack.enter_context(bench.session(queue, executors=0))
            session.work("worker", "with_isolation", BENCH_CHILDREN=children)
        else:
            session = stack.enter_context(bench.session(queue, children=children))
        cases[queue] = _warmed(bench, session, "worker", items)

    with ExitStack() as stack:
        for queue in bench.beside("celery"):
            if queue in OURS or queue == "celery":
                bench.attempt(queue, partial(prepare, queue))
        runs = bench.alternate(cases)
    found = medians(runs)
    for queue in bench.subjects():
        if queue in found and "celery" in found:
            ratio = found[queue]["items_per_second"] / found["celery"]["items_per_second"]
            name = f"isolated no-op, to Celery's prefork pool, with {children} children"
            bench.target(name, queue, ratio, at_least=1)
    return {"isolated no-op": _table(runs)}


def run_async_path(bench):
    return {"async no-op": bench.by_subject(_beside_the_release)}


def _beside_the_release(bench, queue):
    """Both executors work for the same services, which are this commit's."""
    items, cases = bench.items(_ASYNC_ITEMS), {}
    with bench.session(queue, executors=0) as session:
        release = _unpack_release(session.folder / "release")
        for name, path in {"now": ROOT, RELEASE: f"{release}:{ROOT}"}.items():
            session.work(name, "with_fairlane", PYTHONPATH=path)
            cases[f"{queue} {name}"] = _warmed(bench, session, name, items)
        runs = bench.alternate(cases)
    if len(runs) == 2:
        now, before = medians(runs).values()
        rate, cpu = (now[each] / before[each] for each in ("items_per_second", "worker_cpu_us"))
        bench.target("async no-op's rate, to the last release's", queue, rate, at_least=0.97)
        bench.target("its executor's CPU, to the last release's", queue, cpu, at_most=1.03)
    return _table(runs)


def _unpack_release(folder):
    """Lay the release out as it is installed, and return the folder to import it from."""
    for arguments in ([RELEASE, "fairlane"], ["--prefix=fairlane/", RELEASE, *_RELEASE_FOLDERS]):
        done = subprocess.run(["git", "archive", *arguments], cwd=ROOT, capture_output=True)
        if done.returncode:
            raise Missing(f"this clone lacks the release: {done.stderr.decode().strip()}")
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(folder, filter="data")
    return folder


def _warmed(bench, session, worker, items):
    """A function that does one timed run. The worker is frozen between runs."""
    session.warm(bench.sized(WARM_ITEMS))
    _freeze(session, worker)
    return partial(_from_backlog, session, worker, items)


def _freeze(session, worker):
    session.processes[worker].pause()
    time.sleep(_POLL_SECONDS)


def _from_backlog(session, worker, count):
    numbers = range(session.issued, session.issued + count)
    session.stored(count, BULK)
    session.settle()
    before = session.cpu_seconds()[worker]
    session.processes[worker].resume()
    session.finish()
    used = session.cpu_seconds()[worker] - before
    _freeze(session, worker)
    times = session.start_times(numbers)
    rate = count / (max(times) - min(times))
    return {"items_per_second": rate, "worker_cpu_us": used / count * 1e6}


def _table(runs):
    return {
        name: middle | {"each_run": [run["items_per_second"] for run in runs[name]]}
        for name, middle in medians(runs).items()
    }

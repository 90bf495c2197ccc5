"""Each way of publishing and of handling items, beside `AsyncProducer` with `async` handlers."""

from functools import partial

from benchmarks.bench import WARM_ITEMS, medians
from benchmarks.programs.workloads import CALLERS, Workload

ITEMS = 50_000

_ASYNC = Workload("async", batch=100)
_SINGLES = _ASYNC._replace(batch=1, callers=CALLERS)
_LARGE_BYTES = 100_000

# Each case's workload, the case that it is compared with, and its part of the items.
CASES = {
    "async": (_ASYNC, "async", 1),
    "async-singles": (_SINGLES, "async-singles", 0.25),
    "sync": (_ASYNC._replace(name="sync"), "async", 1),
    "sync-singles": (_SINGLES._replace(name="sync"), "async-singles", 0.25),
    "http": (_ASYNC._replace(name="http"), "async", 1),
    "http-singles": (_SINGLES._replace(name="http"), "async-singles", 0.25),
    "file": (_ASYNC._replace(name="file"), "async", 1),
    "def": (_ASYNC._replace(handler="def"), "async", 1),
    "batch": (_ASYNC._replace(handler="batch"), "async", 1),
    "100-kb": (_ASYNC._replace(size=_LARGE_BYTES, batch=10), "async", 0.02),
}


def _measure(bench, queue):
    chosen = [name for name in CASES if name in bench.options.cases] or list(CASES)
    names = dict.fromkeys(name for each in chosen for name in (CASES[each][1], each))
    layout = {"program": "with_interfaces", "publisher": "with_interfaces"}
    with bench.session(queue, roles="dequeue,metadata,admin", **layout) as session:
        session.warm(bench.sized(WARM_ITEMS), _ASYNC)
        cases = {
            name: partial(session.timed, max(1, round(bench.items(ITEMS) * part)), workload)
            for name, (workload, _, part) in CASES.items()
            if name in names
        }
        found = medians(bench.alternate(cases, runs=3))
    return {
        f"{queue} {name}": _row(each, found.get(CASES[name][1])) for name, each in found.items()
    }


def _row(run, base):
    cpu = run["cpu_us_per_item"]
    row = {"items_per_second": run["items_per_second"], "CPU µs an item": cpu}
    row["transactions an item"] = run["operations_per_item"]["transactions"]
    if base and (usual := base["cpu_us_per_item"]["total"]):  # a tiny run may take no clock tick
        row["CPU, to async"] = cpu["total"] / usual
    return row


def run(bench):
    return {"interfaces": bench.by_subject(_measure)}

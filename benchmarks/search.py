"""How long a page of a search takes among very many items, and what search and usage cost."""

import statistics
import time
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians, progress
from benchmarks.markers import store_completed
from benchmarks.programs.workloads import FUNCTIONS, long_tail, opening
from benchmarks.session import Failed
from fairlane import Admin
from fairlane.processors.backend import open_backend
from fairlane.runtime.config import load_config
from fairlane.schemas.times import to_datetime

_FEW_ITEMS, _MANY_ITEMS = 1_000_000, 10_000_000
_ITEMS_TO_A_TAG = 10_000
_TRIES = 5

_COST_ITEMS = 50_000  # so that each run has one lap of usage
_COST_RUNS = 9


def _page_ms(read, least=1):
    """The median time to the first 50 rows, or to all if there are fewer."""

    def once():
        began, rows, after = time.perf_counter(), 0, ""
        while after is not None and rows < 50:
            page = read(after=after)
            rows += len(page.accounts if hasattr(page, "accounts") else page.items)
            after = page.next
        if rows < least:
            raise Failed(f"{read} found nothing")
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(_TRIES))


def _fill(session, accounts, numbers, tagged):
    """Run one item of each function, and store these as completed. Returns their middle time."""
    each = len(FUNCTIONS)
    openers = opening(accounts)._replace(turn=each, limit=False)
    for turn in openers.calls(range(accounts * each)):
        for _ in session.handling(session.publish(len(turn), openers)):
            time.sleep(0.02)
    session.settle()
    session.processes["dequeue"].stop()
    with open_backend(load_config(session.config_file)) as backend:
        database = backend.databases[backend.config.default_database]
        midway_ms = store_completed(database, long_tail(accounts), numbers, tagged)
    session.processes["dequeue"].start()
    session.await_services()
    session.settle(30)
    return midway_ms


def _search(bench, queue):
    found, every = {}, bench.sized(_ITEMS_TO_A_TAG)
    stored, first = 0, 1 << 30  # past the numbers of the items that really run
    with (
        bench.session(queue, roles="dequeue,metadata,admin") as session,
        Admin(session.config_file) as admin,
    ):
        for share, total in ((10, _FEW_ITEMS), (1, _MANY_ITEMS)):
            accounts = max(1, bench.accounts // share)
            numbers = range(first, first + bench.sized(total) - stored)
            midway_ms = _fill(session, accounts, numbers, every)
            first, stored, middle = numbers.stop, stored + len(numbers), numbers[len(numbers) // 2]
            progress(f"stored {stored:,} items")
            searches = {
                "common tag": {"tag": "sample"},
                "rare tag": {"tag": f"order:{middle // every * every}"},
                "function": {"function": FUNCTIONS[1]},
                "state": {"state": "completed"},
                "absent state": {"state": "dead"},
                "time": {"until": to_datetime(midway_ms)},
            }
            reads = {name: partial(admin.search, **each) for name, each in searches.items()}
            lists = {
                "accounts": admin.accounts,
                "an account's items": partial(admin.items, "tail-3"),
                "id": partial(admin.find, f"item-{middle}"),
            }
            times = {
                name: _page_ms(read, name != "absent state")
                for name, read in (reads | lists).items()
            }
            found[f"{queue}, {stored:,} items"] = times
    few, many = found.values()
    bench.result("search", queue, max(many[name] for name in searches))
    bench.result("pages", queue, max(many[name] / few[name] for name in lists))
    return found


def run(bench):
    return {"ms for a page": bench.by_subject(_search)}


def _cost(bench, queue):
    plain, count = long_tail(bench.accounts), bench.items(_COST_ITEMS)
    with (
        bench.session(queue) as whole,
        bench.session(queue, serving="benchmarks.programs.without_search") as bare,
    ):
        sessions = {f"{queue} with": whole, f"{queue} without": bare}
        for session in sessions.values():
            session.warm(bench.accounts, opening(bench.accounts))
            session.warm(bench.sized(WARM_ITEMS), plain)
            session.settle()
        cases = {name: partial(each.timed, count, plain) for name, each in sessions.items()}
        runs = bench.alternate(cases, _COST_RUNS)
    if len(runs) == len(cases):
        # Pair by pair, since the machine's speed drifts by more than what is measured.
        pairs = zip(*runs.values(), strict=True)
        slower = statistics.median(1 - bare["seconds"] / whole["seconds"] for whole, bare in pairs)
        bench.result("search-cost", queue, 100 * slower)
    return {
        name: {"items_per_second": each["items_per_second"]} | each["cpu_us_per_item"]
        for name, each in medians(runs).items()
    }


def run_cost(bench):
    return {"rate, and CPU µs an item": bench.by_subject(_cost)}

"""How long a page of a search takes among very many items, and what search and usage cost."""

import statistics
import time
from datetime import UTC, datetime
from functools import partial

from benchmarks.bench import WARM_ITEMS, medians, progress
from benchmarks.programs.workloads import BULK, FUNCTIONS, long_tail, opening
from fairlane import Admin

_FEW_ITEMS, _MANY_ITEMS = 1_000_000, 10_000_000
_ITEMS_TO_A_TAG = 10_000
_TRIES = 5
_TURNS_AHEAD = 4

_COST_ITEMS = 50_000  # so that each run has one lap of usage
_COST_RUNS = 9


def _page_ms(read):
    """The median time to the first 50 rows, or to all if there are fewer."""

    def once():
        began, rows, after = time.perf_counter(), 0, ""
        while after is not None and rows < 50:
            page = read(after=after)
            rows += len(page.accounts if hasattr(page, "accounts") else page.items)
            after = page.next
        return 1000 * (time.perf_counter() - began)

    return statistics.median(once() for _ in range(_TRIES))


def _complete(session, count, workload):
    """With few at a time under way, since items that have to be filed take much longer."""
    turns = []
    for turn in workload.calls(range(count)):
        turns.append(session.publish(len(turn), workload))
        for _ in session.handling(turns.pop(0)) if len(turns) > _TURNS_AHEAD else ():
            time.sleep(0.05)
    session.finish()


def _search(bench, queue):
    found, every = {}, bench.sized(_ITEMS_TO_A_TAG)
    workload = long_tail(bench.accounts)._replace(batch=BULK.batch, tagged=every)
    with (
        bench.session(queue, roles="dequeue,metadata,admin") as session,
        Admin(session.config_file) as admin,
    ):
        for share, total in ((10, _FEW_ITEMS), (1, _MANY_ITEMS)):
            accounts = max(1, bench.accounts // share)
            session.warm(accounts, opening(accounts))
            own = workload._replace(accounts=accounts)
            _complete(session, bench.sized(total) // 2, own)
            midway = datetime.now(UTC)
            _complete(session, max(1, bench.sized(total) - session.issued), own)
            session.settle(30)
            progress(f"completed {session.issued:,} items")
            searches = {
                "common tag": {"tag": "sample"},
                "rare tag": {"tag": f"order:{session.issued // every // 2 * every}"},
                "function": {"function": FUNCTIONS[1]},
                "state": {"state": "completed"},
                "absent state": {"state": "dead"},
                "time": {"until": midway},
            }
            reads = {name: partial(admin.search, **each) for name, each in searches.items()}
            lists = {
                "accounts": admin.accounts,
                "an account's items": partial(admin.items, "tail-3"),
                "id": partial(admin.find, f"item-{session.issued // 3}"),
            }
            times = {name: _page_ms(read) for name, read in (reads | lists).items()}
            found[f"{queue}, {session.issued:,} items"] = times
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

"""The list of accounts is in order across pages, and idle accounts add little to its cost."""

import pytest

from fairlane._capture import MemoryAdmin
from fairlane._operations import Operations, account_list
from fairlane.dequeue.views import totals
from tests.support.moving import MovingRig, rig_on

ORDERS = ("name", "queued", "running", "dead", "executor_time", "oldest_wait")


def add_idle(rig, numbers):
    rig.publish(*({"type": "configure", "account": f"Idle{n}", "weight": 2} for n in numbers))
    rig.pump()


def reads(rig):
    return sum(x.stats.reads + x.stats.rows for x in rig.engines.values())


def add_busy(rig):
    for n in range(1, 5):
        rig.enqueue(f"{'az'[n % 2]}-busy{n}", f"f{n}", count=3 * n, tier=("free", "pro")[n % 2])
        rig.advance(1)
        rig.settle(rig.lease(n % 3 + 1, functions=[f"f{n}"]), "fail", fatal=True, held=n)
        rig.lease(5 - n, functions=[f"f{n}"], ttl=600)
        if n == 2:
            rig.file_pending()
    rig.command("configure", "paused", paused=True)
    rig.enqueue("paused", count=20, key="k", delay=10**6)


@pytest.mark.parametrize("engine", ["simulated", "fdb"])
@pytest.mark.parametrize("few", [2, 99])
def test_pages_follow_each_order(request, engine, few, monkeypatch):
    monkeypatch.setattr(account_list, "_FEW_ACTIVE", few)
    with rig_on(engine, request) as rig:
        add_idle(rig, range(4))
        add_busy(rig)
        rows = rig.operations.accounts().accounts
        monkeypatch.setattr(account_list, "_MOST_READ", few)
        for order in ORDERS:
            ranked = sorted(rows, key=lambda x: -(getattr(x, order, 0) or 0))
            for search, reverse in (("", False), ("", True), ("Y", False), ("1", True)):
                wanted = [x.account for x in ranked if search.lower() in x.account.lower()]
                names, after = [], None
                while after or not names:
                    page = rig.operations.accounts(
                        search, order=order, reverse=reverse, after=after, limit=2
                    )
                    names, after = names + [x.account for x in page.accounts], page.next
                    assert page.total == (None if search and few < len(rows) else len(wanted))
                assert names == (wanted[::-1] if reverse else wanted), (order, search, reverse)


def test_ten_times_the_idle_accounts_cost_at_most_twice_the_reads():
    rig, costs = MovingRig(), []
    add_busy(rig)

    def cost(**arguments):
        before = reads(rig)
        rig.operations.accounts(limit=5, **arguments)
        return reads(rig) - before

    for numbers in (range(100), range(100, 1_000)):
        add_idle(rig, numbers)
        costs.append([cost(order=order) for order in ("queued", "running", "dead", "oldest_wait")])
    assert all(large <= 2 * small for small, large in zip(*costs, strict=True)), costs
    assert cost(search="busy") <= costs[0][0] + 1_100  # one short row for each account


@pytest.mark.parametrize("asked", [{"search": "z-busy"}, {"order": "executor_time"}], ids=str)
def test_a_request_reads_only_so_many_accounts_and_admin_goes_on(asked, monkeypatch):
    monkeypatch.setattr(account_list, "_MOST_READ", 50)
    monkeypatch.setattr(totals, "_ACCOUNT_ROWS", 100)
    rig, costs = MovingRig(), []
    add_busy(rig)
    wanted = rig.operations.accounts(limit=1, **asked).accounts[0].account
    for numbers in (range(100), range(100, 1_000)):
        add_idle(rig, numbers)
        before = reads(rig)
        page = Operations(rig.backend).accounts(limit=1, **asked)
        costs.append(reads(rig) - before)
        assert page.accounts or page.next
        assert MemoryAdmin(rig, rig.pump).accounts(limit=1, **asked).accounts[0].account == wanted
    assert costs[1] <= 2 * costs[0], costs

"""Two databases' rounds on real threads, while their commits fail, land unheard or are slow."""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from random import Random

import pytest

from fairlane.dequeue.threads import _Rounds
from fairlane.runtime.retries import RetryPacer
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.moving import MovingRig

ITEMS, LIMIT = 60, 3


def flaky(engine, rng, halted):
    transact = engine.transact

    def commit(work, **options):
        luck = 1 if halted.is_set() else rng.random()

        def slowly(tx):
            value = work(tx)
            time.sleep(rng.random() / 500)
            if luck < 0.05:
                raise Unavailable("it did not land")
            return value

        value = transact(slowly, **options)
        if luck < 0.1:
            raise Unavailable("it landed")
        return value

    engine.transact = commit


@pytest.fixture
def quick_switches(monkeypatch):
    monkeypatch.setattr(RetryPacer, "failed", lambda *_: 0.001)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("seed", range(3))
def test_each_item_completes_once_within_its_limit_and_all_are_answered(seed):
    rig, supervisor = MovingRig(seed=seed), Supervisor()
    for tier in ("free", "pro"):
        rig.command("configure", tier, tier=tier, concurrency=LIMIT)
        rig.enqueue(tier, count=ITEMS, id=tier)
    service, done, held, lock = rig.service, [], Counter(), threading.Lock()
    for name, owner in service.owners.items():
        flaky(owner.database.engine, Random(f"{seed}{name}"), supervisor.halted)
        rounds = _Rounds(service, owner, supervisor.halted)
        supervisor.wake_at_finish(rounds.wake)
        for _ in range(2):
            supervisor.start(name, rounds.run)

    def complete(lease):
        ((_, answer),) = service.report([Result(lease.token, "complete")]).values()
        return answer.result(20)[0].status

    def execute(number):
        deadline = time.monotonic() + 60
        while len(done) < 2 * ITEMS and not supervisor.halted.is_set():
            assert time.monotonic() < deadline
            ask = service.ask(LeaseRequest(f"e{number}", 2))
            wait([ask.answer], 0.02)
            service.asks.close(ask)
            leases = ask.answer.result(20)
            with lock:
                held.update(lease.account for lease in leases)
                assert max(held.values(), default=0) <= LIMIT
            for lease in leases:
                with lock:
                    held[lease.account] -= 1
                while (status := complete(lease)) == "retry" and not supervisor.halted.is_set():
                    pass
                assert status == "ok"
                done.append(lease.id)
            with suppress(Unavailable):
                assert service.owners["free"].run(lambda _: number) == number

    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(execute, range(4)))
    finally:
        supervisor.finish()
    assert len(done) == len(set(done)) == 2 * ITEMS
    assert not any(thread.is_alive() for thread in supervisor._threads)
    assert rig.operations.check().problems == []

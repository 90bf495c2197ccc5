"""Step results go to the service in parts, on two threads."""

import asyncio
import threading
from collections import Counter
from itertools import chain

from fairlane.executor.stepping import Stepper
from fairlane.executor.workflows.channel import StepSender
from fairlane.schemas.leases import LOST, RETRY, Result, ResultStatus
from tests.support.moving import MovingRig
from tests.workflows.support import RigApp

PATIENCE = 20


def echo(results):
    return [ResultStatus(each.token) for each in results]


def post(sender, count):
    """Each result's answer. A second one would raise."""
    answers = [asyncio.get_running_loop().create_future() for _ in range(count)]
    for number, answer in enumerate(answers):
        sender.post(Result(str(number), "step"), answer.set_result, False)
    return answers


def exchange(send, count, on_failure=None):
    async def main():
        sender = StepSender(send, on_failure, 0, bool)
        try:
            return await asyncio.wait_for(asyncio.gather(*post(sender, count)), PATIENCE)
        finally:
            sender.close()

    return asyncio.run(main())


def test_a_few_results_share_one_request():
    sizes = []
    exchange(lambda results: sizes.append(len(results)) or echo(results), 100)
    assert sizes == [100]


def test_a_slow_part_holds_up_no_other_and_each_result_gets_its_own_answer():
    parts, last_sent = [], threading.Event()

    def send(results):
        parts.append(numbers := [int(each.token) for each in results])
        if 899 in numbers:
            last_sent.set()
        elif 0 in numbers:
            last_sent.wait(PATIENCE)
        return echo(results)

    assert [int(each.status) for each in exchange(send, 900)] == list(range(900))
    assert list(chain.from_iterable(sorted(parts))) == list(range(900))
    assert max(map(len, parts)) == 300


def test_a_request_that_raises_loses_only_its_own_part():
    failures, error = [], ValueError()

    def send(results):
        if results[0].token == "0":
            raise error
        return echo(results)

    answers = exchange(send, 900, failures.append)
    assert answers == [LOST] * 300 + [ResultStatus(str(n)) for n in range(300, 900)]
    assert failures == [error]


def test_closing_sends_the_parts_that_are_left_and_ends_both_threads():
    closed, threads = threading.Event(), set()
    both_sending = threading.Barrier(3, timeout=PATIENCE)

    def send(results):
        if not closed.is_set():
            threads.add(threading.current_thread())
            both_sending.wait()
            closed.wait(PATIENCE)
        return echo(results)

    async def main():
        answers = post(sender := StepSender(send, None, 0, bool), 900)
        await asyncio.to_thread(both_sending.wait)
        sender.close()
        closed.set()
        await asyncio.wait_for(asyncio.gather(*answers), PATIENCE)

    asyncio.run(main())
    for thread in threads:
        thread.join(PATIENCE)
    assert [each.is_alive() for each in threads] == [False, False]


def test_nothing_of_a_run_overtakes_its_step_result(monkeypatch):
    monkeypatch.setattr("fairlane.executor.workflows.channel._FEW_RESULTS", 1)
    app, lock, pause = RigApp(rig := MovingRig()), threading.Lock(), threading.Event()
    under_way, overtaken, requests = Counter(), [], []

    @app.workflow
    async def flow(run):
        async def branch(number):
            await asyncio.sleep(number / 500)  # so that it ends while another's result is sent
            return await app.note((run.data, number), number)

        values = await asyncio.gather(*(run.step(f"s{n}", branch, n) for n in range(4)))
        if run.data % 2:
            await run.sleep("rest", 60)
        return values

    def send(results):
        tokens = [each.token for each in results]
        with lock:
            under_way.update(tokens)
            overtaken.extend(each for each in tokens if under_way[each] > 1)
            requests.append(tokens)
            number = len(requests)
        pause.wait(number % 2 / 50)
        with lock:
            under_way.subtract(tokens)
            refused = number == 3 and results[0].outcome == "step"
            return [RETRY] * len(results) if refused else rig.service.settle(results)

    async def main(leases):
        async def run(job):
            (status,) = await asyncio.to_thread(send, [await stepper.run(job, lambda _: None)])
            return status.status

        await (stepper := Stepper(app.executor, send)).open()
        try:
            return await asyncio.gather(*map(run, stepper.jobs(leases)))
        finally:
            await stepper.close()

    for number in range(12):
        rig.enqueue("acme", "flow", id=f"r{number}", data=number, tier="free")
    rig.pump()
    leases = rig.lease(12, workflows=app.executor._lease_request().workflows)
    assert asyncio.run(main(leases)) == ["ok"] * 12
    assert overtaken == []
    rig.wait(60)
    assert app.drain() == 6
    assert [app.result(f"r{number}") for number in range(12)] == [[0, 1, 2, 3]] * 12
    assert list(app.ran.values()) == [1] * 48

"""An executor and a queue in memory, or on a rig, for running workflows."""

import asyncio
import json
from collections import Counter
from functools import partial

from fairlane import Executor
from fairlane.executor.stepping import Stepper
from fairlane.testing import MemoryQueue
from tests.support.sweeping import sweep

DAY = 86_400


class Steps:
    """Functions for steps, which count their runs."""

    def __init__(self, **options):
        self.executor = Executor(**options)
        self.ran = Counter()

    def workflow(self, handler=None, name="flow", **options):
        if handler is None:
            return partial(self.workflow, name=name, **options)
        return self.executor.workflow(name, keep_result=True, **options)(handler)

    async def note(self, what, value=None):
        self.ran[what] += 1
        return what if value is None else value

    async def step(self, run, name, value=None):
        return await run.step(name, self.note, name, value)


class App(Steps):
    def __init__(self, **options):
        super().__init__(**options)
        self.queue = MemoryQueue()
        self.producer = self.queue.producer()

    def start(self, data=None, id="r", within=0, **options):
        self.producer.enqueue("acme", "flow", data, id=id, **options)
        return self.drain(within, id)

    def drain(self, within=0, id="r"):
        self.queue.drain(self.executor, within=within)
        return self.explain(id)

    def signal(self, name, data=None, id="r", **options):
        self.producer.signal("acme", "flow", id, name, data, **options)

    def explain(self, id="r", function="flow"):
        return self.queue.explain("acme", function, id)

    def configure(self, **settings):
        self.producer.enqueue_many([{"type": "configure", "account": "acme", **settings}])

    def deploy(self):
        self.executor = Executor()


class RigApp(Steps):
    """The production runner on a MovingRig. `send` stands between it and the service."""

    def __init__(self, rig):
        super().__init__()
        self.rig = rig
        self.send = lambda results: rig.service.settle(results)

    def start(self, data=None, id="r", **fields):
        self.rig.enqueue("acme", "flow", id=id, data=data, tier="free", **fields)
        self.drain()

    def signal(self, name, data=None, id="r", **fields):
        event = {"type": "signal", "account": "acme", "function": "flow", "id": id}
        self.rig.publish(event | {"name": name, "data": data} | fields)

    def explain(self, id="r", function="flow"):
        return self.rig.operations.explain("acme", function, id)

    def result(self, id="r"):
        told = self.explain(id)
        assert told.state == "completed", told
        return json.loads(bytes(told.result))

    def drain(self, pump=True, most=10_000):
        """Run what is due, one lease at a time. Return how many there were."""
        return asyncio.run(self._drain(pump, most))

    async def _drain(self, pump, most):
        rig, runs = self.rig, 0
        stepper = Stepper(self.executor, lambda results: self.send(results))
        request = self.executor._lease_request()
        await stepper.open()
        try:
            while runs < most:
                if pump:
                    rig.pump()
                leases = rig.lease(functions=request.functions, workflows=request.workflows)
                if not leases:
                    break
                (job,) = stepper.jobs(leases)
                result = await stepper.run(job, lambda _: None)
                while self.send([result])[0].status == "retry":
                    rig.step()
                stepper.check()
                runs += 1
        finally:
            await stepper.close()
        return runs

    def sweep(self, seconds):
        sweep(self.rig, seconds)

"""Workflows, run by an executor that speaks the documented calls and may stop between any two."""

import json
from contextlib import suppress
from itertools import count

import msgspec

from fairlane.ingest.log.seam import Entry
from fairlane.schemas.leases import Result
from fairlane.schemas.routes import Topic
from tests.simulation.history import Broken
from tests.simulation.workflow_promises import FUNCTIONS, Judge

_FAR_SECONDS = 500
_PADDING = (0, 0, 0, 3_000, 9_000)


class _Stopped(Exception):
    pass


class Workflows:
    def __init__(self, world, executor):
        self.judge = Judge(world.history)
        self._world = world
        self._executor = executor
        self._serials = count()
        self._running = self.leases = 0

    def open(self):
        """No run is to be a dead letter merely because its executors kept stopping."""
        for function in FUNCTIONS:
            self._send({"type": "defaults", "function": function, "max_expiries": 1_000})

    def produce(self):
        world = self._world
        while world.stormy:
            world.start(self._tell_a_story, f"w{next(self._serials)}")
            world.scheduler.sleep(world.rng.randrange(300, 1_500))

    def finish(self):
        """With no limit left, every run that was not cancelled completes."""
        for _ in range(60):
            if not self.judge.unfinished():
                return
            self._executor.lease(20, ttl=30, functions=list(FUNCTIONS))
            self._world.scheduler.sleep(700)
        raise Broken(12, f"the runs {self.judge.unfinished()} never completed")

    def start(self, lease, asked):
        """`lease` is as the HTTP reply has it."""
        self.leases += 1
        self.judge.leased(lease["data"].get("parent", lease["id"]), asked)
        self._running += 1
        stretch = _Stretch(self, self._world, self._executor, lease, asked)
        self._world.start(self._run, stretch.flow if lease["function"] == "flow" else stretch.child)

    def await_rest(self):
        while self._running:
            self._world.scheduler.sleep(20)

    def _run(self, work):
        with suppress(_Stopped):
            work()
        self._running -= 1

    def value(self):
        return f"{next(self._serials)} " + "x" * self._world.rng.choice(_PADDING)

    def _tell_a_story(self, id):
        world, rng = self._world, self._world.rng
        account, cancels = rng.choice(world.accounts), rng.random() < 0.15
        steps = rng.choices(("step", "step", "sleep", "signal", "map"), k=rng.randint(2, 7))
        story = self.judge.add(id, account)
        own = {"account": account, "function": "flow", "id": id}
        events = [own | {"data": {"steps": steps, "cancels": cancels}}]
        for number in range(steps.count("signal")):
            story.signals.add(data := self.value())
            signal = own | {"type": "signal", "name": "go", "data": data, "signal_id": str(number)}
            events += [signal] * rng.choice((1, 2))
        if len(events) > 1 and rng.random() < 0.3:
            self._send(events.pop())  # ahead of its run
        story.enqueued = len(world.history.trace)
        for event in events:
            self._send(event)
            world.scheduler.sleep(rng.choice((1, 100, 900)))
        if cancels:
            world.scheduler.sleep(rng.randrange(2_000))
            self._send(own | {"type": "cancel", "force": rng.random() < 0.3})
            story.cancelled = True

    def _send(self, event):
        world, rng = self._world, self._world.rng
        topic = Topic(rng.choice(list(world.engines)), "events")
        world.history.note("publishing", str(event)[:200])
        world.scheduler.time_ms += 1
        world.append([Entry(topic, rng.choice("abcd"), json.dumps(event).encode())], False)


class _Stretch:
    def __init__(self, workflows, world, executor, lease, asked):
        self._workflows, self._judge = workflows, workflows.judge
        self._world, self._executor = world, executor
        self._lease, self._id, self._asked = lease, lease["id"], asked
        self._database = lease["token"].partition(".")[0]
        self._last, self._ends, self._cursor, self._more = {}, {}, 0, False

    def child(self):
        data = self._lease["data"]
        if data["far"]:
            self._judge.started_far_child(data["parent"])
        self._request(outcome="complete", result=msgspec.Raw(json.dumps([data]).encode()))

    def flow(self):
        self._take(self._lease["steps"])
        while self._more:
            self._world.reached["journal in pages"] += 1
            self._change()
        signals = []
        for number, kind in enumerate(self._lease["data"]["steps"]):
            name = f"{kind} {number}"
            if self._last.get(name, {}).get("state") != "done":
                self._judge.running(self._id, name, self._asked)
                getattr(self, f"_{kind}")(name)
            if kind == "signal":
                signals.append(self._last[name]["value"])
                self._judge.received(self._id, signals)
            elif kind == "map" and not self._lease["data"]["cancels"]:
                self._judge.gathered(
                    self._id, self._datas(), [x.get("value") for x in self._ends[name]]
                )
        self._judge.stories[self._id].completed = True
        self._world.reached["workflow"] += 1
        self._request(outcome="complete")

    def _step(self, name):
        value = self._workflows.value()
        while name not in self._last:
            self._change({"name": name, "kind": "step", "held": 0, "value": value})

    def _sleep(self, name):
        self._wait({"name": name, "kind": "sleep", "delay": 0.4})

    def _signal(self, name):
        self._wait({"name": name, "kind": "signal", "signal": "go"})

    def _datas(self):
        far = self._lease["data"]["cancels"]
        return [{"parent": self._id, "far": far, "padding": "x" * size} for size in (0, 2_500, 1)]

    def _map(self, name):
        datas = self._datas()
        options = {"delay": _FAR_SECONDS} if self._lease["data"]["cancels"] else {}
        change = {"name": name, "kind": "map", "function": "child", "size": len(datas)}
        while (created := self._last.get(name, {}).get("created", 0)) < len(datas):
            own = {"datas": datas[created:][:2], "options": options, "last": self._last.get(name)}
            if not self._change(change | own):
                self._park()
        self._wait({"name": name, "kind": "map"})

    def _wait(self, change):
        name = change["name"]
        while self._last.get(name, {}).get("state") != "done":
            if not self._change(change | {"last": self._last.get(name)}):
                self._park({"name": name, "kind": change["kind"], "last": self._last[name]})

    def _park(self, *waits):
        self._world.reached["parked"] += 1
        self._request(outcome="park", cursor=self._cursor, steps=waits)
        raise _Stopped

    def _change(self, *changes):
        """Say whether the journal has grown."""
        reply = self._request(outcome="step", cursor=self._cursor, steps=changes)
        if reply.get("cancelled"):
            self._request(outcome="release")
        if reply["status"] == "invalid":
            raise Broken(12, f"{self._id}: {reply['error']}")
        if "steps" not in reply:
            raise _Stopped
        self._take(reply["steps"])
        while self._more:
            self._change()
        return bool(reply["steps"].get("entries"))

    def _take(self, steps):
        self._cursor, self._more = steps.get("cursor", 0), steps.get("more", False)
        for entry in steps.get("entries", ()):
            name, ends = entry["name"], entry.pop("ends", [])
            self._last[name] = entry
            self._ends.setdefault(name, [])[entry.get("collected", 0) - len(ends) :] = ends
            if entry["state"] == "done":
                outcome = str(entry.get("value"))[:20]
                self._judge.told(self._id, name, outcome, self._database, self._asked)

    def _request(self, **fields):
        world, rng = self._world, self._world.rng
        if "result" in fields:
            result = Result(self._lease["token"], **fields)
        else:
            text = json.dumps({"token": self._lease["token"], **fields})
            result = msgspec.json.decode(text, type=Result)
        if world.stormy:
            world.scheduler.sleep(rng.choice((0, 0, 0, 20, 20, 200)))
            if rng.random() < 0.03:
                raise _Stopped
        while True:
            (reply,), self._database = self._executor.report([result])
            if reply["status"] != "retry" and not (world.stormy and rng.random() < 0.1):
                return reply
            world.scheduler.sleep(rng.randrange(20, 300))

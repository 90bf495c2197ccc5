"""The scenes, each judged by its feature's promise. Each judge yields its breaches.

An executor may never hear of a lease, or of the answer to its result. So a lease that was seen
proves a start, but only the item's own record says how it ended and when it first started.
"""

from collections import Counter, defaultdict
from datetime import datetime

from tests.chaos.audit import ROUNDING, ended_once, most_at_once, out_of_order
from tests.chaos.load import SCENE_SETTINGS
from tests.chaos.scenes import PAUSE_SECONDS

_RUNS_KEPT = 10
_DROPPED = ("skipped", "cancelled")
_PURGED = ("cancelled", None)  # an item that was purged in the log may leave nothing
# How these parts may end. All others end as their data tells the handler.
_STATES = {
    "debounce": {"dropped": ("skipped",), "middle": ("completed", "skipped")},
    "replace": {"dropped": ("skipped",), "middle": ("completed", *_DROPPED)},
    "skip": {"newcomer": ("completed", "skipped")},
    "deadline": dict.fromkeys(("brief", "short", "long"), ("completed", "skipped")),
    "force": {"stuck": ("cancelled",)},
    "purge": {"dropped": _PURGED, "running": ("completed", *_PURGED)},
    "erase": dict.fromkeys(("done", "running", "dropped"), (None,)),
}


def audit_scenes(scenes, by_item, reports):
    """`by_item` has each item's leases, and `reports` is a `Reports`."""
    rows, ticks = {}, defaultdict(list)
    for function in SCENE_SETTINGS:
        rows |= reports.search(function=function)
    for item in {*rows, *by_item}:
        if item[1] == "tick":
            ticks[item[2].partition("@")[0]].append(item)
    for scene in scenes:
        if scene.certain:
            judge = _Judge(scene, by_item, rows, ticks[scene.name], reports)
            for breach in judge.breaches():
                yield f"{scene.kind} in {scene.account}, {scene.name}: {breach}"


class _Judge:
    def __init__(self, scene, by_item, rows, ticks, reports):
        self.scene, self.cues, self.reports = scene, scene.cues, reports
        self.items = {k: cue.item for k, cue in self.cues.items() if "type" not in cue.event}
        self.items |= {item[2].partition("@")[2]: item for item in sorted(ticks)}
        self.leases = {part: by_item.get(item, []) for part, item in self.items.items()}
        self.rows = {part: rows.get(item) for part, item in self.items.items()}

    def breaches(self):
        wrong = [breach for part in self.items for breach in self._ended(part)]
        # The rest take it that each item has ended as it may.
        return wrong or getattr(self, f"_{self.scene.kind}", list)()

    def _ended(self, part):
        row, leases = self.rows[part], self.leases[part]
        event = self.cues.get(part, self.cues.get("start")).event
        ordered = "dead" if event["data"]["ending"] == "fatal" else "completed"
        states = _STATES.get(self.scene.kind, {}).get(part, (ordered,))
        if self.scene.kind == "group" and "end" in self.cues and part != "then":
            states = (ordered, "cancelled")
        if (state := row and row.state) not in states:
            yield f"search gives {part} as {state}, and not one of {states}: {leases}"
        elif part == "dropped" and leases:
            yield f"an item that was to be dropped has run: {leases}"
        elif state == "completed" and not any(each.outcome == "complete" for each in leases):
            yield f"{part} is completed, but never ran to its end"
        elif state == "completed" and row.tags != [self.scene.name]:
            yield f"{part} has the tags {row.tags}"
        yield from ended_once(part, [each for each in leases if each.outcome == "complete"], leases)
        wait = event.get("delay", 0) + event.get("debounce", 0)
        if wait:
            yield from self._not_before(part, self.cues[part].sent_at + wait, "it was due")

    def _not_before(self, part, moment, what):
        if any(each.granted_at < moment - ROUNDING for each in self.leases[part]):
            yield f"{part} started before {what} at {moment}: {self.leases[part]}"

    def _first_start(self, part):
        history = self.rows[part].history
        return history[0].started_at.timestamp() if 0 < len(history) < _RUNS_KEPT else None

    def _in_order(self):
        """Also one at a time."""
        if len(holders := most_at_once([x for own in self.leases.values() for x in own])) > 1:
            yield f"its key had two live leases: {holders}"
        cues = {part: self.cues[part] for part in self.items}
        yield from out_of_order(
            [(cue.sent_at, cue.acknowledged_at, self.leases[part]) for part, cue in cues.items()]
        )

    _debounce = _replace = _in_order

    def _skip(self):
        holder = self.cues["holder"]
        return self._not_before("newcomer", holder.sent_at + holder.event["delay"], "its key freed")

    def _deadline(self):
        for part, cue in self.cues.items():
            within, row, started_at = cue.event["start_within"], self.rows[part], None
            if row.state == "completed":
                started_at = self._first_start(part)
            elif any(each.accepted and each.outcome != "release" for each in self.leases[part]):
                yield f"{part} was skipped after it had started: {self.leases[part]}"
            elif row.ended_at.timestamp() < cue.sent_at + within - ROUNDING:
                yield f"{part} was skipped before its deadline: {row}"
            if started_at and started_at > cue.acknowledged_at + within + ROUNDING:
                yield f"{part} first started after its deadline: {cue}, {row}"

    def _priority(self):
        high, low = self._first_start("high"), self._first_start("low")
        if high and low and low < high:
            yield f"the lower priority started first: {self.rows}"

    def _group(self):
        members = [part for part in self.items if part != "then"]
        started_at = min(each.received_at for each in self.leases["then"])
        for part in members:
            if any(x.last_live_at > started_at for x in self.leases[part]):
                yield f"`then` started before {part} had ended: {self.leases[part]}"
        counts = Counter(self.rows[part].state for part in members)
        if (told := Counter(self.rows["then"].progress)) != counts:
            yield f"`then` was given the counts {told}, and not {counts}"

    def _schedule(self):
        start = self.cues["start"]
        times = {part: datetime.fromisoformat(part).timestamp() for part in self.items}
        for part, moment in times.items():
            yield from self._not_before(part, moment, "its time")
        if times:
            first, last = min(times.values()), max(times.values())
            on_time = start.sent_at - ROUNDING < first <= start.acknowledged_at + 1 + ROUNDING
            if not on_time or last - first + 1 != len(times):
                yield f"its ticks are not one for each second from {start}: {list(times)}"

    def _pause(self):
        until = self.cues["command"].sent_at + PAUSE_SECONDS
        for part in self.items:
            yield from self._not_before(part, until, "the pause ended")
        for own in self.leases["first"]:
            if own.accepted and own.outcome == "snooze":
                until = own.ending_at + own.delay - ROUNDING
                if any(own.received_at < x.granted_at < until for x in self.leases["second"]):
                    yield f"an item started in a handler's pause: {self.leases}"

    def _result(self):
        """The first attempt saves its token as progress. The second returns that and its own."""
        leases = self.leases["only"]
        failed, completed = (
            [x.token for x in leases if x.outcome == outcome and x.accepted]
            or [x.token for x in leases if x.outcome == outcome]
            for outcome in ("fail", "complete")
        )
        result = self.reports.explain(self.items["only"]).result
        if result not in [[saver, ender] for saver in failed for ender in completed]:
            yield f"its result {result} is not that of the runs which counted: {leases}"
        elif self.rows["only"].progress != result[0]:
            yield f"its progress is {self.rows['only'].progress}, and not {result[0]}"

    def _force(self):
        if any(each.asked_to_stop for each in self.leases["stuck"]):
            yield f"a lease outlived its forced cancel: {self.leases['stuck']}"

    def _erase(self):
        if not self.reports.erased(self.scene.account):
            yield "the erase has not finished"
        later = [(self.cues[part], own) for part, own in self.leases.items() if self.rows[part]]
        yield from out_of_order([(cue.sent_at, cue.acknowledged_at, own) for cue, own in later])

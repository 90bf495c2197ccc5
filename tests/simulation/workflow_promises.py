"""Promise 12, judged from the journals that executors saw. It imports nothing of Fairlane."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tests.simulation.history import Broken

FUNCTIONS = ("flow", "child")


@dataclass(eq=False)
class Fact:
    """How a step ended, as one lease was told."""

    outcome: object
    database: str
    asked: int  # the tick at which that lease was asked for
    told: int


@dataclass(eq=False)
class Story:
    account: str
    began: int  # the tick before its first event
    enqueued: int = 0  # the tick before its enqueue
    signals: set = field(default_factory=set)  # the data of those that were sent
    facts: dict = field(default_factory=lambda: defaultdict(list))  # by step
    cancelled: bool = False
    completed: bool = False


class Judge:
    def __init__(self, history):
        self.stories = {}  # by id
        self._history = history

    def add(self, id, account):
        self.stories[id] = Story(account, len(self._history.trace))
        return self.stories[id]

    def leased(self, id, asked):
        """The run, or a child of it."""
        story = self.stories[id]
        if any(story.enqueued < x.tick and x.settled < asked for x in self._sweeps(story)):
            raise Broken(11, f"{id} or a child of it started after a purge or an erase")

    def told(self, id, name, outcome, database, asked):
        story, tick = self.stories[id], self._history.note("step", id, name, outcome)
        for fact in story.facts[name]:
            if (
                fact.outcome != outcome
                and self._stands(story, fact)
                and not self._void(story, database, asked)
            ):
                raise Broken(12, f"step {name} of {id} ended as {fact.outcome}, then as {outcome}")
        story.facts[name].append(Fact(outcome, database, asked, tick))

    def running(self, id, name, asked):
        """A lease that was asked for at that tick has found no end of the step in its journal."""
        story = self.stories[id]
        if any(x.told < asked and self._stands(story, x) for x in story.facts[name]):
            raise Broken(12, f"step {name} of {id} was stored, and runs again")

    def received(self, id, signals):
        """All that one journal has received."""
        for data, count in Counter(signals).items():
            if count > 1 or data not in self.stories[id].signals:
                raise Broken(12, f"{id} has received the signal {str(data)[:20]} {count} times")

    def gathered(self, id, datas, values):
        if values != [[data] for data in datas]:
            raise Broken(12, f"the children of {id} gave {values!s:.200}")

    def started_far_child(self, id):
        """It was not due until long after its parent's cancel."""
        if self.stories[id].cancelled:
            raise Broken(12, f"a child of {id} outlived its parent's cancel")

    def unfinished(self):
        """A purge or an erase may have taken a run, or a signal that it waits for."""
        return [
            id
            for id, story in self.stories.items()
            if not (story.completed or story.cancelled)
            and not any(story.began < each.tick for each in self._sweeps(story))
        ]

    def _sweeps(self, story):
        scopes = (story.account,), (story.account, "default")
        return [each for each in self._history.sweeps if each.named_scope in scopes]

    def _erased(self, story, asked):
        erases = self._history.unannounced(story.account, story.began)
        return any(each.settled > asked for each in erases)

    def _void(self, story, database, asked):
        """Whether that lease's database has been lost since. It may still answer for a while."""
        losses = self._history.losses
        return any(t > asked and d == database and story.account in x for t, d, x in losses)

    def _stands(self, story, fact):
        """Unless an erase followed, or its database was lost before the log had the step."""
        history = self._history
        if self._erased(story, fact.asked):
            return False
        losses = [
            tick
            for tick, database, accounts in history.losses
            if tick > fact.asked and database == fact.database and story.account in accounts
        ]
        return not losses or any(
            database == fact.database and fact.told <= began and ended < losses[0]
            for database, began, ended in history.relays
        )

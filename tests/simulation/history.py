"""What users saw: events in the log, leases, results and losses. It imports nothing of Fairlane.

A tick orders observations. Times are the true clock's unless they are named `local`.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from math import inf

_LEVELS = ("account", "env", "function", "key")
_REVOKERS = ("forced move", "replay")


@dataclass(eq=False)
class Event:
    fields: dict
    place: tuple  # topic and partition
    tick: int
    time_ms: int
    settled: float = inf  # the tick from which it is known to have been applied
    certain: bool = True  # false for a schedule's tick that a replay need not bring back
    erasures: int = 0  # how often its account had been erased
    announced: float = inf  # of an erase: when a publish of it, or of a later one, returned

    @property
    def kind(self):
        return self.fields.get("type", "enqueue")

    @property
    def rule(self):
        return "debounce" if "debounce" in self.fields else self.fields.get("singleton")

    @cached_property
    def order(self):
        """Stamps are in the order of publication, and a record's events in their own."""
        return self.time_ms, self.tick

    @property
    def due_ms(self):
        """At the latest: `max_delay` may bring it forward."""
        if "at" in self.fields:
            return round(datetime.fromisoformat(self.fields["at"]).timestamp() * 1000)
        return self.time_ms + round(self.fields.get("delay", self.fields.get("debounce", 0)) * 1000)

    @cached_property
    def identity(self):
        fields = self.fields
        name = fields.get("id") or fields["data"]["serial"]
        return (
            fields["account"],
            fields.get("env", "default"),
            fields["function"],
            name,
            self.erasures,
        )

    @cached_property
    def scopes(self):
        """Its account, environment, function and key."""
        path = (*self.identity[:3], self.fields.get("key"))
        return [path[:size] for size in range(1, 5 if path[3] else 4)]

    def covers(self, enqueue):
        """Of a purge or an erase."""
        return enqueue.order < self.order and self.named_scope in enqueue.scopes

    @property
    def named_scope(self):
        """Of a configure, a purge or an erase."""
        return tuple(self.fields[name] for name in _LEVELS if name in self.fields)


@dataclass(eq=False)
class Ending:
    """The result with which an executor ended a lease, sent until it was answered."""

    fields: dict
    sent: int
    sent_ms: int
    answered: float = inf
    answered_ms: float = inf
    status: str | None = None
    repeated: bool = False
    relayed: bool = False
    relayed_by: set = field(default_factory=set)


@dataclass(eq=False)
class Lease:
    enqueue: Event
    database: str
    attempt: int
    asked: int
    got: int
    start_ms: int
    local_start_ms: int
    expires_ms: int  # on the clock that granted or last extended it
    held: int  # up to this tick it is known to have been live
    ending: Ending | None = None
    group: dict | None = None  # the counts that a `then` was told
    voided: bool = False  # by an erase, or as its database was lost before its end was logged
    progress: object = None  # what it was given
    saves: list = field(default_factory=list)

    def did(self, *outcomes):
        """Whether it certainly ended so, for good."""
        return self.may_have(*outcomes) and self.ending.status == "ok" and not self.voided

    def may_have(self, *outcomes):
        ending = self.ending
        return (
            ending is not None
            and ending.fields["outcome"] in outcomes
            and (ending.status != "lost" or (ending.repeated and self.voided))
        )


@dataclass(eq=False)
class Save:
    """One sending of progress."""

    lease: Lease
    value: object
    sent: int
    taken: float = inf
    refused: bool = False


@dataclass
class Story:
    """Of one identity."""

    events: list = field(default_factory=list)
    leases: list = field(default_factory=list)

    def of(self, *kinds, before=inf):
        return [event for event in self.events if event.kind in kinds and event.tick < before]


class Broken(AssertionError):
    def __init__(self, promise, message):
        super().__init__(f"promise {promise}: {message}")
        self.promise = promise


class History:
    def __init__(self, clock, window_ms, skew_ms):
        self.window_ms = window_ms
        self.skew_ms = skew_ms  # the most that a process's clock is off
        self.trace = []
        self.events = []
        self.enqueues = {}  # by serial
        self.stories = defaultdict(Story)
        self.settings = defaultdict(list)  # configure events, by scope and setting
        self.group_cancels = {}  # the first one's tick, by account and group
        self.schedules = defaultdict(list)  # schedule and unschedule events, by account and id
        self.timed_pauses = []
        self.defaults = defaultdict(list)  # their events, by tier, function and setting
        self.tiers = {}  # each account's, when all was last quiet
        self.leases = []
        self.erases = defaultdict(list)  # by account
        self.sweeps = []  # purges and erases
        self.relays = []  # each one's database, and the ticks at which it began and ended
        self.trims = []  # ticks
        self.losses = []  # tick, database and accounts
        self.upheavals = []  # the ticks of moves and replays
        self.takeovers = []  # ticks
        self.switches = defaultdict(list)  # by account: the tick, and the two databases
        self.unseen_claims = []  # ticks of calls whose leases may have reached no executor
        self.drained_ms = 0  # when the last drain began
        self._clock = clock
        self._revoking = {}  # the tick up to which leases could be revoked

    @property
    def now_ms(self):
        return self._clock.now_ms()

    def note(self, *what):
        self.trace.append((self.now_ms, *what))
        return len(self.trace)

    def logged(self, place, value):
        record = json.loads(value)
        for fields in record if isinstance(record, list) else [record]:
            event = Event(fields, place, self.note(*place, fields), self.now_ms)
            self.events.append(event)
            event.erasures = len(self.erases[fields.get("account")])
            if "duration" in fields:
                # The settings' model sees only what the pause leaves behind.
                self.timed_pauses.append(event)
                fields = event.fields = fields | {"paused": None}
            if event.kind in ("schedule", "unschedule"):
                self.schedules[fields["account"], fields["id"]].append(event)
            elif event.kind == "configure":
                for name in fields:
                    if name not in (*_LEVELS, "type", "v", "duration"):
                        self.settings[event.named_scope, name].append(event)
            elif event.kind in ("purge", "erase"):
                self._sweep_away(event)
            elif event.kind == "cancel_group":
                self.group_cancels.setdefault((fields["account"], fields["id"]), event.tick)
            elif event.kind == "defaults":
                for name in fields.keys() - {"type", "v", "tier", "function"}:
                    self.defaults[fields.get("tier"), fields.get("function"), name].append(event)
            elif event.kind == "move":
                self.upheavals.append(event.tick)
            else:
                self.stories[event.identity].events.append(event)
                if event.kind == "enqueue":
                    self.enqueues[fields["data"]["serial"]] = event

    def _sweep_away(self, event):
        """A purge or an erase joins the story of each earlier enqueue in its scope."""
        scope = event.named_scope
        self.sweeps.append(event)
        for story in self.stories.values():
            if any(scope in each.scopes for each in story.of("enqueue")):
                story.events.append(event)
                for lease in story.leases:
                    lease.voided |= event.kind == "erase"
        if event.kind == "erase":
            self.erases[scope[0]].append(event)
            for (own, name), changes in self.settings.items():
                if own[0] == scope[0]:
                    changes.append(replace(event, fields={"type": "configure", name: None}))
                    self.events.append(changes[-1])
            for (account, _), changes in self.schedules.items():
                if account == scope[0]:
                    changes.append(replace(event, fields={"type": "unschedule"}))
                    self.events.append(changes[-1])

    def acknowledged(self, events, began):
        """Fairlane's publish of them, which began at that tick, has returned."""
        for account, erases in self.erases.items():
            own = events.count({"type": "erase", "account": account})
            if 0 < own == sum(each.tick > began for each in erases):  # none is another producer's
                tick = self.note("announced", account)
                for each in erases:
                    each.announced = min(each.announced, tick)
        for fields in events:
            if "serial" in fields.get("data", ()) and fields["data"]["serial"] not in self.enqueues:
                raise Broken(1, f"{fields} was acknowledged, but is not in the log")

    def quiet(self):
        """Everything in the log has been applied."""
        tick = self.note("quiet")
        for lease in self.leases:
            lease.voided |= self._may_be_undone(lease)
        for event in self.events:
            event.settled = min(event.settled, tick)
        for why, *place in list(self._revoking):
            if why == "forced move":
                self.revoking(why, *place, False)

    def unannounced(self, account, tick):
        """The erases that an event of this tick comes before, or may overtake."""
        return [each for each in self.erases[account] if each.announced > tick]

    def may_meet_erase(self, lease):
        """Those of them that a lease's database may not have known of."""
        erases = self.unannounced(lease.enqueue.identity[0], lease.enqueue.tick)
        return [each for each in erases if each.settled > lease.asked]

    def _is_disturbed(self, erase):
        """Whether its account moved, or a database or the log lost data, while it was under way."""
        switches = self.switches[erase.fields["account"]]
        began = max((each.settled for each in self.events if each.settled < erase.tick), default=0)
        ticks = [*self.takeovers, *self.trims, *(tick for tick, *_ in (*switches, *self.losses))]
        return any(began < tick < erase.settled for tick in ticks)

    def _may_be_undone(self, lease):
        return any(map(self._is_disturbed, self.may_meet_erase(lease)))

    def places(self, lease, until=inf):
        """The databases that may have had a lease, since it goes along with its account."""
        until = min(until, lease.ending.answered if lease.ending else inf)
        switches = self.switches[lease.enqueue.identity[0]]
        later = [to for tick, _, to in switches if lease.asked < tick < until]
        # An owner may lease once more before it has read of a switch.
        earlier = [(source, to) for tick, source, to in switches if tick < lease.asked][-1:]
        return {lease.database, *later, *(to for source, to in earlier if source == lease.database)}

    def _hits(self, lease, tick, database, accounts):
        return lease.enqueue.identity[0] in accounts and database in self.places(lease, tick)

    def leased(self, fields, asked, ttl_ms, skew_ms):
        """`fields` is the lease as the HTTP reply has it."""
        expires_ms = _ms(fields["expires_at"])
        enqueue = self.enqueues[fields["data"]["serial"]]
        got = self.note("leased", fields)
        sent = {"env": "default", "key": None, "id": fields["id"]} | enqueue.fields
        for name in ("account", "env", "function", "id", "key", "data"):
            if fields[name] != sent[name]:
                raise Broken(1, f"the `{name}` of {enqueue.identity} changed on its way")
        local_ms, database = expires_ms - ttl_ms, fields["token"].partition(".")[0]
        if local_ms < _ms(fields["due_at"]):
            raise Broken(3, f"{enqueue.identity} started before its `due_at`")
        times = (local_ms - skew_ms, local_ms, expires_ms)
        lease = Lease(enqueue, database, fields["attempt"], asked, got, *times, held=got)
        lease.voided = any(loss[0] > asked and self._hits(lease, *loss) for loss in self.losses)
        lease.voided |= any(each.tick > enqueue.tick for each in self.may_meet_erase(lease))
        lease.voided |= self._may_be_undone(lease)
        lease.group, lease.progress = fields.get("group"), fields.get("progress")
        self.leases.append(lease)
        self.stories[enqueue.identity].leases.append(lease)
        return lease

    def sending(self, lease, fields):
        tick = self.note("sending", lease.enqueue.identity, lease.got, fields)
        if "progress" in fields:
            lease.saves.append(Save(lease, fields["progress"], tick))
        if lease.ending:
            lease.ending.repeated = True
        elif fields["outcome"] != "extend":
            lease.ending = Ending(fields, tick, self.now_ms)
        return tick

    def answered(self, lease, sent, reply):
        status, ending = reply["status"], lease.ending
        tick = self.note("answered", lease.enqueue.identity, lease.got, reply)
        if ending and status != "retry" and ending.status is None:
            ending.status, ending.answered, ending.answered_ms = status, tick, self.now_ms
        for save in (each for each in lease.saves if each.sent == sent):
            save.taken, save.refused = tick if status == "ok" else inf, status == "lost"
        if status == "ok" and not lease.voided:
            lease.held = max(lease.held, ending.sent if ending else sent)
        if status == "ok" and not ending:
            lease.expires_ms = _ms(reply["expires_at"])
        if (
            status == "lost"
            and not (ending and ending.relayed and self.losses)
            and self.is_safe(lease)
        ):
            raise Broken(3, f"{lease.enqueue.identity} lost a lease that had not run out")

    def abandoned(self, lease):
        """Its executor says nothing more."""
        if lease.ending is None and self.is_safe(lease):
            lease.held = self.note("abandoned", lease.enqueue.identity)

    def is_safe(self, lease):
        """Whether nothing but its own result can have ended it so far."""
        revocable = any(
            self._revoking.get((why, place, lease.enqueue.identity[0]), 0) > lease.asked
            for why in _REVOKERS
            for place in self.places(lease)
        )
        expired = self.now_ms + self.skew_ms >= lease.expires_ms
        cancels = self.stories[lease.enqueue.identity].of("cancel")
        forced = any(x.fields.get("force") and x.settled > lease.asked for x in cancels)
        return not (expired or revocable or forced or lease.voided or self._may_be_undone(lease))

    def revoking(self, why, database, account, under_way):
        key = why, database, account
        if under_way:
            self._revoking[key] = inf
        elif self._revoking.get(key) == inf:
            self._revoking[key] = self.note("ended", *key)

    def relayed(self, database, began):
        """A relay that began at this tick has published the whole outbox."""
        self.relays.append((database, began, len(self.trace)))
        for lease in self.leases:
            if (ending := lease.ending) and not ending.relayed and ending.answered <= began:
                ending.relayed_by.add(database)
                ending.relayed = ending.relayed_by >= self.places(lease)

    def lost(self, database, accounts):
        tick = self.note("lost", database, accounts)
        self.losses.append((tick, database, accounts))
        self.upheavals.append(tick)
        for lease in self.leases:
            if self._hits(lease, tick, database, accounts) and not (
                lease.ending and lease.ending.relayed
            ):
                lease.voided = True

    def possible(self, scope, name, lease=None):
        """The values that a setting may have had for a lease, or has once all is quiet."""
        values = [None]
        for field_name, events in self.layers(scope, name, lease):
            if None in values:
                values = [each for each in values if each is not None]
                values += values_set(events, field_name, lease)
        return [None if value == "none" else value for value in values]

    def layers(self, scope, name, lease=None):
        """Each place that may give a setting its value, the nearest first. Tiers are databases."""
        tier = lease.database if lease else self.tiers.get(scope[0])
        own = [(name, self.settings.get((scope, name), ()))]
        if len(scope) == 1:
            return [*own, (name, self.defaults.get((tier, None, name), ()))]
        if len(scope) == 3:
            return own + [(name, self.defaults.get((x, scope[2], name), ())) for x in (tier, None)]
        if len(scope) == 4 and name in ("concurrency", "throttle"):
            return own + self.layers(scope[:3], f"key_{name}", lease)
        return own


def values_set(events, name, lease=None):
    values = [None]
    for event in events:
        if lease is None or event.settled < lease.asked:
            values = [event.fields[name]]
        elif event.tick < lease.got:
            values.append(event.fields[name])
    return values


def _ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)

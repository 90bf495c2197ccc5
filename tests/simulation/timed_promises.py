"""What schedules and timed pauses promise, judged on a history. It imports nothing of Fairlane.

A schedule's tick joins the history as an enqueue, so that all the other promises judge it too.
These are the exceptions:

- Until the system is next quiet, a change of a schedule may or may not have been applied. So ticks
  are sure to be made only from then on, unless every event has had the same period.
- While an account moves or is replayed, its other functions may not know of a handler's pause.
"""

from datetime import UTC, datetime
from math import inf

from tests.simulation.history import Broken, Event

_PAUSED_SCOPES = {"account": 1, "function": 3, "key": 4}


def as_enqueued(history, lease):
    """Judge a lease's tick, and return the lease as if the tick had been an enqueue."""
    name, _, moment = lease["id"].partition("@")
    if not moment:
        return lease
    time_ms = round(datetime.fromisoformat(moment).timestamp() * 1000)
    events = history.schedules[lease["account"], name]
    if not any(_allows(history, events, each, time_ms) for each in events):
        raise Broken(2, f"no rule of its schedule gave the tick {lease['id']}")
    if lease["data"] not in [each.fields.get("data") for each in events]:
        raise Broken(1, f"the data of {lease['id']} changed on its way")
    return lease | {"data": _tick(history, events[0], time_ms).fields["data"]}


def expect_ticks(history, until_ms):
    """Once all is quiet: the ticks up to this time must have been made, and so must run."""
    for (account, _), events in history.schedules.items():
        last, scopes = events[-1], [(account,), (account, "default")]
        if last.kind == "unschedule" or any(history.possible(x, "paused")[0] for x in scopes):
            continue
        if history.possible((account,), "max_queued")[0]:
            continue
        steady = all(_period_ms(each) == _period_ms(last) for each in events)
        start_ms = events[0].time_ms if steady else _settled_ms(history, last)
        period_ms = _period_ms(last)
        for time_ms in range(start_ms - start_ms % period_ms + period_ms, until_ms, period_ms):
            _tick(history, events[0], time_ms).certain = True


def check_pauses(history):
    margin_ms = 2 * history.skew_ms
    for event in history.timed_pauses:
        until_ms = event.time_ms + event.fields["duration"] * 1000 - margin_ms
        _check_pause(history, event.named_scope, event.settled, until_ms, event.time_ms + 1)
    for lease in history.leases:
        ending, scopes = lease.ending, lease.enqueue.scopes
        size = _PAUSED_SCOPES.get(lease.did("snooze") and ending.fields.get("pause"), inf)
        if size <= len(scopes) and not (size == 1 and history.upheavals):
            until_ms = ending.sent_ms + ending.fields["delay"] * 1000 - margin_ms
            since_ms = ending.sent_ms - margin_ms
            _check_pause(history, scopes[size - 1], ending.answered, until_ms, since_ms)


def _check_pause(history, scope, tick, until_ms, since_ms):
    """An operator's pause, resume or erase from `since_ms` on takes this one's place."""
    later = [x.tick for x in history.settings.get((scope, "paused"), ()) if x.time_ms >= since_ms]
    later += [each.tick for each in history.erases[scope[0]] if each.time_ms >= since_ms]
    for lease in history.leases:
        within = tick < lease.asked and lease.got < min(later, default=inf)
        if within and lease.start_ms < until_ms and scope in lease.enqueue.scopes:
            raise Broken(4, f"{lease.enqueue.identity} started in a timed pause of {scope}")


def _allows(history, events, event, time_ms):
    period_ms = _period_ms(event)
    others = [each for each in events if each.tick > event.tick and _period_ms(each) != period_ms]
    end_ms = min((_settled_ms(history, each) for each in others), default=inf)
    return period_ms and time_ms % period_ms == 0 and event.time_ms < time_ms <= end_ms


def _period_ms(event):
    return round(event.fields.get("every", 0) * 1000)


def _settled_ms(history, event):
    """By the fastest clock."""
    return inf if event.settled == inf else history.trace[event.settled - 1][0] + history.skew_ms


def _tick(history, first, time_ms):
    moment = datetime.fromtimestamp(time_ms / 1000, UTC).isoformat().replace("+00:00", "Z")
    names = {name: first.fields[name] for name in ("account", "function")}
    name = f"{first.fields['id']}@{moment}"
    serial = f"{names['account']}/{name}"
    if serial not in history.enqueues:
        fields = names | {"id": name, "data": {"serial": serial}}
        tick = history.enqueues[serial] = Event(fields, (), first.tick, time_ms, certain=False)
        tick.erasures = sum(x.time_ms < time_ms for x in history.erases[names["account"]])
        sweeps = [each for each in history.sweeps if each.covers(tick)]
        history.stories[tick.identity].events += [tick, *sweeps]
    return history.enqueues[serial]

"""The promises, judged on a history alone. It imports nothing of Fairlane.

These are all the exceptions:

- A lease whose end had not been relayed to the log when its database was lost may count or not:
  the item may run again, even from another enqueue of its identity. Throttles then start afresh.
- A result that is sent again after its database was lost may be answered `lost`, though taken.
- A forced cancel, a forced move or a replay into another database may end a lease early.
- From an event's publication until the system is next quiet, it may or may not have been applied.
  So an enqueue adds nothing if it may have met an item that ran before its cancel came.
- An item can overtake an erase only if Fairlane's publish of that had not returned, as when a plain
  client sent it. It may then run twice if its account also changes database, or not at all if
  retention passes it, and its group may count the erased account's members.
- Overlapping transactions may hide that an account is full, until another item joins its queues.
- A time that another process's clock decides may be off by the skew.
"""

from collections import defaultdict
from math import inf

from tests.simulation import group_promises as groups
from tests.simulation import options, timed_promises, value_promises
from tests.simulation.history import Broken, values_set

_ENDINGS = ("complete", "fail", "snooze", "release")
_TOTALS = ("total_concurrency", "total_throttle")
_MAX_ATTEMPTS = 10
_MAX_EXPIRIES = 3


def check_leases(history):
    """What must hold at every moment."""
    for story in history.stories.values():
        for place, lease in enumerate(story.leases):
            # Replies can overtake each other, so only these are sure to have come first.
            earlier = [each for each in story.leases[:place] if _precedes(each, lease)]
            others = [each for each in story.leases if each is not lease and each.asked < lease.got]
            _check_one_holder(story, lease)
            _check_one_item(history, story, lease, earlier, others)
            _check_due(history, story, lease, earlier, others)
            _check_attempt(history, story, lease, earlier, others)
            if groups.place_of(lease.enqueue).get("then") and not history.may_meet_erase(lease):
                groups.check_then(history, lease, _may_die)
    by_scope = defaultdict(list)
    for lease in history.leases:
        for scope in lease.enqueue.scopes:
            by_scope[scope].append(lease)
    for scope, leases in by_scope.items():
        for lease in leases:
            _check_limits(history, scope, lease, leases)
            if len(scope) == 4 and history.possible(scope[:3], "ordered", lease) == [True]:
                _check_order(history, scope, lease)
    by_function = defaultdict(list)
    for lease in history.leases if history.defaults else ():
        by_function[lease.enqueue.identity[2]].append(lease)
    for function, leases in by_function.items():
        for lease in leases:
            _check_total(history, (lease.database, function), lease, leases)
    options.check_leases(history)
    timed_promises.check_pauses(history)
    value_promises.check_leases(history)


def check_finished(history, dead, patient, explain):
    """Once all is quiet and a lease has found nothing. `dead` has each dead letter's serial.

    Unless the executors were `patient`, throttled work may be left. `explain` gives an identity's
    state, reason and cause, or None if its marker may have been swept.
    """

    def is_over(enqueue):
        """One that an option may have dropped may as well be waiting, unless it is free."""
        story = history.stories[enqueue.identity]
        enqueues = story.of("enqueue")
        return any(each.fields["data"]["serial"] in dead for each in enqueues) or all(
            _is_free(history, story, each, patient)
            and (_ended(history, story, each) or options.reasons(history, enqueue))
            for each in enqueues
        )

    def accounted_for(enqueue):
        story = history.stories[enqueue.identity]
        if groups.place_of(enqueue).get("then"):
            if not groups.group_has_ended(history, enqueue, is_over):
                return True
        elif groups.may_be_cancelled(history, enqueue):
            return True
        if any(each.fields["data"]["serial"] in dead for each in story.of("enqueue")):
            return True
        if not enqueue.certain and all(each.voided for each in story.leases):
            return True
        return not _is_free(history, story, enqueue, patient) or _ended(history, story, enqueue)

    options.check_survivors(history, accounted_for)
    for story in history.stories.values():
        enqueues = story.of("enqueue")
        letter = next((each for each in enqueues if each.fields["data"]["serial"] in dead), None)
        _check_dead(history, story, letter)
        for enqueue in enqueues:
            if accounted_for(enqueue):
                continue
            if not options.reasons(history, enqueue):
                promise = "1 or 5" if patient else "5 or 6"
                raise Broken(promise, f"{enqueue.identity} of tick {enqueue.tick} did not run")
            if told := explain(enqueue.identity[:4]):
                options.check_told(history, enqueue, told)


def check_settings(history, stored, copies):
    """`copies` has each database's defaults, by tier, function and setting."""
    for (scope, name), events in history.settings.items():
        if [stored(scope).get(name)] != values_set(events, name):
            raise Broken(8, f"`{name}` of {scope} is {stored(scope).get(name)}")
    for key, events in history.defaults.items():
        for database, copy in copies.items():
            if [copy.get(key)] != values_set(events, key[2]):
                raise Broken(8, f"the default {key} is {copy.get(key)} in `{database}`")


def full_accounts(history, queued):
    """Once all is quiet: the limits of those that have at least that many items waiting."""
    limits = {account: history.possible((account,), "max_queued")[0] for account in queued}
    return {name: limit for name, limit in limits.items() if limit and queued[name] >= limit}


def _precedes(first, second):
    return first.got < second.asked or first.held > first.got < second.got < second.held


def _check_one_holder(story, lease):
    for other in story.leases:
        if other.got < lease.got < min(other.held, lease.held):
            raise Broken(3, f"{_name(lease)} had two holders; the other since tick {other.got}")


def _check_one_item(history, story, lease, earlier, others):
    enqueue, window_ms = lease.enqueue, history.window_ms
    for other in earlier:
        closed_ms = other.ending and other.ending.sent_ms - history.skew_ms + window_ms
        if other.did("complete") and (other.enqueue is enqueue or enqueue.time_ms <= closed_ms):
            raise Broken(2, f"{_name(lease)} ran again after its completion")
        if other.enqueue is not enqueue and other.did(*_ENDINGS):
            completed = any(each.may_have("complete") for each in others)
            ends = story.of("cancel", "discard", "purge", before=lease.got)
            ends += [other.enqueue] if options.reasons(history, other.enqueue) else []
            ends += [other.enqueue] if groups.may_be_cancelled(history, other.enqueue) else []
            if not completed and not any(end.time_ms + window_ms < enqueue.time_ms for end in ends):
                raise Broken(2, f"{_name(lease)} is a second item of its identity")
    for cancel in story.of("cancel"):
        if cancel.settled < lease.asked and enqueue.time_ms <= cancel.time_ms + window_ms:
            raise Broken(2, f"{_name(lease)} ran after its cancel")
    for end in story.of("purge", "erase"):
        if end.settled < lease.asked and end.covers(enqueue):
            raise Broken(2, f"{_name(lease)} ran after its {end.kind}")


def _check_due(history, story, lease, earlier, others):
    enqueue = lease.enqueue
    reschedules = story.of("reschedule", before=lease.got)
    times = [options.earliest_ms(history, enqueue), *(each.due_ms for each in reschedules)]
    if reschedules and not others and len(story.events) == len(reschedules) + 1:
        last = reschedules[-1]
        if last.settled < lease.asked and enqueue.time_ms <= last.time_ms + history.window_ms:
            times = [last.due_ms]
    since = 0
    for other in earlier:
        if other.enqueue is enqueue and other.did("fail", "snooze"):
            since, times = (
                other.asked,
                [each.due_ms for each in reschedules if each.settled > since],
            )
    for other in others:
        if (other.got > since or other.voided) and other.may_have("fail", "snooze"):
            delay = 0 if story.of("redrive") else other.ending.fields.get("delay", 0)
            times.append(other.ending.sent_ms - history.skew_ms + delay * 1000)
    if story.of("redrive") and _may_expire_to_death(history, story):
        times.append(enqueue.time_ms - history.skew_ms)  # a redriven item is due at once
    if lease.local_start_ms < min(times):
        raise Broken(3, f"{_name(lease)} started {min(times) - lease.local_start_ms} ms early")


def _check_attempt(history, story, lease, earlier, others):
    own = [each for each in earlier if each.enqueue is lease.enqueue]
    redrives = story.of("redrive", before=lease.got)
    least = 0 if redrives else sum(each.did("fail") for each in own)
    most = sum(each.may_have("fail") for each in others if each.enqueue is lease.enqueue)
    if not least <= lease.attempt - 1 <= most:
        raise Broken(7, f"{_name(lease)} is attempt {lease.attempt} after {least} to {most} fails")
    for other in own:
        if _killed(other) and not any(each.settled > other.got for each in redrives):
            raise Broken(3, f"{_name(lease)} ran though it was dead")


def _check_limits(history, scope, lease, leases):
    if all(history.possible(scope, "paused", lease)):
        raise Broken(4, f"{_name(lease)} started while {scope} was paused")
    limits = history.possible(scope, "concurrency", lease)
    if len(scope) == 4 and history.possible(scope[:3], "ordered", lease) == [True]:
        limits = [0 if limit == 0 else 1 for limit in limits]
    _check_running(scope, limits, lease, leases)
    throttles = history.possible(scope, "throttle", lease)
    layers = history.layers(scope, "throttle", lease)
    changes = [event.tick for _, events in layers for event in events]
    changes += [tick for tick, _, accounts in history.losses if scope[0] in accounts]
    if any(each.tick < lease.got < each.settled for each in history.erases[scope[0]]):
        return
    changes += [each.tick for each in history.erases[scope[0]]]
    if history.defaults:  # another tier may have another throttle
        changes += [other.got for other in leases if other.database != lease.database]
    _check_starts(history, scope, throttles, changes, lease, leases)


def _check_total(history, total, lease, leases):
    slots, starts = (history.defaults.get((*total, name), ()) for name in _TOTALS)
    here = [other for other in leases if _is_beside(history, other, lease)]
    _check_running(total, values_set(slots, "total_concurrency", lease), lease, here)
    leases = [other for other in leases if other.database == lease.database]
    changes = [event.tick for event in starts]
    changes += [tick for tick, database, _ in history.losses if database == total[0]]
    throttles = values_set(starts, "total_throttle", lease)
    _check_starts(history, total, throttles, changes, lease, leases)


def _is_beside(history, other, lease):
    """Whether `other`, if it still ran, was certainly on the tier on which `lease` began."""
    if other.enqueue.identity[0] == lease.enqueue.identity[0] and other.got < lease.asked:
        return True  # an account starts nothing until its leases have arrived
    return history.places(other, lease.got) == {lease.database}


def _check_running(scope, limits, lease, leases):
    running = 1
    if lease.held > lease.got:
        running += sum(other.got < lease.got < other.held for other in leases)
    if None not in limits and running > max(limits):
        raise Broken(4, f"with {_name(lease)}, {scope} ran {running} at once, over {limits}")


def _check_starts(history, scope, throttles, changes, lease, leases):
    """`changes` are the ticks from which the throttle may have begun afresh."""
    if len(throttles) == 1 and (throttle := throttles[0]):
        until_ms = lease.start_ms + throttle["period"] * 1000 - 2 * history.skew_ms
        until = min((tick for tick in changes if tick > lease.asked), default=inf)
        starts = sum(
            lease.start_ms <= other.start_ms < until_ms
            and lease.asked <= other.asked
            and other.got < until
            for other in leases
        )
        if starts > throttle["limit"] + throttle["burst"]:
            raise Broken(4, f"from {_name(lease)}, {scope} had {starts} starts under {throttle}")


def _check_order(history, scope, lease):
    own = lease.enqueue
    for enqueue in history.enqueues.values():
        story = history.stories[enqueue.identity]
        if enqueue.tick >= own.tick or enqueue.scopes[-1] != scope:
            continue
        if sum(each.tick < lease.got for each in story.events) > 1:
            continue  # it may be a repeat, or have been cancelled, purged or erased
        ended = any(each.may_have("complete") for each in story.leases if each.asked < lease.got)
        if not ended and not _may_die(history, story, enqueue):
            raise Broken(4, f"{_name(lease)} overtook {enqueue.identity} in an ordered key")


def _check_dead(history, story, letter):
    if letter and not (_may_die(history, story, letter) or groups.may_be_given_up(history, letter)):
        raise Broken(7, f"{letter.identity} is dead for no reason")
    if letter and any(end.covers(letter) for end in story.of("purge", "erase")):
        raise Broken(8, f"the dead letter of {letter.identity} outlived a purge or an erase")
    last = story.leases[-1] if story.leases else None
    if last is None or not _killed(last) or any(each.voided for each in story.leases):
        return
    if groups.may_be_cancelled(history, last.enqueue, last.ending.answered):
        return
    if not all(_precedes(each, last) for each in story.leases[:-1]):
        return
    if letter is None and options.reasons(history, last.enqueue) & {"debounce", "replace"}:
        return
    verdicts = story.of("cancel", "redrive", "discard", "purge")
    if letter is not last.enqueue and not any(each.settled > last.asked for each in verdicts):
        raise Broken(8, f"the dead letter of {_name(last)} is gone")
    heeded = any(each.tick > last.ending.answered for each in verdicts)
    if letter is last.enqueue and heeded and not _may_expire_to_death(history, story):
        raise Broken(1, f"the dead letter of {_name(last)} took no notice of an event")


def _killed(lease):
    most = lease.enqueue.fields.get("max_attempts", _MAX_ATTEMPTS)
    return lease.did("fail") and (lease.ending.fields.get("fatal") or lease.attempt >= most)


def _may_die(history, story, enqueue):
    most = enqueue.fields.get("max_attempts", _MAX_ATTEMPTS)
    return _may_expire_to_death(history, story) or any(
        lease.may_have("fail") and (lease.ending.fields.get("fatal") or lease.attempt >= most)
        for lease in story.leases
    )


def _may_expire_to_death(history, story):
    unended = sum(not lease.did(*_ENDINGS) for lease in story.leases)
    unseen = sum(tick > story.events[0].tick for tick in history.unseen_claims)
    return unended + unseen >= _MAX_EXPIRIES


def _is_free(history, story, enqueue, patient):
    """Whether nothing entitles it to be waiting still."""
    scopes = enqueue.scopes
    for scope in scopes:
        if history.possible(scope, "paused")[0] or history.possible(scope, "concurrency") == [0]:
            return False
        if not patient and any(history.possible(scope, "throttle")):
            return False
    total = history.tiers.get(scopes[0][0]), scopes[2][2]
    slots, throttle = (values_set(history.defaults.get((*total, x), ()), x)[0] for x in _TOTALS)
    if slots == 0 or (throttle and not patient):
        return False
    stories = [story]
    if len(scopes) == 4 and history.possible(scopes[2], "ordered")[0]:
        same_key = (each for each in history.enqueues.values() if each.scopes == scopes)
        stories = [history.stories[each.identity] for each in same_key]
    times = (event.due_ms for each in stories for event in each.of("enqueue", "reschedule"))
    return max(times) < history.drained_ms - history.skew_ms


def _ended(history, story, enqueue):
    """Whether its item has ended, or it was a repeat of one that has."""
    window_ms = history.window_ms
    for lease in story.leases:
        if lease.may_have("complete"):
            done_ms = max(lease.ending.answered_ms + history.skew_ms, lease.enqueue.time_ms)
            if enqueue.time_ms <= done_ms + window_ms:
                return True
    if story.of("erase"):
        return True
    for erase in history.unannounced(enqueue.identity[0], enqueue.tick):
        if any(enqueue.tick < tick < erase.settled for tick in history.trims):
            return True
    for end in story.of("cancel", "discard", "purge"):
        closed = [each for each in story.of("enqueue") if each.time_ms <= end.time_ms + window_ms]
        if end.kind == "discard" and not any(_may_die(history, story, each) for each in closed):
            continue
        # A cancelled item that was running ends with its lease, and its window opens then.
        late = end.settled < inf and history.trace[end.settled - 1][0] + history.skew_ms
        ran = closed and (story.leases or history.unseen_claims or end.kind == "discard")
        if enqueue in closed or (ran and enqueue.time_ms <= late + window_ms):
            return True
    return False


def _name(lease):
    return f"{lease.enqueue.identity} (leased at tick {lease.got})"

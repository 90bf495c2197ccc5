"""Debounce, singleton, `start_within` and priority, judged on a history alone.

These are the exceptions, besides those in `promises.py`:

- Two enqueues of one identity may be one item, so that item may have the time of either.
- A redriven item is decided again, and so is one whose database was lost.
- Priority is judged only while no event is on its way, for items that no key's limit can hold.
"""

from collections import defaultdict

from tests.simulation.history import Broken


def check_leases(history):
    keys = _by_key(history)
    for lease in history.leases:
        enqueue = lease.enqueue
        rivals = keys.get(enqueue.scopes[-1], ())
        if enqueue.rule:
            _check_alone(history, lease)
        if enqueue.rule in ("debounce", "replace"):
            _check_not_stale(history, lease, rivals)
        if enqueue.rule == "skip":
            _check_only_one(history, lease, rivals)
        if "start_within" in enqueue.fields:
            _check_in_time(history, lease)
        _check_priority(history, lease)


def check_survivors(history, accounted_for):
    """A rule never drops all: not the newest, and not two singletons each for the other."""
    for scope, enqueues in _by_key(history).items():
        for each in enqueues:
            if not accounted_for(each) and reasons(history, each) == {"skip"}:
                holders = [x for x in _rivals(history, each) if _may_hold(history, x, each)]
                if not any(
                    accounted_for(x)
                    or reasons(history, x) - {"skip"}
                    or _ran_before_redrive(history, x)
                    for x in holders
                ):
                    raise Broken(1, f"{each.identity} was skipped for no item that was let in")
        for rule in ("debounce", "replace"):
            own = [each for each in enqueues if each.rule == rule]
            newest = max((_first(history, each).order for each in own), default=None)
            last = [each for each in own if each.order >= newest]
            if last and not any(accounted_for(x) or reasons(history, x) - {rule} for x in last):
                raise Broken(1, f"the newest item with `{rule}` of {scope} did not run")


def check_told(history, enqueue, told):
    """`told` is the state, reason and cause that `explain` gives for an item that never ended."""
    allowed = {
        x if x in ("debounce", "start_within") else "singleton" for x in reasons(history, enqueue)
    }
    state, reason, cause = told
    if state != "skipped" or reason not in allowed or bool(cause) == (reason == "start_within"):
        raise Broken(1, f"{enqueue.identity} was dropped, but is explained as {told}")


def reasons(history, enqueue):
    """The options that may have dropped it."""
    found = set()
    if may_be_replaced(history, enqueue, "debounce") and enqueue.rule == "debounce":
        found.add("debounce")
    if may_be_replaced(history, enqueue, "replace"):
        found.add("replace")
    if enqueue.rule == "skip" and any(
        _may_hold(history, x, enqueue) for x in _rivals(history, enqueue)
    ):
        found.add("skip")
    if _may_be_late(history, enqueue):
        found.add("start_within")
    return found


def may_be_replaced(history, enqueue, rule):
    first = _first(history, enqueue)
    return any(x.rule == rule and x.order > first.order for x in _rivals(history, enqueue))


def earliest_ms(history, enqueue):
    """How soon `max_delay` can have made it due."""
    if "max_delay" not in enqueue.fields:
        return enqueue.due_ms
    times = (each.time_ms for each in _rivals(history, enqueue) if each.rule == "debounce")
    first_ms = min(times, default=enqueue.time_ms)
    return min(enqueue.due_ms, first_ms + enqueue.fields["max_delay"] * 1000)


def _by_key(history):
    keys = defaultdict(list)
    for each in history.enqueues.values():
        if "key" in each.fields:
            keys[each.scopes[-1]].append(each)
    return keys


def _rivals(history, enqueue):
    return [
        each
        for each in (history.enqueues.values() if "key" in enqueue.fields else ())
        if each.scopes == enqueue.scopes and each.identity != enqueue.identity
    ]


def _first(history, enqueue):
    return history.stories[enqueue.identity].of("enqueue")[0]


def _is_simple(history, enqueue):
    """Whether it is the only event of its identity, and in no group that is cancelled."""
    group = enqueue.identity[0], enqueue.fields.get("group", {}).get("id")
    return len(history.stories[enqueue.identity].events) == 1 and group not in history.group_cancels


def _check_alone(history, lease):
    for other in history.leases:
        same_key = other is not lease and other.enqueue.scopes == lease.enqueue.scopes
        if same_key and max(lease.got, other.got) < min(lease.held, other.held):
            raise Broken(4, f"{lease.enqueue.identity} ran beside {other.enqueue.identity}")


def _check_not_stale(history, lease, rivals):
    own = lease.enqueue
    last = history.stories[own.identity].of("enqueue")[-1]
    for newer in rivals:
        if newer.rule == own.rule and newer.order > last.order and _is_simple(history, newer):
            runs = history.stories[newer.identity].leases
            ran = any(each.got < lease.asked and not each.voided for each in runs)
            if (ran or newer.settled < lease.asked) and not lease.voided:
                raise Broken(2, f"{own.identity} started though {newer.identity} had replaced it")


def _check_only_one(history, lease, rivals):
    """Two items that both start after the system was quiet were both there at that time."""
    own = lease.enqueue
    for other in rivals:
        if other is own or other.rule != "skip":
            continue
        quiet = max(own.settled, other.settled)
        runs = history.stories[other.identity].leases
        both = quiet < lease.asked and any(quiet < each.asked for each in runs)
        simple = _is_simple(history, own) and _is_simple(history, other)
        lost = any(tick > min(own.tick, other.tick) for tick, *_ in history.losses)
        if both and simple and not lost:
            raise Broken(2, f"{own.identity} and {other.identity} were singletons together")


def _may_hold(history, other, enqueue):
    """Whether `other` may have been waiting or running when `enqueue` was decided."""
    own, story = history.stories[enqueue.identity], history.stories[other.identity]
    losses = [tick for tick, _, accounts in history.losses if enqueue.identity[0] in accounts]
    decided = max(each.settled for each in own.events)
    if other.tick > decided and not any(tick > enqueue.tick for tick in losses):
        return False
    if not _is_simple(history, other):
        return True
    ended = (
        x
        for x in story.leases
        if x.did("complete") or (x.did("fail") and x.ending.fields.get("fatal"))
    )
    sent_ms = own.events[0].time_ms - history.skew_ms  # it is compared with the owner's clock
    return not any(
        each.ending.answered < own.events[0].tick and each.ending.answered_ms <= sent_ms
        for each in ended
    )


def _ran_before_redrive(history, enqueue):
    """Then it was let in, though it may have been skipped when it was decided again."""
    story = history.stories[enqueue.identity]
    redrives = story.of("redrive")
    return any(not x.voided and x.got < y.settled for x in story.leases for y in redrives)


def _deadline_ms(enqueue, due_times):
    return max(due_times) + enqueue.fields["start_within"] * 1000


def _may_be_late(history, enqueue):
    if "start_within" not in enqueue.fields:
        return False
    story = history.stories[enqueue.identity]
    runs = (each for each in story.leases if each.enqueue is enqueue)
    started = any(not (each.voided or each.may_have("release")) and each.ending for each in runs)
    times = [earliest_ms(history, each) for each in story.of("enqueue", "reschedule")]
    passed = history.now_ms + history.skew_ms > _deadline_ms(enqueue, [min(times)])
    return passed and not (started and len(story.of("enqueue")) == 1 and not history.losses)


def _check_in_time(history, lease):
    enqueue, story = lease.enqueue, history.stories[lease.enqueue.identity]
    earlier = [x for x in story.leases if x is not lease and x.asked < lease.got]
    unseen = any(enqueue.tick < tick for tick in history.unseen_claims)
    if unseen or not all(each.did("release") and not each.ending.repeated for each in earlier):
        return
    times = [each.due_ms for each in (enqueue, *story.of("reschedule"))]
    if (late_ms := lease.local_start_ms - _deadline_ms(enqueue, times)) > 0:
        raise Broken(3, f"{enqueue.identity} first started {late_ms} ms after its `start_within`")


def _check_priority(history, lease):
    own, priority = lease.enqueue, lease.enqueue.fields.get("priority", 0)
    for other in history.leases:
        higher = other.enqueue
        if (
            higher.fields.get("priority", 0) > priority
            and higher.scopes[-1] == own.scopes[2]  # of its function, with no key
            and other.asked > lease.got
            and higher.settled < lease.asked
            and higher.due_ms <= lease.local_start_ms
            and history.stories[higher.identity].leases == [other]
            and _is_simple(history, higher)
            and not any(higher.tick < tick for tick in history.unseen_claims)
            and not any(higher.settled < tick < lease.got for tick in history.upheavals)
        ):
            raise Broken(6, f"{own.identity} started before {higher.identity}, of higher priority")

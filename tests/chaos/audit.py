"""The promises, judged from what was published and from the leases. Each yields its breaches."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, pairwise

from tests.chaos import workflows
from tests.chaos.load import (
    ACCOUNT_CONCURRENCY,
    FORCED,
    SCENE_SETTINGS,
    THROTTLE,
    TOTAL_CONCURRENCY,
    has_function_settings,
    settings_of,
)

ROUNDING = 0.002  # the services count whole milliseconds
_REVOKED = ("stuck", "erased")  # by a forced cancel or an erase
_NEVER = float("inf")


def audit(sent, acknowledged, by_item, state_of):
    """`state_of` says how an item ended, for those whose last result got no reply."""
    for item in {*acknowledged, *by_item}:
        own = by_item.get(item, [])
        if item in sent:
            event, sent_at = sent[item]
            yield from _ended(item, event, own, state_of)
            yield from _in_turn(item, sent_at + event.get("delay", 0), own)
        elif item[1] in workflows.FUNCTIONS or item[1] in SCENE_SETTINGS:
            yield from _in_turn(item, 0, own)
        else:
            yield f"{item} ran, but was never published"
    ordered = [item for item in sent if "ordered" in settings_of(*item[:2])]
    for items in grouped(ordered, lambda item: (item[0], sent[item].event.get("key"))).values():
        yield from out_of_order(
            [(sent[x].at, acknowledged.get(x, _NEVER), by_item.get(x, [])) for x in items]
        )


def audit_limits(leases, figures):
    """It counts the limits that were met exactly, which shows that the load pressed on them."""
    for scope, limit, own in _scopes(leases):
        holders = most_at_once(own)
        figures["limits reached"] += len(holders) == limit
        if len(holders) > limit:
            yield f"{scope} had {len(holders)} live leases, over its limit of {limit}: {holders}"
    throttled = [each for each in leases if "throttle" in settings_of(each.account, each.function)]
    for account, own in grouped(throttled, lambda lease: lease.account).items():
        yield from _throttled(account, own)
    yield from _throttled("the total", [each for each in leases if each.function == "metered"])


def out_of_order(items):
    """Of one key, each as when it was sent, when it was acknowledged, and its leases.

    No item is leased once another has started that was sent after its acknowledgement.
    """
    ran = [each for each in items if each[2]]
    ran.sort(key=lambda each: each[1])
    acknowledged = [at for _, at, _ in ran]
    leases = (max(own, key=_granted_at) for _, _, own in ran)
    latest = list(accumulate(leases, lambda one, other: max(one, other, key=_granted_at)))
    for sent_at, _, own in ran:
        if earlier := bisect_left(acknowledged, sent_at - ROUNDING):
            first = min(own, key=lambda lease: lease.received_at)
            if latest[earlier - 1].granted_at > first.received_at:
                yield f"{first.item} started out of order: {first}, before {latest[earlier - 1]}"


def ended_once(item, endings, leases):
    accepted = [lease for lease in endings if lease.accepted]
    if accepted and (len(accepted) > 1 or leases[-1].granted_at > accepted[0].ending_at):
        yield f"{item} was leased again after it had ended: {leases}"


def _granted_at(lease):
    return lease.granted_at


def _ended(item, event, leases, state_of):
    fatal = event["data"]["ending"] == "fatal"
    outcome, state = ("fail", "dead") if fatal else ("complete", "completed")
    endings = [lease for lease in leases if lease.outcome == outcome]
    accepted = [lease for lease in endings if lease.accepted]
    if not accepted and not has_function_settings(item[0]) and state_of(item) == "expired":
        return  # a dead letter, as the default `max_expiries` allows
    if not endings:
        yield f"{item} was lost: it never ran to its end, and is {state_of(item)}"
    elif (fatal or not accepted) and state_of(item) != state:
        yield f"{item} was lost: it should be {state}, and is {state_of(item)}"
    else:
        yield from ended_once(item, endings, leases)


def _in_turn(item, not_before, leases):
    if len(leases) > 1 and len(holders := most_at_once(leases)) > 1:
        yield f"{item} had two live leases: {holders}"
    leases = sorted(leases, key=_granted_at)
    if leases and leases[0].granted_at < not_before - ROUNDING:
        yield f"{item} started before it was due at {not_before}: {leases[0]}"
    for last, lease in pairwise(leases):
        if (
            last.accepted
            and last.delay
            and lease.granted_at < last.ending_at + last.delay - ROUNDING
        ):
            yield f"{item} came back before its delay had passed: {last}, {lease}"
    for number, lease in enumerate(leases):
        failures = [each.accepted for each in leases[:number] if each.outcome == "fail"]
        if not sum(failures) < lease.attempt <= len(failures) + 1:
            yield f"{item} had an attempt that its failures do not explain: {leases}"
            return


def _scopes(leases):
    for account, own in grouped(leases, lambda lease: lease.account).items():
        if account in ACCOUNT_CONCURRENCY:
            yield account, ACCOUNT_CONCURRENCY[account], own
    yield "the total", TOTAL_CONCURRENCY, [each for each in leases if each.function == "metered"]
    limited = [each for each in leases if settings_of(each.account, each.function)]
    queues = grouped(limited, lambda lease: (lease.account, lease.function, lease.key))
    for queue, own in queues.items():
        settings = settings_of(*queue[:2])
        for name in ("concurrency", "key_concurrency", "ordered"):
            if name in settings:
                yield queue, int(settings[name]), own


def most_at_once(leases):
    steps = []
    for number, lease in enumerate(leases):
        start, end = lease.held(revocable=lease.account in FORCED or lease.function in _REVOKED)
        if start < end:
            steps += [(start, True, number), (end, False, number)]
    live, most = set(), set()
    for _, starts, number in sorted(steps):
        (live.add if starts else live.remove)(number)
        if len(live) > len(most):
            most = set(live)
    return [leases[number] for number in sorted(most)]


def _throttled(scope, leases):
    """A start lies between its grant and its receipt, so count those wholly within a window."""
    allowed = THROTTLE["limit"] + THROTTLE["burst"]
    leases = sorted(leases, key=_granted_at)
    for number, first in enumerate(leases):
        end = first.granted_at + THROTTLE["period"] - ROUNDING
        inside = [each for each in leases[number : number + 4 * allowed] if each.received_at < end]
        if len(inside) > allowed:
            yield f"{scope} passed its throttle, with {len(inside)} starts: {inside}"
            return


def grouped(leases, key):
    groups = defaultdict(list)
    for lease in leases:
        groups[key(lease)].append(lease)
    return groups

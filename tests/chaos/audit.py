"""The promises, judged from what was published and from the leases. Each yields its breaches."""

from collections import defaultdict
from itertools import pairwise

from tests.chaos import workflows
from tests.chaos.load import (
    ACCOUNT_CONCURRENCY,
    FORCED,
    THROTTLE,
    has_function_settings,
    settings_of,
)

_ROUNDING = 0.002  # the services count whole milliseconds


def audit(sent, acknowledged, leases, state_of):
    """`state_of` says how an item ended, for those whose last result got no reply."""
    by_item = _grouped(leases, lambda lease: lease.item)
    for item in sorted(acknowledged | set(by_item)):
        if item in sent:
            yield from _ended(item, sent[item].event, by_item[item], state_of)
            yield from _in_turn(item, sent[item].not_before, by_item[item])
        elif item[1] in workflows.FUNCTIONS:
            yield from _in_turn(item, 0, by_item[item])
        else:
            yield f"{item} ran, but was never published"
    for scope, limit, own in _scopes(leases):
        if len(holders := _most_at_once(own)) > limit:
            yield f"{scope} had {len(holders)} live leases, over its limit of {limit}: {holders}"
    yield from _throttled(
        [each for each in leases if "throttle" in settings_of(each.account, each.function)]
    )


def limits_reached(leases):
    """How many limits were met exactly, which shows that the load pressed on them."""
    return sum(len(_most_at_once(own)) == limit for _, limit, own in _scopes(leases))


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
    elif accepted and (len(accepted) > 1 or leases[-1].granted_at > accepted[0].ending_at):
        yield f"{item} was leased again after it had ended: {leases}"


def _in_turn(item, not_before, leases):
    if len(holders := _most_at_once(leases)) > 1:
        yield f"{item} had two live leases: {holders}"
    leases = sorted(leases, key=lambda lease: lease.granted_at)
    if leases and leases[0].granted_at < not_before - _ROUNDING:
        yield f"{item} started before it was due at {not_before}: {leases[0]}"
    for last, lease in pairwise(leases):
        if (
            last.accepted
            and last.delay
            and lease.granted_at < last.ending_at + last.delay - _ROUNDING
        ):
            yield f"{item} came back before its delay had passed: {last}, {lease}"
    for number, lease in enumerate(leases):
        failures = [each.accepted for each in leases[:number] if each.outcome == "fail"]
        if not sum(failures) < lease.attempt <= len(failures) + 1:
            yield f"{item} had an attempt that its failures do not explain: {leases}"
            return


def _scopes(leases):
    for account, own in _grouped(leases, lambda lease: lease.account).items():
        if account in ACCOUNT_CONCURRENCY:
            yield account, ACCOUNT_CONCURRENCY[account], own
    queues = _grouped(leases, lambda lease: (lease.account, lease.function, lease.key))
    for queue, own in queues.items():
        settings = settings_of(*queue[:2])
        for name in ("concurrency", "key_concurrency", "ordered"):
            if name in settings:
                yield queue, int(settings[name]), own


def _most_at_once(leases):
    steps = []
    for number, lease in enumerate(leases):
        start, end = lease.held(revocable=lease.account in FORCED)
        if start < end:
            steps += [(start, True, number), (end, False, number)]
    live, most = set(), set()
    for _, starts, number in sorted(steps):
        (live.add if starts else live.remove)(number)
        if len(live) > len(most):
            most = set(live)
    return [leases[number] for number in sorted(most)]


def _throttled(leases):
    """A start lies between its grant and its receipt, so count those wholly within a window."""
    allowed = THROTTLE["limit"] + THROTTLE["burst"]
    for account, own in _grouped(leases, lambda lease: lease.account).items():
        own.sort(key=lambda lease: lease.granted_at)
        for number, first in enumerate(own):
            end = first.granted_at + THROTTLE["period"] - _ROUNDING
            inside = [each for each in own[number : number + 4 * allowed] if each.received_at < end]
            if len(inside) > allowed:
                yield f"{account} passed its throttle, with {len(inside)} starts: {inside}"
                break


def _grouped(leases, key):
    groups = defaultdict(list)
    for lease in leases:
        groups[key(lease)].append(lease)
    return groups

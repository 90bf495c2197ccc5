"""What a group promises, judged on a history alone. It imports nothing of Fairlane.

That its `then` is one item, and that its members run, is judged as for any other item.
"""

from math import inf

from tests.simulation.history import Broken

_MAX_EXPIRIES = 3


def place_of(enqueue):
    return enqueue.fields.get("group") or {}


def members_of(history, then, before=inf):
    """By index, the first enqueue of each member that the log had before that tick."""
    account, group = then.identity[0], place_of(then)["id"]
    return {
        place["index"]: each
        for each in reversed(history.enqueues.values())
        if "index" in (place := place_of(each))
        and (each.identity[0], place["id"]) == (account, group)
        and each.tick < before
        and each.erasures == then.erasures
    }


def group_is_cancelled(history, enqueue, before=inf):
    name = enqueue.identity[0], place_of(enqueue).get("id")
    return history.group_cancels.get(name, inf) < before


def may_be_cancelled(history, enqueue, before=inf):
    """Whether a group's cancel may have ended its item, which no other group was known to need."""
    story = history.stories[enqueue.identity]
    return any(group_is_cancelled(history, x, before) for x in story.of("enqueue")) and (
        group_is_cancelled(history, enqueue, before)
        or not place_of(enqueue)
        or _may_miss_a_cancel(history, enqueue, story)
    )


def check_then(history, lease, may_die):
    """It starts only once each member's work may be over, and counts only ends that may be so."""
    then, counts = lease.enqueue, lease.group
    name, size = f"`then` of {then.identity} (leased at tick {lease.got})", place_of(then)["size"]
    members = members_of(history, then, lease.got)
    if counts is None:
        raise Broken("of groups", f"{name} has no counts")
    redriven = history.stories[then.identity].of("redrive")  # as that of a group that was given up
    if len(members) < size and not (group_is_cancelled(history, then, lease.got) or redriven):
        raise Broken("of groups", f"{name} started before its members were published")
    # The group was over at some tick from `since` on. A death that was undone by then is no end.
    since, earlier = history.stories[then.identity].events[0].tick, None
    while since != earlier:
        ends = {x: _ends(history, x, since, lease.got, may_die) for x in members.values()}
        if early := next((member for member, own in ends.items() if not own), None):
            raise Broken("of groups", f"{name} started before {early.identity}'s work was over")
        earlier, since = since, max([since, *(min(own.values()) for own in ends.values())])
    most = {"completed": 0, "dead": 0, "cancelled": size - len(members), "skipped": 0}
    for own in ends.values():
        for ending in own:
            most[ending] += 1
    if sum(counts[ending] for ending in most) != size or any(counts[x] > most[x] for x in most):
        raise Broken("of groups", f"{name} was told {counts}, though at most {most} can be true")


def group_has_ended(history, then, is_over):
    """Whether `then` must have been let go, once all is quiet."""
    if group_is_cancelled(history, then):
        return True
    members = members_of(history, then).values()
    return len(members) == place_of(then)["size"] and all(
        not _erase_under_way(history, member) and all(map(is_over, _doers(history, member)))
        for member in members
    )


def may_be_given_up(history, enqueue):
    """Whether it is a `then` whose group lacks members, and has for as long as they could come."""
    place = place_of(enqueue)
    late = history.now_ms > enqueue.time_ms + max(history.window_ms, 600_000)
    members = members_of(history, enqueue).values() if place.get("then") and late else None
    return members is not None and (
        len(members) < place["size"] or any(_erase_under_way(history, x) for x in members)
    )


def _doers(history, member):
    """The member, and the items that may stand in for it. Each key has one rule."""
    if member.rule is None:
        return [member]
    rivals = [x for x in history.enqueues.values() if x.scopes == member.scopes]
    return [x for x in rivals if member.rule == "skip" or x.order >= member.order]


def _ends(history, member, since, before, may_die):
    """The ways in which its work may have ended, each with the first tick at which it may have."""
    ends = []
    if group_is_cancelled(history, member, before):
        ends.append(("cancelled", 0))
    for doer in _doers(history, member):
        story, own = history.stories[doer.identity], doer.identity == member.identity
        for each in story.leases:
            if each.may_have("complete") and each.ending.sent < before:
                in_time = each.ending.answered_ms + history.skew_ms >= member.time_ms
                if own or in_time or each.voided:
                    ends.append(("completed" if own else "skipped", each.ending.sent))
        if any(may_die(history, story, x) for x in story.of("enqueue")):
            ends += [("dead", 0)] * (not _is_revived(history, story, since))
        ends += [("cancelled", x.tick) for x in story.of("cancel", "discard", "purge", "erase")]
        cancels = any(group_is_cancelled(history, x, before) for x in story.of("enqueue"))
        if cancels and _may_miss_a_cancel(history, member, story):
            ends.append(("cancelled", 0))
    first = {}
    for ending, tick in ends:
        if tick < before:
            first[ending] = min(tick, first.get(ending, inf))
    return first


def _is_revived(history, story, since):
    """Whether each death that it may have had was certainly undone before that tick."""
    unseen = sum(tick > story.events[0].tick for tick in history.unseen_claims)
    unended = sum(not (x.ending and x.did(x.ending.fields["outcome"])) for x in story.leases)
    if unseen + unended >= _MAX_EXPIRIES or story.of("cancel", "discard", "purge"):
        return False
    redrives = [each for each in story.of("redrive") if each.settled < since]
    return not any(x.voided for x in story.leases) and all(
        any(x.ending.answered < y.tick for y in redrives)
        or any(x.ending.answered < y.asked and y.got < since for y in story.leases)
        for x in story.leases
        if x.may_have("fail")
    )


def _may_miss_a_cancel(history, member, story):
    """Whether another group's cancel may have been applied before this member was."""
    names = ((each.identity[0], place_of(each).get("id")) for each in story.of("enqueue"))
    cancelled = min((history.group_cancels.get(name, inf) for name in names), default=inf)
    own = history.stories[member.identity].of("enqueue")
    first = next(each for each in own if place_of(each) == place_of(member))
    return cancelled < first.settled


def _erase_under_way(history, member):
    erases = history.unannounced(member.identity[0], member.tick)
    return any(member.tick < each.settled for each in erases)

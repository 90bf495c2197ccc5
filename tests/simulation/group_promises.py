"""What a group promises, judged on a history alone. It imports nothing of Fairlane.

That its `then` is one item, and that its members run, is judged as for any other item.
"""

from math import inf

from tests.simulation.history import Broken


def place_of(enqueue):
    return enqueue.fields.get("group") or {}


def members_of(history, then, before=inf):
    """By index, the story of each member that the log had before that tick."""
    account, group = then.identity[0], place_of(then)["id"]
    return {
        place["index"]: history.stories[each.identity]
        for each in history.enqueues.values()
        if "index" in (place := place_of(each))
        and (each.identity[0], place["id"]) == (account, group)
        and each.tick < before
    }


def group_is_cancelled(history, enqueue, before=inf):
    name = enqueue.identity[0], place_of(enqueue).get("id")
    return history.group_cancels.get(name, inf) < before


def check_then(history, lease, may_die):
    """It starts only once each member may have ended, and counts only ends that there may be."""
    then, counts = lease.enqueue, lease.group
    name, size = f"`then` of {then.identity} (leased at tick {lease.got})", place_of(then)["size"]
    cancelled = group_is_cancelled(history, then, lease.got)
    stories = members_of(history, then, lease.got)
    if counts is None:
        raise Broken("of groups", f"{name} has no counts")
    if len(stories) < size and not cancelled:
        raise Broken("of groups", f"{name} started before its members were published")
    most = {"completed": 0, "dead": 0, "cancelled": size - len(stories), "skipped": 0}
    for story in stories.values():
        leases = [each for each in story.leases if each.asked < lease.got]
        may = {
            "completed": any(x.may_have("complete") and x.ending.sent < lease.got for x in leases),
            "dead": any(may_die(history, story, each) for each in story.of("enqueue")),
            "cancelled": cancelled or bool(story.of("cancel", "discard", before=lease.got)),
        }
        if not any(may.values()):
            raise Broken("of groups", f"{name} started before {story.events[0].identity} ended")
        for ending, possible in may.items():
            most[ending] += possible
    if sum(counts[ending] for ending in most) != size or any(counts[x] > most[x] for x in most):
        raise Broken("of groups", f"{name} was told {counts}, though at most {most} can be true")


def group_has_ended(history, then, has_ended):
    """Whether `then` must have been let go, once all is quiet."""
    stories = members_of(history, then)
    whole = len(stories) == place_of(then)["size"]
    return group_is_cancelled(history, then) or (whole and all(map(has_ended, stories.values())))

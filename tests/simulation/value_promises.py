"""Results, progress and tags, judged on a history alone. It imports nothing of Fairlane.

The one exception: after a replay, progress goes back to what the log has. That is at least the
last value of a lease whose end had reached it.
"""

from math import inf

from tests.simulation.history import Broken


def check_leases(history):
    for story in history.stories.values():
        for lease in story.leases:
            allowed = _progress(history, story, lease.enqueue, lease.asked, lease.got, lease.voided)
            if lease.progress not in allowed:
                name = f"{lease.enqueue.identity} (leased at tick {lease.got})"
                raise Broken(8, f"{name} got the progress {lease.progress}, not one of {allowed}")


def check_kept(history, explain, lasting):
    """Once all is quiet. `explain` gives what is stored, and markers are `lasting` or may go."""
    for identity, story in history.stories.items():
        done = [each for each in story.leases if each.may_have("complete")]
        if not done or not _is_named(history, identity):
            continue
        told = explain(identity[:4])
        if told is None and lasting and any(each.did("complete") for each in done):
            raise Broken(8, f"nothing is known of {identity}, which has completed")
        if told is None or told["state"] != "completed":
            continue
        if not any(_tells_of(history, story, each, told, lasting) for each in done):
            kept = {name: told[name] for name in ("result", "progress", "tags")}
            raise Broken(8, f"no run of {identity} has left {kept!s:.300}")


def check_tagged(history, tag, found, lasting):
    """`found` has the account, environment, function and id of all that a search for it gave."""
    tagged = {
        each.identity[:4]
        for each in history.enqueues.values()
        if tag in each.fields.get("tags", ())
    }
    names = {each.identity[:4] for each in history.enqueues.values()}
    if strays := (found & names) - tagged:
        raise Broken(1, f"{strays} never had the tag `{tag}`")
    for identity, story in history.stories.items() if lasting else ():
        ran = any(each.did("complete") for each in story.leases)
        has_it = all(tag in each.enqueue.fields.get("tags", ()) for each in story.leases)
        if ran and has_it and _is_named(history, identity) and identity[:4] not in found:
            raise Broken(1, f"a search for the tag `{tag}` lacks {identity}")


def _is_named(history, identity):
    """Whether its producer gave its id, and its account has not been erased since."""
    return isinstance(identity[3], str) and identity[4] == len(history.erases[identity[0]])


def _tells_of(history, story, lease, told, lasting):
    result = lease.ending.fields.get("result")
    swept = result and not lasting and told["result_error"]  # a group can keep its marker
    return (
        told["result"] == (None if swept else result)
        and told["tags"] == lease.enqueue.fields.get("tags", [])
        and told["progress"] in _progress(history, story, lease.enqueue, inf, inf, lease.voided)
    )


def _progress(history, story, enqueue, asked, got, voided):
    """What the item may have had at some time between those ticks."""
    saves = [
        save
        for lease in story.leases
        for save in lease.saves
        if lease.enqueue is enqueue and save.sent < got and not save.refused
    ]
    sure = [x for x in saves if x.taken < asked and not voided and _stands(history, x, got)]
    later = [x.value for x in saves if not any(_replaces(each, x) for each in sure)]
    return later if sure else [None, *later]


def _stands(history, save, before):
    lease = save.lease
    ended = lease.ending and lease.ending.status == "ok"
    replayed = any(tick < before for tick in history.takeovers)
    return not lease.voided and (ended or not replayed)


def _replaces(save, other):
    if save.lease is other.lease:
        return other.taken < save.sent and other.value != save.value
    return other.lease.got < save.lease.asked and not other.lease.voided

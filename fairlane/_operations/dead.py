"""Dead letters in groups by error, and one redrive or discard for all of a group."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from fairlane._operations.fanout import Fanout
from fairlane._operations.listings import scope_node
from fairlane._operations.paging import read_cursor, write_cursor
from fairlane.dequeue.views.dead import Death, deaths
from fairlane.schemas import reports
from fairlane.schemas.errors import InvalidInput, Refused
from fairlane.schemas.events import Discard, Redrive
from fairlane.schemas.times import to_datetime

_MAX_READ = 50_000  # from each database
_MAX_GROUPS = 50
_NAMED_ACCOUNTS = 5


class _Seen(NamedTuple):
    """Enough to find a set of deaths again, and to tell whether it has changed."""

    node: bytes
    group: bytes  # the error's digest; empty for every error
    until_ms: int
    size: int
    digest: bytes
    last_key: bytes  # empty if all were read


def group_dead(
    fanout: Fanout, account: str | None, function: str | None, env: str | None, error: str | None
) -> reports.DeadGroups:
    node = scope_node(account, function, env)
    found, last_key = _read(fanout, node)
    by_error: dict[str, list[Death]] = defaultdict(list)
    for death in found:
        by_error[death.error].append(death)
    largest = sorted(by_error, key=lambda each: (-len(by_error[each]), each))[:_MAX_GROUPS]
    matching = found if error is None else by_error.get(error)
    return reports.DeadGroups(
        total=len(found),
        matching=_group(node, error, matching, last_key) if matching else None,
        groups=[_group(node, each, by_error[each], last_key) for each in largest],
        complete=not last_key,
        unreachable=list(fanout.errors),
    )


def act_on_dead(fanout: Fanout, kind: type[Redrive | Discard], seen: str) -> int:
    """Return how many events it published."""
    try:
        was = read_cursor(seen, _Seen(b"", b"", 0, 0, b"", b""), _Seen)
    except InvalidInput:
        raise InvalidInput("`seen` must be that of a group from /v1/dead/groups") from None
    found, _ = _read(fanout, was.node)
    errors = {each for each in {x.error for x in found} if was.group in (b"", _digest([each]))}
    same = [
        death
        for death in found
        if death.error in errors
        and death.died_ms <= was.until_ms
        and (not was.last_key or death.key <= was.last_key)
    ]
    if _digest_of(same) != was.digest:
        if fanout.errors:
            raise Refused(f"nothing was done: {fanout.unavailable(list(fanout.errors))}")
        raise Refused(
            f"nothing was done, because these dead letters have changed since they were listed: "
            f"there were {was.size:,}, and are now {len(same):,}. Look at them again"
        )
    events = [kind(**each.name._asdict(), id=each.id, death=each.death) for each in same]
    with closing(fanout.backend.publisher()) as publisher:
        publisher.publish(events)
    return len(events)


def _read(fanout: Fanout, node: bytes) -> tuple[list[Death], bytes]:
    """In the order of their keys; and the last key, if there are more."""
    pages = fanout.each(lambda each: list(islice(deaths(each, node), _MAX_READ + 1))).values()
    last_key = min((page[-2].key for page in pages if len(page) > _MAX_READ), default=b"")
    # During a move, both databases may have the same row.
    found = {x.key: x for page in pages for x in page if not last_key or x.key <= last_key}
    return [found[key] for key in sorted(found)], last_key


def _group(
    node: bytes, error: str | None, members: Sequence[Death], last_key: bytes
) -> reports.DeadGroup:
    accounts = Counter(death.name.account for death in members)
    until_ms = max(death.died_ms for death in members)
    group = b"" if error is None else _digest([error])
    return reports.DeadGroup(
        error=error,
        count=len(members),
        accounts=len(accounts),
        by_account=dict(accounts.most_common(_NAMED_ACCOUNTS)),
        last_died_at=to_datetime(until_ms),
        seen=write_cursor(
            _Seen(node, group, until_ms, len(members), _digest_of(members), last_key)
        ),
    )


def _digest_of(members: Sequence[Death]) -> bytes:
    return _digest([death.key.hex() + death.death for death in members])


def _digest(texts: Sequence[str]) -> bytes:
    return blake2b("\n".join(texts).encode(), digest_size=12).digest()

"""Once all is quiet: usage has counted each run once, and search finds each item that is left."""

from collections import Counter
from datetime import UTC, datetime

import msgspec

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import all_rows
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.errors import NotFound
from tests.simulation import value_promises
from tests.simulation.history import Broken
from tests.simulation.workflow_promises import FUNCTIONS

_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def check_usage(history, operations):
    """A result that was never answered, or not logged before a loss, may count or not."""
    least, most, ended = Counter(), Counter(), Counter()
    for lease in history.leases:
        *name, _, erasures = lease.enqueue.identity
        if erasures == len(history.erases[name[0]]):
            most[*name] += lease.may_have("complete")
            if history.may_meet_erase(lease):
                continue  # a run that overtakes an erase counts for the erased account
            least[*name] += lease.did("complete")
            ended[*name] += lease.did("complete", "fail", "snooze")
    rows = operations.usage(*_ALWAYS, by=("account", "env", "function")).rows
    counted = {(x.account, x.env, x.function): (x.completed, x.runs) for x in rows}
    for name in sorted({*most, *counted}):
        if name[2] in FUNCTIONS:
            continue  # the history has no leases of workflows
        completed, runs = counted.get(name, (0, 0))
        if not least[name] <= completed <= most[name] or runs < ended[name]:
            raise Broken(
                3,
                f"usage has {completed} completions in {runs} runs of {name}, which has had "
                f"{least[name]} to {most[name]} in at least {ended[name]}",
            )


def check_search(backend, operations):
    """While nothing runs or comes due."""
    stored = Counter(
        (record.id, "dead" if record.item.dead else "queued")
        for database in backend.databases.values()
        for rows in all_rows(database, layout.RECORDS)
        for _, value in rows
        if (record := decode_record(value)).item and not record.lacks_payload
    )
    found = Counter((x.id, x.state) for x in _search(operations, state=("queued", "dead")))
    if found != stored:
        raise Broken(1, f"search lacks {stored - found}, and has too many of {found - stored}")


def check_values(history, operations, tags, run_seconds):
    def explain(name):
        account, env, function, id = name
        try:
            told = operations.explain(account, function, id, env=env)
        except NotFound:
            return None
        return msgspec.json.decode(msgspec.json.encode(told))

    lasting = history.window_ms > run_seconds * 1000
    value_promises.check_kept(history, explain, lasting)
    for tag in tags:
        found = {(x.account, x.env, x.function, x.id) for x in _search(operations, tag=tag)}
        value_promises.check_tagged(history, tag, found, lasting)


def _search(operations, **filters):
    after = ""
    while after is not None:
        page = operations.search(**filters, after=after, limit=7)
        yield from page.items
        after = page.next

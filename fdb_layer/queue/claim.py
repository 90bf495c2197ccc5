"""The transaction that leases, from queues and from the inbox, and how one is taken back."""

from collections.abc import Sequence
from itertools import chain

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.inbox.leasing import lease_entries
from fairlane.fdb_layer.queue.function import Function
from fairlane.fdb_layer.queue.grants import Grant, decode_grant, stored_as_grants
from fairlane.fdb_layer.queue.items import fill_payloads
from fairlane.fdb_layer.queue.queue_claim import QueueClaim
from fairlane.fdb_layer.queue.reached import limits_used_up
from fairlane.fdb_layer.queue.scan import read_weights
from fairlane.fdb_layer.queue.settle import first_grants, revoke
from fairlane.fdb_layer.queue.visits import CLAIM_TIMEOUT_SECONDS, Claim, Visit
from fairlane.schemas.records import Copy

CLAIM_ID_BYTES = 12


def claim(database: Database, request: Claim) -> tuple[list[Visit], bool]:
    """Lease what the wants and the limits allow. Also says whether it had to try again."""

    def attempt(unit: UnitOfWork) -> tuple[list[Visit], UnitOfWork]:
        visits = _recover(unit, request) or _lease(unit, request)
        return visits, unit

    visits, unit = database.change(attempt, CLAIM_TIMEOUT_SECONDS)
    totals = unit.total_limits.states()
    for visit in visits:
        visit.totals, visit.used_up = totals, limits_used_up(unit, visit)
        if function := unit.functions.get(visit.function):
            visit.pointer, visit.max_attempts = function.pointer, function.settings.max_attempts
    return visits, unit.tx.attempt > 0


def granted(unit: UnitOfWork, claim_id: bytes, functions: Sequence[bytes]) -> dict[bytes, Grant]:
    """The grants that a claim has made. The read also keeps a late commit from adding any."""
    spans = [layout.under(layout.GRANTS + function + claim_id, 1 << 16) for function in functions]
    shared, *pages = unit.tx.scan_many(
        [layout.under(layout.SHARED_GRANTS + claim_id, 1 << 16), *spans]
    )
    unit.shared_grants.note(shared)
    entries = unit.shared_grants.entries_of([key[len(layout.SHARED_GRANTS) :] for key, _ in shared])
    grants = {key[len(layout.GRANTS) :]: decode_grant(value) for key, value in chain(*pages)}
    return grants | stored_as_grants(unit, entries)


def abandon(unit: UnitOfWork, claim_id: bytes, functions: Sequence[bytes]) -> bool:
    """Take back what a claim has granted, and keep it from committing later. False: call again."""
    if grants := granted(unit, claim_id, functions):
        revoke(unit, first_grants(grants.items()), delivered=False)
        return False
    for prefix in (layout.SHARED_GRANTS, *(layout.GRANTS + function for function in functions)):
        unit.tx.clear_range(prefix + claim_id, layout.end_of(prefix + claim_id))
    return True


def _lease(unit: UnitOfWork, request: Claim) -> list[Visit]:
    queued = [want for want in request.wants if not want.entries]
    visits = QueueClaim(unit, request, queued).run() if queued else []
    _fill_payloads(unit, visits)
    # Second, so that it counts against an account's limit what the queues have just taken.
    return visits + lease_entries(unit, request)


def _recover(unit: UnitOfWork, request: Claim) -> list[Visit]:
    if not unit.tx.maybe_committed:
        return []
    grants = granted(unit, request.id, [want.function for want in request.wants])
    nodes = {reference[: layout.FUNCTION_BYTES]: 0 for reference in grants}
    unit.load_functions(nodes)
    weights = read_weights(unit, [node[: layout.ENVIRONMENT_BYTES] for node in nodes])
    visits = {node: _visit_of(unit.functions[node], weights) for node in nodes}
    for reference, grant in grants.items():
        visits[reference[: layout.FUNCTION_BYTES]].grants[reference] = grant
    _fill_payloads(unit, list(visits.values()))
    for want in request.wants:
        if want.function in visits:
            visits[want.function].unused = want.entries  # a later claim drops those that are gone
    return list(visits.values())


def _visit_of(function: Function, environment_weights: dict[bytes, float]) -> Visit:
    return Visit(
        function.id,
        function.info.name,
        account_weight=function.account.settings.weight,
        environment_weight=environment_weights.get(function.id[: layout.ENVIRONMENT_BYTES], 1.0),
        untouched=True,
    )


def _fill_payloads(unit: UnitOfWork, visits: list[Visit]) -> None:
    large = [
        (visit.function, Copy(lease.record), lease)
        for visit in visits
        for grant in visit.grants.values()
        for lease in grant.leases.values()
        if lease.data is None
    ]
    fill_payloads(unit.tx, ((function, copy) for function, copy, _ in large))
    for _, copy, lease in large:
        lease.data = copy.data

"""The audit of an installation: each database, then whether each account has one owner."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import msgspec

from fairlane._operations.fanout import Fanout
from fairlane.dequeue.audit import MESSAGES, Audit
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.assignments import all_assignments
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.meta import require_ready
from fairlane.fdb_layer.moves.homes import all_homes
from fairlane.fdb_layer.queues import decode_info
from fairlane.processors.backend import Backend
from fairlane.schemas.erasures import base_after, counted_epoch
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.reports import CheckReport, Finding
from fairlane.schemas.routes import Assignment

_OWNING = ("owner", "preparing", "rehoming", "catching_up")
_UNVERIFIED = (
    "its counters were not verified: it is too large for one transaction, and changed while it "
    "was counted; check again while it is quiet"
)

_Homes = dict[str, Home]  # by database


def check(fanout: Fanout, repair: bool) -> CheckReport:
    backend = fanout.backend
    problems: list[Finding] = []
    unverified: list[Finding] = []

    def audit(database: Database) -> Audit:
        database.engine.read(partial(require_ready, database=database.name))
        done = Audit(database, repair)
        done.run()
        for (code, node, repaired), count in done.found.items():
            message = MESSAGES[code] + f" ({count} times)" * (count > 1)
            problems.append(database.view(partial(_finding, node, code, message, repaired)))
        for node in done.unjudged:
            unverified.append(database.view(partial(_finding, node, "busy", _UNVERIFIED, False)))
        return done

    audits = fanout.each(audit).values()
    homes: dict[str, _Homes] = defaultdict(dict)
    # Homes can be compared only once all rows can be read.
    readable = not any(problem.code == "unreadable" for problem in problems)
    for name, found in fanout.each(lambda x: list(all_homes(x)) if readable else []).items():
        for home in found:
            homes[home.account][name] = home
    if readable and not fanout.errors:
        owners = partial(_check_owners, backend, homes, repair)
        for findings in fanout.each(owners, [backend.config.metadata_database]).values():
            problems += findings
    for name, error in fanout.errors.items():
        code = "configuration" if name in fanout.mismatched else "unreachable"
        problems.append(Finding(database=name, code=code, message=error))
    return CheckReport(
        ok=all(problem.repaired for problem in problems),
        accounts=len(homes),
        functions=sum(each.functions for each in audits),
        items=sum(each.items for each in audits),
        problems=problems,
        unverified=unverified,
    )


def _finding(node: bytes, code: str, message: str, repaired: bool, unit: UnitOfWork) -> Finding:
    home, names = None, {}
    with suppress(msgspec.DecodeError):  # which is a finding of its own
        home = unit.account(node[: layout.ACCOUNT_BYTES]).home if node else None
        info = unit.tx.get(layout.FUNCTIONS + node + layout.INFO)
        names = decode_info(info).name._asdict() if info else {}
    return Finding(
        database=unit.database.name,
        code=code,
        message=message,
        repaired=repaired,
        **{"account": home.account if home else None} | names,
    )


def _check_owners(
    backend: Backend, homes: dict[str, _Homes], repair: bool, metadata: Database
) -> list[Finding]:
    assigned = dict(all_assignments(metadata))
    findings = []
    for account in homes | assigned:
        if not _judge(homes.get(account, {}), assigned.get(account)):
            continue
        # Homes and epochs only move forward. So if two readings agree, all of it was true at once.
        state = _read_state(backend, account)
        if (verdict := _judge(*state)) and state == _read_state(backend, account):
            code, message, true = verdict
            if repair and true:
                backend.directory.announce({account: true})
            findings.append(
                Finding(
                    database=metadata.name,
                    code=code,
                    message=message,
                    account=account,
                    repaired=repair and true is not None,
                )
            )
    return findings


def _read_state(backend: Backend, account: str) -> tuple[_Homes, Assignment | None]:
    """Without what is left of an erased account, in databases that have yet to read the erase."""
    homes: _Homes = {}
    base = 0
    for name, database in backend.databases.items():
        try:
            found = database.view(lambda unit: unit.account(layout.account_id(account)))
        except Unavailable as error:
            raise Unavailable(f"owners were not checked; database `{name}`: {error}") from None
        homes |= {name: found.home} if found.home else {}
        base = max(base, base_after(found.erased))
    at = backend.directory.find([account]).get(account)
    homes = {name: home for name, home in homes.items() if home.at.epoch > base}
    return homes, at if at and at.epoch > base else None


def _judge(homes: _Homes, at: Assignment | None) -> tuple[str, str, Assignment | None] | None:
    """What is wrong, if anything, and the assignment that would put it right."""
    owners = {name: home.at for name, home in homes.items() if home.state in _OWNING}
    if len(owners) > 1:
        return "two_owners", f"databases {', '.join(owners)} each own it", None
    if any(home.unsettled for home in homes.values()):
        return None
    if at is None and not homes:
        return None  # it has been erased
    if not owners and any(home.source for home in homes.values()):
        return None  # given up to a replay that is about to reserve it
    if not owners:
        # A new account has an assignment before its first event has been applied.
        new = (
            at is not None
            and counted_epoch(at.epoch) == 1
            and not any(counted_epoch(x.since) for x in homes.values())
        )
        return None if new else ("no_owner", "no database owns it; replay it into one", None)
    ((name, own),) = owners.items()
    if own == at:
        return None
    told = f"says `{at.shard}` at epoch {at.epoch}" if at else "does not know it"
    message = f"`{name}` has it on `{own.shard}` at epoch {own.epoch}, but the metadata {told}"
    return "wrong_assignment", message, own if at is None or at.epoch < own.epoch else None

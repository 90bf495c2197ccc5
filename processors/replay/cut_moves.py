"""Moves whose source or destination has been lost, for a replay into another database."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import Database, UnitOfWork, all_rows
from fairlane.fdb_layer.landing import hand_over
from fairlane.fdb_layer.meta import require_ready
from fairlane.fdb_layer.moves import source
from fairlane.fdb_layer.moves.destination import take_receipt
from fairlane.fdb_layer.moves.homes import read_homes, unsettled_homes
from fairlane.fdb_layer.queues import decode_info
from fairlane.ingest.log.seam import Entry
from fairlane.processors.backend import Backend
from fairlane.processors.outcomes import publish_outbox
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import Receipt, pack
from fairlane.schemas.routes import Topic

_PAGE_FUNCTIONS = 200
_MOST_IDLE_STEPS = 1_000


def send_the_rest(backend: Backend, lost: str, accounts: Collection[str]) -> None:
    """End the moves to a lost database. Its log then has their accounts whole."""
    for database in backend.databases.values():
        homes: list[Home] = []
        with suppress(Unavailable):  # the replay refuses the accounts that it may still have
            homes = list(unsettled_homes(database)) if database.name != lost else []
        for home in homes:
            wanted = home.account in accounts or not accounts
            if wanted and home.state == "leaving" and home.at.database == lost:
                _send_the_rest(backend, database, home)


def has_left(backend: Backend, arriving: Home) -> bool:
    """Whether every other database says that it has nothing left of an account."""

    def read(unit: UnitOfWork) -> list[Home]:
        require_ready(unit.tx, unit.database.name)
        return read_homes(unit, [layout.account_id(arriving.account)])

    others = (x for x in backend.databases.values() if x.name != arriving.at.database)
    try:
        homes = [home for database in others for home in database.view(read)]
    except Unavailable:
        return False
    return all(x.vacated or (x.at.epoch > arriving.at.epoch and x.arriving) for x in homes)


def end_copying(database: Database, accounts: Sequence[str]) -> None:
    """The replay has brought whatever a move had yet to."""

    def work(nodes: list[bytes], unit: UnitOfWork) -> None:
        infos = unit.tx.get_many([layout.FUNCTIONS + x + layout.INFO for x in nodes], snapshot=True)
        cut = [
            x for x, info in zip(nodes, infos, strict=True) if info and decode_info(info).copying
        ]
        if cut:
            hand_over(unit, [], [], copying=dict.fromkeys(cut, False))

    for account in accounts:
        for rows in all_rows(database, layout.NAMES + layout.account_id(account), _PAGE_FUNCTIONS):
            database.change(partial(work, [layout.function_of(key) for key, _ in rows]))


def _send_the_rest(backend: Backend, database: Database, home: Home) -> None:
    """As the mover does, but a batch counts as received once the log has it."""
    account, idle = layout.account_id(home.account), 0

    def advance(unit: UnitOfWork) -> source.Step | None:
        now = unit.account(account).home
        if now is None or (now.state, now.at) != (home.state, home.at):
            return None
        source.note_announced(unit, account, home.at)
        source.resend_now(unit, account)
        return source.advance(unit, account)

    backend.apply_arrivals(database)
    publish_outbox(backend.log, database)
    backend.directory.announce({home.account: home.at})
    while step := database.change(advance):
        if batch := step.batch:
            backend.log.append([Entry(Topic(home.at.database, "moves"), home.account, pack(batch))])
            receipt = Receipt(batch.account, batch.transfer, batch.sequence)
            database.change(partial(take_receipt, receipt=receipt))
        elif (idle := idle + 1) > _MOST_IDLE_STEPS:
            raise Unavailable(
                f"the owner of `{database.name}` has yet to let go of `{home.account}`"
            )
        else:
            database.change(lambda unit: unit.notify(account))
            backend.apply_arrivals(database)
    publish_outbox(backend.log, database)

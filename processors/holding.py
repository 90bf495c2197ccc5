"""Applying held events once they can be, and ending an account's catching up."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import partial

from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import Database, UnitOfWork
from fairlane.fdb_layer.intake import Routing, owning_state, take_in, unhold
from fairlane.fdb_layer.meta import require_ready
from fairlane.fdb_layer.moves.homes import KnownHomes, in_pages, read_homes
from fairlane.fdb_layer.queues import decode_info
from fairlane.processors.backend import Backend
from fairlane.processors.forwarding import Forwarder
from fairlane.processors.halving import in_halves
from fairlane.processors.newcomers import newcomers
from fairlane.schemas.errors import InvalidInput, NewerEvent
from fairlane.schemas.homes import Home
from fairlane.schemas.messages import HeldEvent, Rejection
from fairlane.schemas.stamps import Stamped, stamp_ms, stamp_place

_PAGE_ROWS = 500
_PAGE_ACCOUNTS = 200


class HeldEventApplier:
    def __init__(self, backend: Backend, database: Database, forwarder: Forwarder) -> None:
        self._databases = backend.databases
        self._database = database
        self._forwarder = forwarder
        self._begin = b""
        self._unsettled_begin = b""
        self._catching_up: dict[str, Home] = {}  # that this pass has found
        self._known = KnownHomes(database)
        self._awaited: dict[bytes, None] = {}  # functions that this pass has found being copied
        self._asked: dict[bytes, bytes] = {}  # for each, where its unseen held events begin

    def step(self) -> bool:
        """Take one page, and say whether the pass goes on."""
        self._forwarder.probe_directory()
        ready, following, caught_up = self._database.view(self._look)
        if ready:
            in_halves(ready, self._release)
        self._catching_up |= {home.account: home for home in caught_up}
        self._begin = following
        if following or self._unsettled_begin:
            return True
        homes, self._catching_up = list(self._catching_up.values()), {}
        for page in in_pages(self._known.among(homes)):
            self._database.change(partial(_finish, page))
        awaited, self._awaited = self._awaited, {}
        self._asked = {node: self._asked.get(node, b"") for node in awaited}
        return sum(map(self._let_newcomers_in, awaited)) > 0

    def _let_newcomers_in(self, function: bytes) -> bool:
        """Say whether it has more held events to look at."""

        def read(unit: UnitOfWork) -> tuple[Home | None, list[tuple[bytes, HeldEvent]]]:
            home = unit.account(function[: layout.ACCOUNT_BYTES]).home
            info = unit.tx.get(layout.FUNCTIONS + function + layout.INFO, snapshot=True)
            if not (home and home.state == "incoming" and info and decode_info(info).copying):
                return None, []  # its settings have yet to come
            return home, held.read_held(unit.tx, function, _PAGE_ROWS, self._asked[function])

        home, page = self._database.view(read)
        if not (home and page) or (new := newcomers(self._databases, home, page)) is None:
            return False
        if ready := [(key, event) for key, event in page if event.stamp in new]:
            in_halves(ready, partial(self._release, new=new))
        self._asked[function] = layout.end_of(page[-1][0])
        return len(page) > _PAGE_ROWS // 2

    def _look(self, unit: UnitOfWork) -> tuple[list[tuple[bytes, HeldEvent]], bytes, list[Home]]:
        span = layout.under(layout.UNSETTLED, _PAGE_ACCOUNTS, self._unsettled_begin)
        unsettled, first = unit.tx.scan_many(
            [span, layout.under(layout.HELD, 1, self._begin)], snapshot=True
        )
        if unsettled or first:
            require_ready(unit.tx, self._database.name)
        if first:
            return *self._page(unit), []
        full = len(unsettled) == _PAGE_ACCOUNTS
        self._unsettled_begin = layout.after(unsettled[-1][0]) if full else b""
        homes = read_homes(unit, [key[len(layout.UNSETTLED) :] for key, _ in unsettled])
        return [], b"", [home for home in homes if home.state == "catching_up"]

    def _page(self, unit: UnitOfWork) -> tuple[list[tuple[bytes, HeldEvent]], bytes]:
        page = held.read_held(unit.tx, b"", _PAGE_ROWS, self._begin)
        nodes = {layout.function_of(key): None for key, _ in page}
        unit.load_accounts(node[: layout.ACCOUNT_BYTES] for node in nodes)
        stuck = {node for node in nodes if self._is_stuck(unit, node)}
        self._awaited |= {
            x: None for x in nodes if x in stuck and unit.account(x[: layout.ACCOUNT_BYTES]).home
        }
        last = layout.function_of(page[-1][0])
        following = layout.end_of(layout.HELD + last if last in stuck else page[-1][0])
        ready = [(key, event) for key, event in page if layout.function_of(key) not in stuck]
        return ready, following

    def _is_stuck(self, unit: UnitOfWork, node: bytes) -> bool:
        home = unit.account(node[: layout.ACCOUNT_BYTES]).home
        if home is None or home.at.database not in self._database.config.databases:
            return node == held.NEWER or self._forwarder.directory_down
        return home.awaits(node) and any(node[layout.ACCOUNT_BYTES :])

    def _release(
        self, ready: Sequence[tuple[bytes, HeldEvent]], new: Container[bytes] = ()
    ) -> None:
        events: dict[bytes, Stamped | HeldEvent | None] = {}
        for key, event in ready:
            try:
                events[key] = unhold(event)
            except NewerEvent:  # an older release held it, and it is still too new
                events[key] = event
            except InvalidInput as error:
                events[key] = None
                self._forwarder.reject([_rejection(event, error)])

        def work(routing: Routing, unit: UnitOfWork) -> Counter[str]:
            firsts = unit.tx.get_many([key + bytes(2) for key in events])
            parsed = []
            for (key, event), first in zip(events.items(), firsts, strict=True):
                if first is not None:
                    held.remove_held(unit.tx, key)
                    if isinstance(event, Stamped):
                        parsed.append(event)
                    elif event:
                        held.write_held(unit.tx, held.NEWER, event)
            return take_in(unit, parsed, routing, were_held=True, new=new)

        self._forwarder.counts.update(self._forwarder.commit(work))


def _finish(homes: list[Home], unit: UnitOfWork) -> None:
    require_ready(unit.tx, unit.database.name)  # it may have been emptied since they were listed
    unit.load_accounts(layout.account_id(home.account) for home in homes)
    for home in homes:
        if unit.account(layout.account_id(home.account)).home == home:
            unit.set_home(replace(home, state=owning_state(unit, home.account), force=False))


def _rejection(event: HeldEvent, error: InvalidInput) -> Rejection:
    first = event.text[:1000].decode(errors="backslashreplace")
    lane = "bulk" if event.bulk else "events"
    return Rejection(lane, *stamp_place(event.stamp), stamp_ms(event.stamp), str(error), first)

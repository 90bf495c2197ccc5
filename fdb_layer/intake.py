"""Applying events: each one lands here, is forwarded, or is held."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from fairlane.fdb_layer import held, layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.defaults import defaults_in, store_defaults, to_pass_on
from fairlane.fdb_layer.event_warnings import warn_of
from fairlane.fdb_layer.landing import land
from fairlane.fdb_layer.moves.erasures import note_erasure
from fairlane.fdb_layer.records import decode_record
from fairlane.schemas.erasures import base_after, counted_epoch, erasure_before
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import (
    NO_ACCOUNT,
    Discard,
    Enqueue,
    Erase,
    Redrive,
)
from fairlane.schemas.homes import Home, HomeState
from fairlane.schemas.messages import HeldEvent
from fairlane.schemas.records import FunctionName, Record
from fairlane.schemas.routes import Assignment
from fairlane.schemas.stamps import Stamped, stamp_ms

# How many held rows a transaction takes along, so that a busy account can finish catching up.
_CATCH_UP_ROWS = 500


@dataclass
class Routing:
    """What has been done outside the transaction."""

    routes: dict[str, Assignment | None] = field(default_factory=dict)  # None: not to be had now
    forwarded: set[bytes] = field(default_factory=set)  # stamps
    erased: dict[bytes, str] = field(default_factory=dict)  # by stamp, to take out of the cache


@dataclass
class RoutingNeeded(Exception):
    """Nothing was committed. Look these accounts up, forward these events, and come again."""

    tiers: dict[str, str | None] = field(default_factory=dict)
    latest: dict[str, bytes] = field(default_factory=dict)  # the stamps of those accounts' events
    forwards: list[tuple[Assignment, Stamped]] = field(default_factory=list)


def take_in(
    unit: UnitOfWork,
    events: Sequence[Stamped],
    routing: Routing,
    *,
    were_held: bool = False,
    new: Container[bytes] = (),
) -> Counter[str]:
    """Return how many were applied, forwarded and held.

    `new` has the stamps of enqueues that are known to repeat nothing that a move has yet to bring.
    """
    accounts: dict[str, list[Stamped]] = defaultdict(list)
    erases = []
    for each in events:
        if isinstance(each.event, Erase):
            erases.append(each)
        else:
            accounts[each.event.account].append(each)
    settled = unit.settled_homes()
    unit.load_accounts(layout.account_id(each.event.account) for each in erases)
    for each in erases:
        note_erasure(unit, layout.account_id(each.event.account), each.stamp)
        routing.erased[each.stamp] = each.event.account
    if defaults := accounts.pop(NO_ACCOUNT, []):
        store_defaults(unit, defaults_in(defaults))
    landing: list[Stamped] = []
    shards = {}
    for account in [] if erases else list(accounts):
        if known := settled.get(layout.account_id(account)):
            shards[account], erased = known
            if not erased and not any(each.via for each in accounts[account]):
                landing += accounts.pop(account)
    unit.load_accounts(map(layout.account_id, accounts))
    holding = held.accounts_with_held(
        unit.tx,
        [x for x, own in accounts.items() if x in routing.routes or any(each.via for each in own)],
    )
    unsent = [each for each in defaults + erases if each.stamp not in routing.forwarded]
    needed = RoutingNeeded(forwards=to_pass_on(unit, unsent))
    waiting: list[Stamped] = []
    spare_rows = _CATCH_UP_ROWS
    dropped = 0
    for account, every in accounts.items():
        own = _since_erasure(unit, account, every, routing)
        dropped += len(every) - len(own)
        if not own:
            continue
        home = _find_home(unit, account, own, routing, needed, account in holding)
        if home is None:
            waiting += own
        elif home.departed or home.will_leave:
            for each in own:
                if each.via and each.via.epoch >= home.at.epoch:
                    waiting.append(each)  # a forward goes only towards a higher epoch
                elif each.stamp not in routing.forwarded:
                    needed.forwards.append((home.at, each))
        elif home.arriving:
            if home.state == "incoming":
                landing += [each for each in own if each.stamp in new]
                own = [each for each in own if each.stamp not in new]
            spare_rows = _sort_out(unit, home, own, landing, waiting, spare_rows, were_held)
        else:
            landing += own
        if home:
            shards[account] = home.at.shard
    if needed.tiers or needed.forwards:
        raise needed
    for each in waiting:
        held.hold(unit.tx, each)
    applied = len(defaults + erases) + dropped + len(landing)
    warn_of(unit, landing, shards)
    land(unit, landing)
    return Counter(applied=applied, held=len(waiting), forwarded=len(routing.forwarded))


def arrive(unit: UnitOfWork, account: str, at: Assignment) -> Home:
    """Begin to store the events of an account that is moving here."""
    old = unit.account(layout.account_id(account)).home
    source = old.at.database if old else None  # until a batch says
    home = Home(account, "incoming", at, since=at.epoch, moved_ms=unit.now_ms, source=source)
    return unit.set_home(home)


def owning_state(unit: UnitOfWork, account: str) -> HomeState:
    return "catching_up" if held.has_held(unit.tx, layout.account_id(account)) else "owner"


def unhold(event: HeldEvent) -> Stamped:
    return Stamped(event.stamp, parse_event(event.text), event.bulk, event.via, event.past)


def hold_undecided(unit: UnitOfWork, events: Sequence[Stamped]) -> list[Stamped]:
    """Hold what would bring a singleton to its key in an account that has left. Return the rest.

    The new database may have decided it. Were a replay to decide too, each database might skip
    an item that the other had let in.
    """
    keys = {
        each.stamp: layout.record_key(
            layout.function_id(FunctionName(event.account, event.env, event.function)),
            event.id or each.stamp.hex(),
        )
        for each in events
        if isinstance(event := each.event, Enqueue | Redrive | Discard)
        and (not isinstance(event, Enqueue) or event.singleton)
        and unit.account(layout.account_id(event.account)).known_home.will_leave
    }
    values = dict(zip(keys, unit.tx.get_many(list(keys.values())), strict=True))
    rest = []
    for each in events:
        if each.stamp in values and _is_undecided(each, values[each.stamp]):
            held.hold(unit.tx, each)
        else:
            rest.append(each)
    return rest


def _is_undecided(each: Stamped, stored: bytes | None) -> bool:
    record = decode_record(stored) if stored else Record("")
    if isinstance(each.event, Enqueue):
        return record.item is None and stamp_ms(each.stamp) > record.closed_until_ms
    # A discard too, or it would overtake a redrive that is held.
    return bool(record.item and record.item.dead and record.item.rule in ("skip", "replace"))


def _since_erasure(
    unit: UnitOfWork, account: str, events: list[Stamped], routing: Routing
) -> list[Stamped]:
    """Those that no erase has come after. A route may tell of one that is still in the log."""
    node = layout.account_id(account)
    routes = filter(None, (routing.routes.get(account), *(each.via for each in events)))
    note_erasure(unit, node, erasure_before(max((at.epoch for at in routes), default=0)))
    scope = unit.account(node)
    if not scope.erased:
        return events
    later = [each for each in events if each.stamp > scope.erased]
    settled = scope.home is not None and scope.home.state == "owner"
    return later if settled else held.without_overtakers(unit.tx, later)


def _find_home(
    unit: UnitOfWork,
    account: str,
    events: list[Stamped],
    routing: Routing,
    needed: RoutingNeeded,
    has_held: bool,
) -> Home | None:
    scope = unit.account(layout.account_id(account))
    home, base = scope.home, base_after(scope.erased)
    if scope.being_erased:
        return None
    if home and home.state != "gone":
        return home
    vias = (each.via for each in events if each.via and each.via.epoch > base)
    at = max(vias, key=lambda via: via.epoch, default=None)
    databases = unit.database.config.databases
    if home:
        if at and at.epoch > home.at.epoch:
            return arrive(unit, account, at)
        if home.at.database in databases:
            return home
        at = None  # the database that it went to has been retired
    if at is None and account not in routing.routes:
        tiers = (getattr(each.event, "tier", None) for each in events)
        needed.tiers[account] = next(filter(None, tiers), None)
        needed.latest[account] = max(each.stamp for each in events)
    at = at or routing.routes.get(account)
    if at is None or at.database not in databases or at.epoch <= (home.at.epoch if home else base):
        return None
    if at.database != unit.database.name:
        gone = replace(home, at=at, source=None) if home else Home(account, "gone", at, since=0)
        return unit.set_home(gone)
    if counted_epoch(at.epoch) > 1:
        return arrive(unit, account, at)
    return unit.set_home(Home(account, "catching_up" if has_held else "owner", at, since=at.epoch))


def _sort_out(
    unit: UnitOfWork,
    home: Home,
    events: list[Stamped],
    landing: list[Stamped],
    waiting: list[Stamped],
    spare_rows: int,
    were_held: bool,
) -> int:
    """Hold what must wait for markers, dead letters, settings or its function's held events."""
    backed_up: dict[bytes, bool] = {}
    # A replay may have held limits that were in force, and no item may start ahead of those.
    unconfigured = home.state == "catching_up" and held.has_held(
        unit.tx, held.settings_place(home.account), snapshot=True
    )
    erased = unit.account(layout.account_id(home.account)).erased
    for each in events:
        event = each.event
        waits = False
        if isinstance(event, Enqueue | Redrive | Discard):
            node = layout.function_id(FunctionName(event.account, event.env, event.function))
            waits = home.awaits(node) or unconfigured
            if not waits and not were_held and isinstance(event, Enqueue) and event.key is not None:
                if node not in backed_up:
                    earlier = held.read_held(unit.tx, node, spare_rows) if spare_rows > 0 else []
                    for key, kept in earlier:
                        held.remove_held(unit.tx, key)
                        if kept.stamp > erased:
                            landing.append(unhold(kept))
                        spare_rows -= 1 + len(kept.text) // 2_000
                    unsure = bool(earlier) or spare_rows <= 0
                    backed_up[node] = unsure and held.has_held(unit.tx, node, snapshot=True)
                waits = backed_up[node]
        (waiting if waits else landing).append(each)
    return spare_rows

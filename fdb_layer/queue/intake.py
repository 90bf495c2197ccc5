"""Applying events: each one lands here, is forwarded, or is held."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.groups.ending import cancel_on_arrival
from fairlane.fdb_layer.inbox.intake import InboxIntake
from fairlane.fdb_layer.moves.erasures import note_erasure
from fairlane.fdb_layer.moves.requests import request_move
from fairlane.fdb_layer.queue import held
from fairlane.fdb_layer.queue.defaults import defaults_in, store_defaults, to_pass_on
from fairlane.fdb_layer.queue.event_warnings import warn_of
from fairlane.fdb_layer.queue.exclusion import resolve_keys
from fairlane.fdb_layer.queue.items import decode_record, merge_copies
from fairlane.fdb_layer.queue.schedules import merge_schedules
from fairlane.schemas.erasures import base_after, counted_epoch, erasure_before
from fairlane.schemas.event_json import parse_event
from fairlane.schemas.events import (
    DEFAULT_ENV,
    NO_ACCOUNT,
    Configure,
    Defaults,
    Discard,
    Enqueue,
    Erase,
    Move,
    Purge,
    Redrive,
    Schedule,
    Unschedule,
)
from fairlane.schemas.homes import Home, HomeState
from fairlane.schemas.messages import HeldEvent, Part, Rules
from fairlane.schemas.records import Copy, FunctionName, Record, copy_of
from fairlane.schemas.routes import Assignment
from fairlane.schemas.schedules import ScheduleState
from fairlane.schemas.settings import Configured
from fairlane.schemas.stamps import Stamped, stamp_ms

# How many held rows a transaction takes along, so that a busy account can finish catching up.
_CATCH_UP_ROWS = 500


@dataclass
class Routing:
    """What has been done outside the transaction."""

    routes: dict[str, Assignment | None] = field(default_factory=dict)  # None: not to be had now
    forwarded: set[bytes] = field(default_factory=set)  # stamps
    erased: set[str] = field(default_factory=set)  # accounts to take out of the cache afterwards


@dataclass
class RoutingNeeded(Exception):
    """Nothing was committed. Look these accounts up, forward these events, and come again."""

    tiers: dict[str, str | None] = field(default_factory=dict)
    latest: dict[str, bytes] = field(default_factory=dict)  # the stamps of those accounts' events
    forwards: list[tuple[Assignment, Stamped]] = field(default_factory=list)


def take_in(
    unit: UnitOfWork, events: Sequence[Stamped], routing: Routing, *, were_held: bool = False
) -> Counter[str]:
    """Return how many were applied, forwarded and held."""
    accounts: dict[str, list[Stamped]] = defaultdict(list)
    erases = []
    for each in events:
        if isinstance(each.event, Erase):
            erases.append(each)
        else:
            accounts[each.event.account].append(each)
    unit.load_accounts(layout.account_id(each.event.account) for each in erases)
    for each in erases:
        note_erasure(unit, layout.account_id(each.event.account), each.stamp)
        routing.erased.add(each.event.account)
    defaults = accounts.pop(NO_ACCOUNT, [])
    store_defaults(unit, defaults_in(defaults))
    # Any other event may change what holds for its account's enqueues.
    mixed = {each.event.account for each in events if not isinstance(each.event, Enqueue)}
    inbox = InboxIntake(unit)
    enqueues = {
        account: accounts.pop(account)
        for account in list(accounts)
        if account not in mixed and inbox.known_owner(account, accounts[account])
    }
    unit.load_accounts(map(layout.account_id, accounts))
    holding = held.accounts_with_held(
        unit.tx,
        [x for x, own in accounts.items() if x in routing.routes or any(each.via for each in own)],
    )
    unsent = [each for each in defaults + erases if each.stamp not in routing.forwarded]
    needed = RoutingNeeded(forwards=to_pass_on(unit, unsent))
    landing: list[Stamped] = []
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
            spare_rows = _sort_out(unit, home, own, landing, waiting, spare_rows, were_held)
        elif account in mixed:
            landing += own
        else:
            enqueues[account] = own
    if needed.tiers or needed.forwards:
        raise needed
    for each in waiting:
        held.hold(unit.tx, each)
    applied = len(defaults + erases) + dropped + len(landing) + sum(map(len, enqueues.values()))
    warn_of(unit, chain(landing, *enqueues.values()), inbox.shard_of)
    land(unit, landing + inbox.admit(enqueues))
    return Counter(applied=applied, held=len(waiting), forwarded=len(routing.forwarded))


def land(unit: UnitOfWork, events: Sequence[Stamped], *, replaying: bool = False) -> None:
    """Apply events of accounts that live here."""
    if replaying:
        events = _hold_undecided(unit, events)
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    narrow: dict[FunctionName, list[Rules]] = defaultdict(list)
    wide: list[Rules] = []
    schedules: list[Part] = []
    for each in events:
        event = each.event
        if isinstance(event, Defaults):
            store_defaults(unit, defaults_in([each]))
        elif isinstance(event, Move):
            request_move(unit, event, each.stamp)
        elif isinstance(event, Schedule | Unschedule):
            name = FunctionName(event.account, event.env, event.function)
            schedules.append(Part(name, schedules=[ScheduleState.by(event, each.stamp)]))
        elif isinstance(event, Erase):
            raise TypeError("an erase does not land, since it applies wherever its account lives")
        elif not isinstance(event, Configure | Purge):
            name = FunctionName(event.account, event.env, event.function)
            copies[name].append(copy_of(event, each.stamp, unit.window_ms))
        elif not event.changes():
            continue  # its `tier` has placed the account
        elif event.function is not None:
            name = FunctionName(event.account, event.env or DEFAULT_ENV, event.function)
            node = layout.function_id(name)
            node = node if event.key is None else layout.key_queue_id(node, event.key)
            narrow[name].append(Rules(node, Configured.by(event, each.stamp)))
        else:
            node = layout.account_id(event.account)
            node = node if event.env is None else layout.environment_id(event.account, event.env)
            wide.append(Rules(node, Configured.by(event, each.stamp)))
    cancel_on_arrival(unit, copies)
    parts = [Part(name, narrow[name], copies[name]) for name in {**narrow, **copies}]
    merge_parts(unit, wide, parts + schedules, replaying=replaying, from_events=True)


def merge_parts(
    unit: UnitOfWork,
    rules: Sequence[Rules],
    parts: Sequence[Part],
    *,
    replaying: bool = False,
    from_events: bool = False,
) -> None:
    """Merge state from events, a move or a snapshot, settings first."""
    unit.load_functions({layout.function_id(part.name): 0 for part in parts})
    copies: dict[FunctionName, list[Copy]] = defaultdict(list)
    for part in parts:
        unit.named(part.name)
        copies[part.name] += part.copies
    rules = [*rules, *(each for part in parts for each in part.rules)]
    unit.load_key_queues({each.id: 0 for each in rules if len(each.id) == layout.KEY_QUEUE_BYTES})
    for each in rules:
        unit.adopt(each)
    merge_schedules(unit, parts)
    merge_copies(unit, copies, replaying=replaying)
    resolve_keys(unit, from_events=from_events, replaying=replaying)


def arrive(unit: UnitOfWork, account: str, at: Assignment) -> Home:
    """Begin to store the events of an account that is moving here."""
    return unit.set_home(Home(account, "incoming", at, since=at.epoch, moved_ms=unit.now_ms))


def owning_state(unit: UnitOfWork, account: str) -> HomeState:
    return "catching_up" if held.has_held(unit.tx, layout.account_id(account)) else "owner"


def unhold(event: HeldEvent) -> Stamped:
    return Stamped(event.stamp, parse_event(event.text), event.bulk, event.via)


def _hold_undecided(unit: UnitOfWork, events: Sequence[Stamped]) -> list[Stamped]:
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
    erased = unit.account(node).erased
    return [each for each in events if each.stamp > erased] if erased else events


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

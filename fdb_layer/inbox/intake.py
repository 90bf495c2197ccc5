"""Putting new items into the inbox. For an account that it knows, that reads only their records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.inbox import revisions
from fairlane.fdb_layer.inbox.rows import INBOX_ROOM, SharedItem, Terms
from fairlane.fdb_layer.inbox.terms import KnownFunction, holds_nothing_back
from fairlane.fdb_layer.queue.account import Account
from fairlane.fdb_layer.queue.function import create_function, decode_info
from fairlane.fdb_layer.queue.items import INLINE_BYTES
from fairlane.fdb_layer.queue.scope import settings_in
from fairlane.schemas.events import Enqueue
from fairlane.schemas.messages import pack
from fairlane.schemas.records import FunctionName, copy_of, options_of
from fairlane.schemas.stamps import Stamped

# With this many items in a transaction, and this many to a queue, its own queues cost a function
# little. They go there, and leave the inbox to those that gain by it.
_MANY_ITEMS = 64
_MANY_TO_A_QUEUE = 8

_ENVIRONMENT_ROWS = 8

_Groups = dict[FunctionName, list[Stamped]]


class InboxIntake:
    def __init__(self, unit: UnitOfWork) -> None:
        self._unit = unit
        row, size = unit.tx.get_many([layout.REVISIONS, layout.INBOX_SIZE], snapshot=True)
        self._revisions = row
        self._size = layout.read_counters(size, 1)[0]
        self._terms: dict[str, Terms | None] = {}

    def known_owner(self, account: str, events: Sequence[Stamped]) -> bool:
        """Whether the account is known, with no read, to live here and not to be moving."""
        revision, terms = self._unit.database.terms.accounts.get(account, (b"", None))
        node = layout.account_id(account)
        if revision != revisions.of(self._revisions, node):
            return False
        self._terms[account] = terms
        if terms and terms.void_until and any(each.stamp <= terms.void_until for each in events):
            return False
        if terms:
            revisions.guard(self._unit.tx, node)
        return terms is not None

    def shard_of(self, account: str) -> str:
        """Of an account that is loaded, or that `known_owner` has recognised."""
        terms = self._terms.get(account)
        if terms is None:
            return self._unit.account(layout.account_id(account)).known_home.at.shard
        return terms.shard

    def admit(self, accounts: Mapping[str, Sequence[Stamped]]) -> list[Stamped]:
        """Take enqueues of accounts that live here, and return those that need their queues."""
        rest: list[Stamped] = []
        groups = self._worthwhile(accounts.values(), rest)
        self._read_terms({name.account: None for name in groups if name.account not in self._terms})
        functions = self._functions(groups)
        unit = self._unit
        entries: dict[bytes, SharedItem] = {}
        sources: list[Stamped] = []
        for name, events in groups.items():
            function, terms = functions.get(name), self._terms[name.account]
            if function is None or terms is None or not function.uses_inbox:
                rest += events
                continue
            for each in events:
                assert isinstance(each.event, Enqueue)
                keyed = function.queues_keys and each.event.key is not None
                if keyed or each.stamp <= terms.void_until:
                    rest.append(each)
                    continue
                copy = copy_of(each.event, each.stamp, unit.window_ms)
                record, data = copy.record, copy.data or b""
                identity = function.id + layout.digest(record.id)
                due = record.item is not None and record.item.due_ms <= unit.now_ms
                if due and len(data) <= INLINE_BYTES and identity not in entries:
                    entries[identity] = SharedItem(
                        identity, name, record, data, terms, function.max_attempts
                    )
                    sources.append(each)
                else:
                    rest.append(each)
        return rest + self._store(list(entries.values()), sources)

    def _worthwhile(self, accounts: Iterable[Sequence[Stamped]], rest: list[Stamped]) -> _Groups:
        groups: _Groups = defaultdict(list)
        # The bulk lane may fill only half of the inbox.
        full, half_full = self._size >= INBOX_ROOM, self._size >= INBOX_ROOM // 2
        for events in accounts:
            for each in events:
                event = each.event
                if (
                    isinstance(event, Enqueue)
                    and not (half_full if each.bulk else full)
                    and options_of(event) is None
                    and event.group is None
                ):
                    groups[FunctionName(event.account, event.env, event.function)].append(each)
                else:
                    rest.append(each)
        for name in [name for name, events in groups.items() if len(events) >= _MANY_ITEMS]:
            keys = {each.event.key for each in groups[name] if isinstance(each.event, Enqueue)}
            if len(groups[name]) >= _MANY_TO_A_QUEUE * len(keys):
                rest += groups.pop(name)
        return groups

    def _read_terms(self, accounts: Collection[str]) -> None:
        unit, nodes = self._unit, [layout.account_id(account) for account in accounts]
        if any(revisions.of(self._revisions, node) == revisions.UNSET for node in nodes):
            self._revisions = revisions.revise_all(unit.tx, unit.database.rng)
            # What this transaction knew already was true of the revisions before.
            self._terms = dict.fromkeys(self._terms)
        spans = [layout.under(layout.ENVIRONMENTS + node, _ENVIRONMENT_ROWS) for node in nodes]
        for account, node, rows in zip(accounts, nodes, unit.load(nodes, {}, spans), strict=True):
            revision = revisions.of(self._revisions, node)
            self._terms[account] = terms = _terms_of(unit.accounts[node], rows, revision)
            unit.learned.accounts[account] = revision, terms
            revisions.guard(unit.tx, node)

    def _functions(self, names: Iterable[FunctionName]) -> dict[FunctionName, KnownFunction]:
        """Of the accounts that may use the inbox. New ones are created."""
        unit, known = self._unit, self._unit.database.terms.functions
        found: dict[FunctionName, KnownFunction] = {}
        unknown: list[tuple[FunctionName, bytes, Terms]] = []
        for name in names:
            if terms := self._terms[name.account]:
                function = known.get(name)
                if function and function.revision == terms.revision:
                    found[name] = function
                else:
                    unknown.append((name, layout.function_id(name), terms))
        prefixes = [layout.scope_prefix(node) for _, node, _ in unknown]
        spans = [Span(prefix + layout.SETTINGS, prefix + layout.BUCKET, 2) for prefix in prefixes]
        for (name, node, terms), rows in zip(unknown, unit.tx.scan_many(spans), strict=True):
            fields = {key[-1:]: value for key, value in rows}
            if layout.INFO in fields:
                info = decode_info(fields[layout.INFO])
            else:
                info = create_function(unit.tx, node, name, terms.shard)
            own = fields.get(layout.SETTINGS)
            settings = settings_in(own, unit.defaults.inherited(terms.shard, name.function))
            # The limits that it inherits are kept by `limits.py`.
            simple = (
                holds_nothing_back(settings_in(own))
                and settings.weight == 1
                and not settings.paused
                and info.shard == terms.shard
                and not (info.tailored or info.copying)
            )
            queues_keys = settings.ordered or settings.key_throttle is not None
            function = KnownFunction(
                terms.revision, node, simple, settings.max_attempts, queues_keys
            )
            found[name] = unit.learned.functions[name] = function
        return found

    def _store(self, entries: list[SharedItem], sources: list[Stamped]) -> list[Stamped]:
        """Return the events whose identity has a record already, and so needs the merge."""
        tx = self._unit.tx
        keys = [layout.RECORDS + entry.identity for entry in entries]
        new, rest = [], []
        for entry, source, key, old in zip(entries, sources, keys, tx.get_many(keys), strict=True):
            if old is None:
                tx.set(key, pack(entry.record))
                new.append(entry)
            else:
                rest.append(source)
        if new:
            unit = self._unit
            name = layout.time(unit.database.clock.now_ms()) + unit.database.rng.randbytes(8)
            unit.inbox.add(new, name)
            unit.wake_scanners = True
        return rest


def _terms_of(account: Account, environments: list[Row], revision: bytes) -> Terms | None:
    home, settings = account.known_home, account.settings
    simple = len(environments) < _ENVIRONMENT_ROWS and all(
        holds_nothing_back(settings_in(value))
        for key, value in environments
        if key[-1:] == layout.SETTINGS
    )
    if not simple or home.state != "owner" or home.unsettled or settings.paused:
        return None
    throttled = settings.throttle is not None
    return Terms(
        revision,
        home.at.shard,
        home.since,
        settings.weight,
        settings.concurrency,
        throttled,
        void_until=max(account.purged_within, account.erased),
    )

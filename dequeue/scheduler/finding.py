"""Finding the functions whose filed work has come due, and giving each a stand-in to be offered.

They are found by their shards' pointers, the oldest first. So that no account's many functions hide
another's few, or fill memory, they are also found by their accounts' lists of names.

An account *overflows* once it has more due functions than it may have stand-ins. Its functions then
take turns, in laps over its names. `State.overflowing` has where its lap goes on, and whether any
function has been left out since the lap began.
"""

from collections.abc import Iterable
from itertools import islice

from fairlane.dequeue.scheduler.scopes import Account, shared
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.unloaded import Unloaded
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row
from fairlane.fdb_layer.queues import decode_name, pointer_ms
from fairlane.schemas.records import FunctionName

_POINTER_ROWS = 1_000
_ACCOUNT_ROWS, _ACCOUNTS, _ACCOUNT_FUNCTIONS = 2_000, 50, 20  # of a round's look by account
_MOST_UNLOADED = 20_000  # of one account
_LAP_ROWS, _LAP_PACE_MS = 500, 250


def find_due_functions(state: State) -> None:
    """Read a page of pointers. While a few accounts fill the pages, look at other accounts too."""
    due = [x for x, position in state.unread.items() if layout.time_at(position, 0) <= state.now_ms]
    if not due:
        return
    count = max(1, _POINTER_ROWS // len(due))
    spans = [layout.under(x, count + 1, x + state.unread.pop(x)) for x in due]
    found, crowded = list[Row](), False
    for prefix, rows in zip(due, state.tx.scan_many(spans), strict=True):
        page = [row for row in rows[:count] if pointer_ms(row[0]) <= state.now_ms]
        if len(page) < len(rows):
            state.unread[prefix] = rows[len(page)][0][len(prefix) :]
        accounts = {_account_of(key) for key, _ in page}
        crowded |= len(page) == count and len(accounts) <= 1 + count // _ACCOUNT_FUNCTIONS
        found += page
    found += _pointers_by_account(state) if crowded else []
    state.load_accounts(_account_of(key) for key, _ in found)
    for key, name in found:
        account = state.accounts[_account_of(key)]
        if len(account.unloaded) < _MOST_UNLOADED:
            _note_pointer(state, account, key, name)
        else:
            _overflow(state, account)


def rotate_functions(state: State) -> None:
    """Go on with one account's lap: at once if it runs short of stand-ins, and else slowly."""
    nodes = [node for node in state.overflowing if runs_short(state, node)]
    if state.overflowing and not 0 <= state.now_ms - state.rotated_ms < _LAP_PACE_MS:
        nodes, state.rotated_ms = list(state.overflowing), state.now_ms
    if not nodes:
        return
    account, (begin, left_out) = state.account(nodes[0]), state.overflowing.pop(nodes[0])
    if account.away:
        return
    names = state.tx.scan(layout.under(layout.NAMES + account.id, _LAP_ROWS, begin))
    if len(names) == _LAP_ROWS:
        state.overflowing[account.id] = layout.after(names[-1][0]), left_out
    elif left_out:
        state.overflowing[account.id] = b"", False
    for key, name in _due_pointers(state, names):
        _note_pointer(state, account, key, name)


def runs_short(state: State, node: bytes) -> bool:
    account = state.accounts.get(node)
    return account is None or len(account.unloaded) <= _MOST_UNLOADED // 2


def stand_in(
    state: State, account: Account, node: bytes, name: FunctionName, due_ms: int
) -> Unloaded:
    """If its account has too many, the oldest make room."""
    if len(account.unloaded) >= _MOST_UNLOADED:
        _overflow(state, account)
        # Never so many that it runs short, or its laps would follow each other without a pause.
        for each in list(islice(account.unloaded, min(_LAP_ROWS, _MOST_UNLOADED // 2))):
            del account.unloaded[each]
            state.unoffered.append((account, each))
    name = shared(FunctionName("", name.env, name.function))
    unloaded = account.unloaded[node] = Unloaded(id=node, name=name, due_ms=due_ms)
    state.unoffered.append((account, node))
    return unloaded


def _overflow(state: State, account: Account) -> None:
    state.overflowing[account.id] = state.overflowing.get(account.id, (b"", True))[0], True


def _note_pointer(state: State, account: Account, key: bytes, name: bytes) -> None:
    node = key[-layout.FUNCTION_BYTES :]
    known = node in account.functions or node in account.unloaded
    if not (known or account.away or account.id in state.aside):
        stand_in(state, account, node, decode_name(name), pointer_ms(key))


def _pointers_by_account(state: State) -> list[Row]:
    """The due ones of the first functions of the next accounts that have filed items."""
    rows = state.tx.scan(layout.under(layout.ACCOUNTS, _ACCOUNT_ROWS, state.next_account))
    state.next_account = layout.after(rows[-1][0]) if len(rows) == _ACCOUNT_ROWS else b""
    spans = []
    for key, value in rows:
        if key[1 + layout.ACCOUNT_BYTES :] == layout.BACKLOG and layout.read_counters(value, 1)[0]:
            spans.append(layout.under(layout.NAMES + key[1:-1], _ACCOUNT_FUNCTIONS))
            if len(spans) == _ACCOUNTS:
                state.next_account = layout.after(key)
                break
    return _due_pointers(state, (row for page in state.tx.scan_many(spans) for row in page))


def _due_pointers(state: State, names: Iterable[Row]) -> list[Row]:
    """The pointers' rows, as their shards have them."""
    by_field = {layout.FUNCTIONS + key[1:] + layout.POINTER: name for key, name in names}
    pointers = zip(state.tx.get_many(list(by_field)), by_field.values(), strict=True)
    return [(key, name) for key, name in pointers if key and pointer_ms(key) <= state.now_ms]


def _account_of(pointer: bytes) -> bytes:
    return pointer[-layout.FUNCTION_BYTES :][: layout.ACCOUNT_BYTES]

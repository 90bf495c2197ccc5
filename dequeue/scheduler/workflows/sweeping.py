"""Keeping the markers that a run still needs: its pages, its signals and its children's."""

from collections import Counter
from collections.abc import Mapping

from fairlane.dequeue.scheduler.items import current_copies
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.workflows.mailboxes import is_waiting, uncount_signals
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.journals import BROODS, letters_prefix
from fairlane.fdb_layer.results import kept_prefix
from fairlane.schemas.flows import Flow
from fairlane.schemas.records import Record
from fairlane.schemas.stamps import stamp_ms

_LEAST_WAIT_MS = 600_000  # between two looks at one marker


def kept_for_runs(state: State, markers: Mapping[bytes, Record]) -> set[bytes]:
    """The keys of those that must stay. For the others, it removes what is kept beside them."""
    owned = {
        key: (x, x.flow, x.flow.parent) for key, x in markers.items() if x.flow and x.flow.parent
    }
    state.load_functions(map(layout.function_of, owned))
    runs = {}
    for key, (_, _, parent) in owned.items():
        name = state.functions[layout.function_of(key)].info.name
        node = layout.function_id(name._replace(function=parent.function))
        runs[key] = node + layout.digest(parent.id)
    found = current_copies(state, dict.fromkeys(runs.values()))
    kept, gone = set(), Counter[bytes]()
    for key, (marker, flow, _) in owned.items():
        run = runs[key]
        if run in found and _needs(found[run].record, flow):
            kept.add(key)
            state.sweep_index.add(key, state.now_ms + max(state.window_ms, _LEAST_WAIT_MS))
        elif letter := flow.letter:
            gone[run] += is_waiting(marker)
            prefix = letters_prefix(run, letter.name)
            state.tx.clear_range(prefix, layout.after(prefix + letter.data.stamp))
        elif flow.brood:
            state.tx.clear(layout.MAILBOXES + run + BROODS + key[1 + layout.FUNCTION_BYTES :])
        elif marker.history and marker.history.kept_size:
            prefix = kept_prefix(layout.function_of(key), marker.history)
            state.tx.clear_range(prefix, layout.end_of(prefix))
    uncount_signals(state, +gone)
    return kept


def _needs(run: Record, flow: Flow) -> bool:
    """A run that has ended keeps only its journal, which goes with its marker."""
    if flow.parent is None or not flow.parent.stamp:  # a signal, or a page of one
        return run.item is not None and stamp_ms(run.item.stamp) <= flow.until_ms
    if run.item:
        return run.item.stamp == flow.parent.stamp
    return bool(flow.page and run.journal and run.journal.text.stamp == flow.parent.stamp)

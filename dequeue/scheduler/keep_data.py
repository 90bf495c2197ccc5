"""`keep_data`: a completed item's data stays for its dedupe window, and goes as a result does."""

from msgspec.structs import replace

from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer.records import fill_payloads
from fairlane.fdb_layer.results import kept_prefix, store_chunks
from fairlane.schemas.history import History
from fairlane.schemas.records import Copy, ItemState, Record


def with_kept_data(history: History, item: ItemState) -> History:
    return replace(history, data_size=item.size)


def data_to_keep(state: State, function: bytes, marker: Record, copy: Copy) -> bytes:
    """The payload of the copy's item, if the marker keeps it. Ask before the item is dropped."""
    history, item = marker.history, copy.record.item
    if not (history and history.data_size and item and item.stamp == history.stamp):
        return b""
    fill_payloads(state.tx, [(function, copy := Copy(copy.record, copy.data))])
    return copy.data or b""


def keep_data(state: State, function: bytes, marker: Record, data: bytes) -> None:
    if data and marker.history and marker.completed:
        store_chunks(state.tx, kept_prefix(function, marker.history), data)
        sweep_kept_later(state, function, marker)


def sweep_kept_later(state: State, function: bytes, marker: Record) -> None:
    """Its result and its data go together. A child's go with its marker, as its parent needs."""
    if marker.history and marker.completed and not (marker.flow and marker.flow.parent):
        state.sweep_index.add(kept_prefix(function, marker.history), marker.completed.until_ms)

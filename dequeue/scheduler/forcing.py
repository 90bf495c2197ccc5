"""Forced cancels: the item's lease ends at once, whatever its handler does."""

from collections.abc import Mapping, Sequence

from fairlane.dequeue.scheduler.results import FORCED, end_leases
from fairlane.dequeue.scheduler.state import State
from fairlane.fdb_layer import layout
from fairlane.schemas.records import Copy, FunctionName


def end_forced(state: State, merged: Mapping[FunctionName, Sequence[Copy]]) -> None:
    """Once these copies have been merged."""
    leases = {
        lease: None
        for name, copies in merged.items()
        if (function := state.named(name)).leases
        for copy in copies
        if (lease := function.leases.get(function.id + layout.digest(copy.record.id)))
        and lease.entry.record.forces(lease.entry.item)
    }
    if leases:
        end_leases(state, leases, FORCED)

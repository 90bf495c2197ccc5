"""Workflows: a run's journal, and the waits for time, signals and children that end its steps.

A run is one item. Only the holder of its lease adds to its journal, and it says how much of the
journal it has seen. So a request that is sent twice is stored once.

Signals, pages and waits for children are markers (`schemas/flows.py`), which moves, snapshots and
replays carry like any other. `notes.py` derives the rest from each record as it is written.
"""

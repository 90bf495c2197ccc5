"""Makes the index and usage reorganise themselves after a few items, as they do after thousands."""

from fairlane.dequeue.scheduler import usage
from fairlane.fdb_layer.search import shelves, trie

SIZES = {
    (trie, "ROW_BYTES"): 400,
    (trie, "NODE_ROWS"): 3,
    (shelves, "BATCH_ENTRIES"): 12,
    (shelves, "BATCH_ROWS"): 3,
    (usage, "LAP_RUNS"): 9,
    (usage, "LAP_ROWS"): 4,
    (usage, "TALLY_CELLS"): 2,
    (usage, "_TALLY_ROWS"): 2,
    (usage, "_LAP_CELLS"): 3,
    (usage, "_LEAST_WORK"): 150,
}


def shrink(monkeypatch):
    for (module, name), value in SIZES.items():
        monkeypatch.setattr(module, name, value)

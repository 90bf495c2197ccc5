"""The command line, with no search index and no usage, to show what they cost. Only for timing."""

import runpy
from unittest.mock import patch

if __name__ == "__main__":
    # An item that is not listed gets an entry in the sweeper's index instead.
    with (
        patch("fairlane.fdb_layer.search.shelves.Catalog.add", lambda *_: False),
        patch("fairlane.dequeue.scheduler.results._count_run", lambda *_: None),
    ):
        runpy.run_module("fairlane", run_name="__main__")

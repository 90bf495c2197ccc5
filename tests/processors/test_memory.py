"""A processor keeps nothing for each function, key or id that it has seen."""

import gc
import sys
from itertools import count

from fairlane.fdb_layer.engines import open_engine
from fairlane.schemas.config import DatabaseConfig
from tests.support.rig import Rig


def test_new_names_take_no_memory(tmp_path):
    engine = open_engine(DatabaseConfig(path=tmp_path), "names")  # its rows are not in the heap
    rig, names = Rig({"free": engine}), map(str, count())

    def blocks_kept_by_applying():
        for account in range(10):
            fresh = (dict.fromkeys(("function", "key", "id"), next(names)) for _ in range(200))
            rig.send("free", [{"account": f"a{account}", **each} for each in fresh])
        gc.collect()
        before = sys.getallocatedblocks()
        rig.apply("free")
        gc.collect()
        return sys.getallocatedblocks() - before

    blocks_kept_by_applying()
    assert blocks_kept_by_applying() < 1_000  # for 2,000 items
    engine.close()

"""What the earlier formats stored can be searched and listed."""

from collections import Counter

import pytest

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.queues import decode_name
from fairlane.fdb_layer.records import decode_record
from tests.format1.fixture import load
from tests.format2.test_format2 import STORED
from tests.support.stored import upgrade


@pytest.mark.parametrize("open_stored", [load, STORED.load], ids=["format 1", "format 2"])
def test_every_item_and_account_is_found_after_the_migration(open_stored, engine):
    upgrade(rig := open_stored({"free": engine}))
    stored = set()
    for database in rig.databases:
        rows = rig.rows(database)
        for key, value in rows.items():
            if key.startswith(layout.RECORDS):
                name, record = (
                    decode_name(rows[layout.NAMES + layout.function_of(key)]),
                    decode_record(value),
                )
                if (
                    name.function
                    and (record.item or record.end)
                    and not rig.home(database, name.account).vacated
                ):
                    stored.add((*name, record.id))
    page = rig.operations.search(limit=1000)
    found = Counter((x.account, x.env, x.function, x.id) for x in page.items)
    assert page.next is None and set(found.values()) == {1}
    purged = {
        x
        for x in stored - set(found)
        if rig.operations.explain(x[0], x[2], x[3], env=x[1]).state == "cancelled"
    }
    assert set(found) == stored - purged and len(purged) < len(found) / 10
    assert {"queued", "running", "dead", "completed", "cancelled"} <= {x.state for x in page.items}
    by_name, by_load = (rig.operations.accounts(order=x).accounts for x in ("name", "queued"))
    assert [x.account for x in by_name] == sorted((x.account for x in by_load), key=str.casefold)

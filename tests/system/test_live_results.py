"""History, results, progress and a group on real processes, through a kill, move and replay."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fairlane import Producer
from tests.support import exporting
from tests.support.deployment import FULL
from tests.support.live import site_on

ROWS = 100_000 if FULL else 1_200


@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_an_export_and_an_import_end_properly(engines, request):
    with site_on(engines, request, fragile=["pro"]) as site, Producer(site.config_file) as producer:
        admin, module = site.admin, Path(exporting.__file__)
        executor = site.work(module=module)
        producer.enqueue("acme", "export", id="e-7", tier="free")
        site.applied()
        site.until(lambda: admin.explain("acme", "export", "e-7").progress == 4)
        executor.kill()

        with ThreadPoolExecutor() as pool:
            export = pool.submit(producer.result, "acme", "export", "e-7", wait=150)
            rows = ({"function": "row", "data": n, "max_attempts": 2} for n in range(ROWS))
            producer.enqueue_group("acme", rows, id="import", then={"function": "done"})
            producer.cancel("acme", "row", "import/1")
            site.applied()
            executor.start()
            site.until(lambda: admin.group("acme", "import").completed)
            admin.move("acme", "pro", wait=True, timeout=150)
            summary = producer.result("acme", "done", "import", wait=ROWS / 8)
            assert export.result() == {"resumed_at": 4}
        dead = ROWS // 100
        counts = {"completed": ROWS - dead - 1, "dead": dead, "cancelled": 1, "skipped": 0}
        assert summary == {"id": "import", "size": ROWS, **counts}

        site.applied()
        with site.loss("pro"):
            site.run("replay", "--into", "pro")
        site.applied()
        assert producer.result("acme", "export", "e-7", wait=30) == {"resumed_at": 4}
        assert admin.group("acme", "import").finished
        (item,) = admin.items("acme", id="e-7").items
        assert [run.outcome for run in item.history][::-1][:2] == ["complete", "expired"]
        (then,) = admin.items("acme", "done").items
        assert (then.state, len(then.history)) == ("completed", 1)
        assert len(admin.items("acme", state="dead", limit=1_000).items) == dead
        site.check()

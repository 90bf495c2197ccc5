"""The runbooks for changing the configuration, with real processes and the command line."""

import json
import re
from collections import Counter

import pytest

from fairlane.ingest.log.seam import Entry
from fairlane.schemas.routes import Topic
from tests.support.deployment import FULL
from tests.support.live import site_on

ACCOUNTS = 1_000 if FULL else 30


def edit(site, pattern, replacement=""):
    text, count = re.subn(pattern, replacement, site.config_file.read_text())
    assert count
    site.config_file.write_text(text)


def problems(site):
    checks = site.report("doctor", status=None)["checks"]
    return "\n".join(f"{x['status']} {x['message']}" for x in checks if x["status"] != "ok")


@pytest.mark.parametrize("engines", ["embedded", "servers"] if FULL else ["embedded"])
def test_a_tier_is_shrunk_and_a_database_removed(engines, request):
    def send(database, id, **fields):
        event = json.dumps({"account": id, "function": "f", "id": id} | fields)
        site.log.append([Entry(Topic(database, "events"), id, event.encode())])

    with site_on(engines, request) as site:
        tiers = {f"{tier}{n}": tier for tier in ("free", "pro") for n in range(ACCOUNTS)}
        site.publish({"account": x, "function": "f", "id": x, "tier": tiers[x]} for x in tiers)
        site.applied()
        site.run("retire", "--tier", "free", "--keep", 2)
        assert site.report("retire", "--database", "pro", "--to", "free") == {"moved": ACCOUNTS}
        edit(site, "shards = 4", "shards = 2")
        edit(site, r"\[\w+\.pro\]\n(.+\n)+")
        site.processors["pro"].stop()
        site.init()
        for process in (site.service, site.processors["free"]):
            process.restart()
        send("pro", "late", tier="pro")
        send("free", "misspelt", tier="fre")
        site.until(lambda: site.admin.rejected().rejected, "the rejection")
        corrected = site.run("rejected", "--export").replace('"fre"', '"free"')
        site.run("publish", "-", input=corrected * 2)
        site.work()
        site.until(lambda: len(site.runs("end")) >= len(tiers) + 2, "every item to end")
        site.drain()
        assert Counter(run.id for run in site.runs("start")) == Counter(
            [*tiers, "late", "misspelt"]
        )
        assert [shard.name for shard in site.admin.status().shards] == ["free-0", "free-1"]
        site.check()
        assert problems(site) == ""

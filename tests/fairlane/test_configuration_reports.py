"""What commands and probes say when the file and the databases disagree."""

import pytest

from fairlane import Refused
from fairlane._services import running_dev
from tests.support.running_service import Site, serving

GOLD = '\n[tiers.gold]\ndatabase = "pro"\n'


def edit(site, change):
    site.config.write_text(change(site.config.read_text()))


def swap(text):
    return text.replace('/free"', '/@"').replace('/pro"', '/free"').replace('/@"', '/pro"')


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text.replace("shards = 4", "shards = 1"), "`fairlane retire`"),
        (lambda text: text.replace("tiers.pro", "tiers.gold"), "`fairlane retire`"),
        (swap, "may be swapped"),
    ],
    ids=["fewer shards", "a renamed tier", "swapped paths"],
)
def test_a_harmful_edit_is_named_everywhere(tmp_path, change, words):
    with serving(tmp_path) as site:
        for number in range(8):
            site.enqueue(f"a{number}", "f", "1", tier="pro" if number % 2 else "free")
    good = site.config.read_text()
    edit(site, change)
    with pytest.raises(Refused, match=words), running_dev(site.config):
        pass
    for command in ("init", "doctor", "check"):
        result = site.run(command)
        assert (result.exit_code, words in result.output) == (1, True), result.output
    assert " configuration " in site.run("check").stdout
    status = site.run("status").output
    assert words in status and "not ready" in status
    site.config.write_text(good)
    assert site.report("check")["items"] == 8


def test_a_service_says_that_it_lacks_a_tier_that_was_added(tmp_path):
    with serving(tmp_path) as site:
        assert site.get("/readyz").json()["warnings"] == []
        edit(site, lambda text: text + GOLD)
        site.report("init")
        ready = site.get("/readyz")
        (warning,) = ready.json()["warnings"]
        assert ready.status == 200 and "started without tier `gold`" in warning
        assert warning in site.run("doctor").stdout
        assert site.run("status").stderr.count(warning) == 1


def test_doctor_warns_of_closed_shards_until_the_retirement_is_cancelled(tmp_path):
    site = Site(tmp_path)
    assert site.report("retire", "--tier", "free", "--keep", 3) == {"moved": 0}
    assert "no account is placed on free-3" in site.run("doctor").stdout
    assert "no account is placed on free-3" in site.run("status").stderr
    assert site.run("retire", "--tier", "free", "--cancel", "--keep", 1).exit_code == 2
    site.report("retire", "--tier", "free", "--cancel")
    assert "no account is placed" not in site.run("doctor").stdout

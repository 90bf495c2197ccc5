"""A `configure` that names a tier leaves its account on that tier, or says how to get there."""

import pytest

from fairlane import Admin, Refused
from fairlane.processors.retirement import Retirement
from fairlane.schemas.events import Configure
from tests.servers import free_port
from tests.support.moving import MovingRig
from tests.support.running_service import serving, until

REFUSAL = "account `acme` is on tier `free`.*`fairlane move`"


def test_another_tier_is_refused_until_the_account_has_moved(tmp_path):
    with serving(tmp_path) as site, Admin(site.config) as admin:
        admin.configure("acme", tier="free", weight=2)
        refused = site.run("configure", "acme", "--tier", "pro", "--weight", "3")
        assert refused.exit_code != 0 and "`fairlane move`" in refused.stderr
        with pytest.raises(Refused, match=REFUSAL):
            admin.configure("acme", tier="pro")
        admin.move("acme", "pro", wait=True, timeout=60)
        admin.configure("acme", tier="pro", concurrency=7)
        until(lambda: admin.account("acme").settings == {"weight": 2, "concurrency": 7})


def test_it_is_refused_with_no_service_too(tmp_path):
    config = tmp_path / "fairlane.toml"
    config.write_text(f'[server]\nurl = "http://127.0.0.1:{free_port()}"\n')
    with Admin(config) as admin:
        admin.configure("acme", tier="free")
        with pytest.raises(Refused, match=REFUSAL):
            admin.configure("acme", tier="pro")


def test_a_retired_tier_stands_for_the_one_that_took_over():
    rig = MovingRig()
    rig.enqueue("acme")
    events = [Configure(account="acme", tier="pro")]
    with pytest.raises(Refused, match=REFUSAL):
        rig.backend.directory.check_tiers(events)
    Retirement(rig.backend, "pro").run("free")
    rig.backend.directory.check_tiers(events)

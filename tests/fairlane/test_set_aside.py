"""A running service outlasts one account's fault, and each of its reports shows it."""

from fairlane._services import running_dev
from fairlane.dequeue.scheduler import arrivals
from fairlane.runtime.config import load_config
from tests.support.running_service import Site, until


def test_a_service_goes_on_and_tells_of_the_account(tmp_path, monkeypatch):
    admit = arrivals._admit

    def broken(state, created):
        if any(each.name.account == "bad" for each in created):
            raise RuntimeError("planted")
        admit(state, created)

    monkeypatch.setattr(arrivals, "_admit", broken)
    site = Site(tmp_path)
    with running_dev(load_config(site.config)):
        site.enqueue("bad", "f", "a")
        until(lambda: site.item("bad", "f", "a").get("reason") == "set_aside")
        site.enqueue("good", "f", "a")
        assert [each["account"] for each in site.lease("f", max=2)] == ["good"]
        assert (
            'fairlane_accounts_set_aside{database="free"} 1' in site.get("/metrics").data.decode()
        )
        for command in ("doctor", "status"):
            assert "`bad` is set aside" in site.run(command).output
        monkeypatch.setattr(arrivals, "_admit", admit)
        assert site.run("check", "--repair").exit_code == 0
        assert [each["account"] for each in site.lease("f", wait=20)] == ["bad"]

"""One account's size must not make a round, or the owner's memory, grow with it."""

from msgspec import Raw

from fairlane.dequeue.scheduler import evicting, filing, readiness
from tests.support.rig import Rig


def owner_of(rig):
    return next(each for each in rig.service.owners.values() if each.state.accounts)


def keys_in_memory(rig):
    return sum(len(each.queues) for each in owner_of(rig).state.functions.values())


def test_work_that_was_ready_starts_after_the_clock_is_set_back():
    rig = Rig()
    rig.command("configure", "a", function="f", concurrency=5)
    rig.enqueue("a")
    running = rig.lease()
    rig.advance(1)
    rig.enqueue("a", id="waiting")
    rig.clock._now_ms -= 500
    rig.settle(running)
    rig.advance(1)
    assert [each.id for each in rig.lease()] == ["waiting"]


def test_a_flood_of_keys_for_later_does_not_stay_in_memory(monkeypatch):
    for module in (evicting, readiness):
        monkeypatch.setattr(module, "MOST_KEYS", 50)
    monkeypatch.setattr(evicting, "_MOST_LOOKS", 10)
    rig = Rig()
    events = [
        {"account": "a", "function": f"f{n % 3}", "key": str(n), "delay": 60} for n in range(600)
    ]
    rig.publish(*events)
    rig.pump()
    assert keys_in_memory(rig) <= 3 * 50
    rig.advance(60)
    assert len(rig.drain()) == 600


def test_idle_functions_let_go_of_a_page_of_keys_in_each_round(monkeypatch):
    monkeypatch.setattr(evicting, "_MOST_LOOKS", 20)
    rig = Rig()
    rig.publish(*({"account": "a", "function": f"f{n % 10}", "key": str(n)} for n in range(200)))
    rig.pump()
    rig.file_pending()
    for _ in range(12):
        before = keys_in_memory(rig)
        rig.clock.advance(400)
        owner_of(rig).step()
        assert before - keys_in_memory(rig) <= 42
    assert keys_in_memory(rig) == 0
    assert len(rig.drain()) == 200


def test_many_changes_of_environments_offer_each_function_once(monkeypatch):
    rig, envs = Rig(), [f"e{n}" for n in range(60)]
    rig.publish(*({"account": "a", "function": "f", "env": env} for env in envs))
    rig.pump()
    rig.file_pending()
    rig.restart()
    rig.service.scan()
    offers, offer = [], readiness._offer
    monkeypatch.setattr(readiness, "_offer", lambda *each: offers.append(offer(*each)))
    rig.publish(
        *({"type": "configure", "account": "a", "env": x, "paused": True} for x in envs[1:])
    )
    rig.pump()
    assert len(offers) <= 3 * len(envs)
    assert [each.env for each in rig.drain()] == ["e0"]


def test_filing_the_largest_records_fits_a_transaction(monkeypatch):
    rig = Rig()
    rig.enqueue("a", count=1_000, data="x" * 1_990)
    progress = Raw(b'"' + b"p" * 4_000 + b'"')
    rig.settle(rig.lease(1_000), "fail", error="🔥" * 1_000, delay=1, progress=progress)
    owner = owner_of(rig)
    assert owner.state.unfiled == 1_000
    monkeypatch.setattr(filing, "_MOST_ITEMS", 0)
    while owner.state.unfiled:
        owner.step()
    rig.advance(1)
    assert len(rig.drain()) == 1_000

"""A backlog of any size: the owner's memory is bounded, and its work is found and shared fairly."""

from collections import Counter

import pytest

from fairlane.dequeue.scheduler import evicting, filing, finding, loading, purging, readiness
from fairlane.dequeue.scheduler.shares import pools
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.schemas.leases import LeaseRequest
from tests.support.evicting import evict
from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig(tiers={"free": {"database": "free"}}, databases={"free": {"path": "free"}})


def state_of(rig):
    return rig.service.owners["free"].state


def held(rig):
    return sum(2 + len(x.queues) + len(x.waiting) for x in state_of(rig).functions.values())


def default(rig, **settings):
    rig.publish({"type": "defaults", "function": "f", **settings})
    rig.pump()


@pytest.mark.parametrize("accounts", [10, 400])
def test_memory_is_bounded_however_the_keys_are_spread(rig, monkeypatch, accounts):
    monkeypatch.setattr(evicting, "_MOST_SIZE", 1_000, raising=False)
    monkeypatch.setattr(filing, "_SOON_MS", 0)
    for batch in range(30):
        numbers = range(100 * batch, 100 * batch + 100)
        rig.publish(
            *({"account": f"a{n % accounts}", "function": "f", "key": str(n)} for n in numbers)
        )
        rig.pump()
        rig.advance(0.4)
        assert held(rig) <= 1_500
    assert len({each.key for each in rig.drain()}) == 3_000


def test_an_idle_paused_account_leaves_memory_and_stays_paused(rig):
    rig.command("configure", "a", paused=True)
    for _ in range(3):
        rig.advance(400)
    assert state_of(rig).accounts == {}
    rig.enqueue("a")
    assert rig.lease() == []
    rig.command("configure", "a", paused=False)
    assert len(rig.lease()) == 1


@pytest.mark.parametrize("name", ["concurrency", "key_concurrency"])
def test_a_held_function_leaves_memory_and_hears_that_its_default_is_lifted(rig, name):
    default(rig, **{name: 0})
    rig.enqueue("a", key="k", count=3)
    evict(rig)
    assert rig.lease() == []
    assert state_of(rig).functions == {}
    default(rig, **{name: None})
    assert len(rig.lease(3)) == 3


@pytest.mark.parametrize("name", ["throttle", "key_throttle"])
def test_a_throttled_function_leaves_memory_and_starts_on_time(rig, name):
    default(rig, **{name: {"limit": 1, "period": 100}})
    rig.enqueue("a", key="k", count=2)
    assert len(rig.drain()) == 1
    evict(rig)
    rig.advance(99)
    assert rig.lease() == []
    assert state_of(rig).functions == {}
    rig.advance(1)
    assert len(rig.lease()) == 1


@pytest.mark.parametrize("level", [{}, {"function": "f"}])
def test_a_function_that_has_left_memory_is_offered_as_it_was(rig, level):
    rig.command("configure", "a", weight=4, **level)
    rig.enqueue("a", count=50)
    rig.enqueue("a", "g", count=20)

    def offered():
        return {x: (y.ready, y.weights) for x, y in rig.service.shares.offers.items()}

    before = offered()
    evict(rig)
    assert state_of(rig).functions == {}
    assert offered() == before


def test_keys_take_turns_although_their_function_keeps_leaving_memory(rig, monkeypatch):
    monkeypatch.setattr(loading, "_LEAST_KEYS", 4)
    monkeypatch.setattr(loading, "_NEWEST_KEYS", 1)
    rig.publish(*({"account": "a", "function": "f", "key": str(n // 9)} for n in range(180)))
    rig.pump()
    served = Counter()
    for _ in range(20):
        evict(rig)
        rig.advance(1)
        rig.settle(leases := rig.lease(4))
        served.update(each.key for each in leases)
    assert len(served) == 20


def crowd_of_functions(rig, count):
    rig.publish(*({"account": "large", "function": "f", "env": f"e{n}"} for n in range(count)))
    rig.pump()
    rig.advance(1)


def test_a_quiet_account_is_found_amid_the_pointers_of_another(rig, monkeypatch):
    monkeypatch.setattr(finding, "_POINTER_ROWS", 20)
    crowd_of_functions(rig, 400)
    rig.enqueue("quiet")
    rig.file_pending()
    rig.restart()
    for _ in range(3):
        rig.service.owners["free"].step()
    assert "quiet" in {x.account for x in rig.service.lease(LeaseRequest("e", 2)).leases}


def test_a_new_executor_does_not_wait_until_its_pool_has_every_function(rig, monkeypatch):
    monkeypatch.setattr(pools, "STEP", 2)
    crowd_of_functions(rig, 400)
    rig.file_pending()
    rig.restart()
    rig.service.scan()
    shown, show = [], rig.service.shares._show_to
    monkeypatch.setattr(rig.service.shares, "_show_to", lambda *x: shown.append(show(*x)))
    assert len(rig.lease()) == 1
    assert len(shown) < 100
    assert len(rig.drain()) == 399


def test_a_default_is_passed_only_to_the_functions_that_it_names(rig, monkeypatch):
    rig.publish(*({"account": f"a{n}", "function": x} for n in range(10) for x in "fghij"))
    rig.pump()
    offers, offer = [], readiness._offer
    monkeypatch.setattr(readiness, "_offer", lambda *each: offers.append(offer(*each)))
    default(rig, concurrency=0)
    assert len(offers) == 10
    assert {each.function for each in rig.drain()} == set("ghij")


def test_the_reads_for_a_request_do_not_grow_with_the_functions_that_it_visits(rig, monkeypatch):
    keys = [{"key": "k"}] + [{}] * 19
    rig.publish(*({"account": f"a{n}", "function": "f"} | x for n in range(20) for x in keys))
    rig.pump()
    evict(rig)
    trips, read = [], RoundRows._read
    monkeypatch.setattr(RoundRows, "_read", lambda *x: trips.append(bool(x[1])) or read(*x))
    assert len(rig.lease(400)) == 400
    assert sum(trips) <= 8


def test_items_are_filed_slowly_while_their_backlog_is_being_worked_off(rig):
    rig.enqueue("a", count=2_000)
    rig.lease(ttl=60)
    rig.advance(11)
    assert state_of(rig).unfiled == 1_999
    rig.advance(40)
    assert state_of(rig).unfiled == 1_899


def test_one_accounts_functions_take_turns_in_memory_and_all_run(rig, monkeypatch):
    monkeypatch.setattr(finding, "_MOST_UNLOADED", 40)
    monkeypatch.setattr(finding, "_LAP_ROWS", 10)
    crowd_of_functions(rig, 200)
    rig.file_pending()
    rig.restart()
    rig.service.scan()
    rare = []
    for _ in range(40):  # while no executor asks for the others
        assert len(rig.service.shares.offers) <= 40
        rig.advance(0.25)
        rare += rig.lease(envs=["e7", "e77", "e177"], ttl=60)
    assert sorted(each.env for each in rare) == ["e177", "e7", "e77"]
    assert len(rig.drain()) == 197
    assert state_of(rig).overflowing == {}


def test_a_change_for_very_many_functions_is_spread_over_rounds(rig, monkeypatch):
    monkeypatch.setattr(readiness, "_MOST_OFFERS", 10)
    default(rig, concurrency=0)
    crowd_of_functions(rig, 100)
    evict(rig)
    rig.publish({"type": "defaults", "function": "f", "concurrency": None})
    rig.apply("free")
    assert rig.service.owners["free"].step()
    assert 0 < len(rig.service.shares.offers) <= 30
    assert len(rig.drain()) == 100


def test_a_purge_goes_through_memory_only_a_few_times(rig, monkeypatch):
    monkeypatch.setattr(purging, "_PAGE_ITEMS", 5)
    crowd_of_functions(rig, 200)
    looks, under = [], purging._entries_under
    monkeypatch.setattr(purging, "_entries_under", lambda *x: looks.append(x) or under(*x))
    rig.command("purge", "large")
    assert state_of(rig).unfiled == 0
    assert len(looks) <= 3 * 200


def test_memory_stays_bounded_under_arrivals_that_outrun_letting_go(rig, monkeypatch):
    monkeypatch.setattr(evicting, "_MOST_SIZE", 500)
    monkeypatch.setattr(evicting, "_MOST_LOOKS", 40)
    monkeypatch.setattr(evicting, "_MOST_NEW_KEYS", 100)
    monkeypatch.setattr(evicting, "_CROWDED_IDLE_MS", 0)
    monkeypatch.setattr("fairlane.dequeue.scheduler.rounds._MOST_ITEMS", 100)
    owner, sizes = rig.service.owners["free"], []
    owner.step()
    for batch in range(12):
        for part in range(8):
            names = (f"a{batch}-{part}-{n}" for n in range(15))
            rig.publish(*({"account": x, "function": "f", "delay": 60} for x in names))
            rig.apply("free")
        owner.step()
        sizes.append(held(rig))
    assert max(sizes) <= 500 + 2 * 600  # what two rounds add

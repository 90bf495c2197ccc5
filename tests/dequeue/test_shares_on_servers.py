"""Shares and limits in real time, on Kafka and FoundationDB with two dequeue services.

Runs with FAIRLANE_FULL=1. Shares are parts of the time that handlers ran.
"""

import time
from collections import Counter
from itertools import accumulate, pairwise
from statistics import median

import pytest
from pytest import approx

from fairlane import NotFound, Producer
from tests.support.deployment import FULL, Deployment, new_namespace
from tests.support.executor_pool import place, show
from tests.support.round_robin import round_robin

pytestmark = pytest.mark.skipif(not FULL, reason="takes minutes; set FAIRLANE_FULL=1")

SLOTS = 20
WIDE = [f"f{number}" for number in range(10_000)]
WEIGHTS = {"one": 1, "two": 2, "four": 4}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory, kafka, fdb_clusters):
    folder, namespace = tmp_path_factory.mktemp("shares"), new_namespace()
    with Deployment(folder, kafka=kafka, clusters=fdb_clusters, namespace=namespace) as site:
        site.init()
        site.process(wait=False)
        site.dequeuers = [site.serve(wait=False), site.serve(wait=False)]
        site.wait_until_ready()
        yield site


@pytest.fixture(scope="module")
def proxy(deployment):
    with round_robin(deployment.dequeuers) as running:
        yield running


class Trial:
    """An executor on each service, and accounts that are paused again afterwards."""

    def __init__(self, site, producer):
        self.site, self.producer = site, producer
        self.accounts = set()
        self.executors = []

    def load(self, account, count, seconds, functions=("f",), fail=0, **fields):
        self.accounts.add(account)
        events = [
            {"account": account, "function": functions[number % len(functions)]}
            | {"data": {"sleep": seconds, "fail": fail}}
            | fields
            for number in range(count)
        ]
        last = events[-1] | {"id": self.producer.enqueue_many(events)[-1]}
        where = (last["account"], last["function"], last["id"])
        self.site.until(lambda: self._exists(*where, env=last.get("env", "default")), pause=0.3)

    def work(self, functions=("f",), proxy=None, **options):
        options |= {"functions": functions, "concurrency": SLOTS // 2, "wait": False}
        for service in self.site.dequeuers:
            self.executors.append(self.site.work(service=proxy or service, **options))
        self.site.until(lambda: len({run.executor for run in self.runs("start")}) == 2)

    def runs(self, what):
        return [run for run in self.site.runs(what) if run.account in self.accounts]

    def spans(self, cut_at):
        """Each run, with when it ended."""
        ends = {run.token: run.at for run in self.runs("end") + self.runs("fail")}
        return [(run, ends.get(run.token, cut_at)) for run in self.runs("start")]

    def shares(self, title, seconds, by="account"):
        time.sleep(1)
        began = time.time()
        time.sleep(seconds)
        ended, spent = time.time(), Counter()
        for run, end in self.spans(ended):
            spent[getattr(run, by)] += max(0, min(end, ended) - max(run.at, began))
        shares = {name: each / spent.total() for name, each in sorted(spent.items())}
        show(title, shares | {"pool in use": spent.total() / SLOTS / (ended - began)})
        return shares

    def _exists(self, *where, env):
        try:
            return self.site.admin.explain(*where, env=env)
        except NotFound:
            return None


@pytest.fixture
def trial(deployment):
    with Producer(deployment.config) as producer:
        trial = Trial(deployment, producer)
        yield trial
    for account in trial.accounts:
        deployment.admin.pause(account)
    for executor in trial.executors:
        executor.stop()


def peak(spans):
    steps = sorted(step for run, end in spans for step in ((run.at, 1), (end, -1)))
    return max(accumulate(change for _, change in steps))


def test_many_functions_buy_no_more_time(trial):
    trial.load("wide", len(WIDE), 0.2, WIDE)
    trial.work([*WIDE, "f"])
    trial.load("narrow", 1000, 0.2)
    shares = trial.shares("10,000 functions against 1", 8)
    assert shares == approx({"wide": 0.5, "narrow": 0.5}, abs=0.05)


@pytest.mark.parametrize(
    ("level", "proxied"), [("account", False), ("account", True), ("key", True)]
)
def test_long_jobs_buy_no_more_time(trial, proxy, level, proxied):
    """The long jobs start with the whole pool, so the sample begins once those have been repaid."""
    names = {kind: f"{kind}-{level}-{proxied}" for kind in ("long", "short")}
    trial.load(count=1000, seconds=1, **place(level, names["long"], account="lengths"))
    trial.work(proxy=proxy if proxied else None)
    trial.load(count=12_000, seconds=0.05, **place(level, names["short"], account="lengths"))
    time.sleep(3)
    shares = trial.shares(f"1 s against 50 ms by {level}, proxied: {proxied}", 30, level)
    assert shares == approx(dict.fromkeys(names.values(), 0.5), abs=0.02)


@pytest.mark.parametrize("level", ["account", "env", "function", "key"])
def test_weights_take_effect_on_a_backlog(trial, level):
    places = {name: place(level, name, account=level) for name in WEIGHTS}
    for where in places.values():
        trial.load(count=1000, seconds=0.2, **where)
    trial.work(["f", *WEIGHTS])
    for name, where in places.items():
        trial.site.admin.configure(weight=WEIGHTS[name], **where)
    shares = trial.shares(f"1:2:4 by {level}", 7, level)
    assert shares == approx({name: weight / 7 for name, weight in WEIGHTS.items()}, rel=0.1)


def test_a_light_account_has_the_pool_alone_and_still_runs_at_1000_to_1(trial):
    trial.site.admin.configure("heavy", weight=1000)
    trial.load("light", 1000, 0.2)
    trial.work()
    trial.shares("alone", 1)
    assert peak(trial.spans(time.time())) == SLOTS
    trial.load("heavy", 1000, 0.2)
    assert trial.shares("1000:1", 6)["light"] == approx(0.1, abs=0.03)


def test_shares_hold_across_services_that_own_a_database_each(tmp_path, kafka, fdb_clusters):
    with Deployment(
        tmp_path, kafka=kafka, clusters=fdb_clusters, namespace=new_namespace()
    ) as site:
        site.init()
        site.process(wait=False)
        site.dequeuers = [
            site.serve(*(f"--shard={shard}" for shard in site.config.shards_of(tier)))
            for tier in ("free", "pro")
        ]
        with Producer(site.config) as producer, round_robin(site.dequeuers) as proxy:
            trial = Trial(site, producer)
            trial.load("long", 500, 1, tier="free")
            trial.load("short", 5_000, 0.1, tier="pro")
            trial.load("double", 2_000, 0.3, tier="pro")
            site.admin.configure("double", weight=2)
            trial.work(proxy=proxy)
            time.sleep(3)
            shares = trial.shares("across two owners", 15)
            for executor in trial.executors:
                executor.stop()
    assert shares == approx({"long": 0.25, "short": 0.25, "double": 0.5}, abs=0.05)


def test_limits_are_reached_and_never_passed(trial):
    site = trial.site
    site.admin.configure("limited", concurrency=7)
    for function in "fg":
        settings = {"concurrency": 5, "key_concurrency": 2, "backoff": {"base": 0.05}}
        site.admin.configure("limited", function=function, **settings)
    for function, keys in (("f", "a"), ("g", "abcd")):
        for key in keys:
            trial.load("limited", 30, 0.1, [function], fail=1, key=key)
    trial.work(["f", "g"], ttl=2)
    trial.executors[0].kill()
    killed_at = time.time()
    site.until(lambda: len({(run.function, run.id) for run in trial.runs("end")}) == 150)
    spans = trial.spans(killed_at)
    peaks = {
        "account": peak(spans),
        "function": peak(each for each in spans if each[0].function == "g"),
        "key": max(
            peak(each for each in spans if (each[0].function, each[0].key) == queue)
            for queue in {(run.function, run.key) for run, _ in spans}
        ),
    }
    print(f"\npeaks over {len(spans)} runs: {peaks}")
    assert peaks == {"account": 7, "function": 5, "key": 2}


def test_a_freed_slot_is_leased_again_with_no_polling_delay(trial):
    trial.site.admin.configure("serial", function="f", key_concurrency=1)
    trial.load("other", 200, 0.5)
    trial.work()
    trial.site.admin.pause("other")
    trial.load("serial", 50, 0.02, key="k")
    trial.accounts = {"serial"}
    trial.site.until(lambda: len(trial.runs("end")) == 50)
    spans = sorted((run.at, end) for run, end in trial.spans(None))
    gaps = [start - end for (_, end), (start, _) in pairwise(spans)]
    print(f"\nfrom one end to the next start: median {median(gaps):.3f} s, most {max(gaps):.3f} s")
    assert min(gaps) >= 0 and median(gaps) < 0.25

"""Restarting a rig on an edited configuration."""

from pathlib import Path
from random import Random

from fairlane._operations import Operations
from fairlane.ingest.cache import LocalCache
from fairlane.processors.backend import Backend
from fairlane.processors.prepare import prepare
from fairlane.processors.retirement import Retirement
from fairlane.schemas.config import parse_config

FREE, PRO = ("free", 4), ("pro", 2)


def open_with(rig, tiers=None, engines=None):
    """A new process. `tiers` gives each one's database and shards, and the first is the default."""
    tiers = tiers or {"free": FREE, "pro": PRO}
    settings = {
        "default_tier": next(iter(tiers)),
        "databases": {name: {"path": name} for name, _ in tiers.values()},
        "tiers": {name: {"database": x, "shards": n} for name, (x, n) in tiers.items()},
    }
    config, engines = parse_config(settings, Path("unused")), engines or rig.engines
    own = {name: engines[name] for name in config.databases}
    rng = Random(rig.backend.rng.random())
    backend = Backend(config, rig.log, LocalCache(rig.clock), own, rig.clock, rng, guarded=True)
    backend.apply_arrivals = rig.backend.apply_arrivals
    return backend


def serve(rig, tiers=None, engines=None):
    """Restart the services on a configuration."""
    backend = open_with(rig, tiers, engines)
    backend.guard.start()
    rig.backend, rig.config, rig.databases = backend, backend.config, backend.databases
    rig.operations, rig.publisher = Operations(backend), backend.publisher()
    rig.restart()


def init(rig, tiers=None, engines=None):
    prepare(open_with(rig, tiers, engines))
    serve(rig, tiers, engines)


def fill(rig):
    """Twelve accounts in each tier, with one item each."""
    accounts = {f"{tier}{n}": tier for tier in ("free", "pro") for n in range(12)}
    rig.publish(*({"account": x, "function": "f", "id": x, "tier": accounts[x]} for x in accounts))
    rig.pump()
    assert {rig.place(each) for each in accounts} == set(rig.config.shards())
    return dict.fromkeys(accounts, 1)


def retire(rig, tier=None, database=None, **options):
    retirement = Retirement(rig.backend, tier, database)
    return retirement.run(**{"timeout": 60, "pause": rig.wait} | options)


def stored(rig):
    return {name: rig.rows(name) for name in rig.engines}

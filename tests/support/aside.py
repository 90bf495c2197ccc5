"""Damaging rows and planting faults, for tests of accounts that are set aside."""

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.aside import read_faults


def engine_of(rig):
    return rig.databases["free"].engine


def aside(rig):
    return [fault.account for fault in engine_of(rig).read(read_faults).values()]


def settle_down(rig, seconds=0):
    rig.clock.advance(seconds)
    for _ in range(3):
        rig.pump()
        rig.service.scan()


def put(rig, key, value):
    """Behind the owner's back. Returns what was there."""

    def write(tx):
        old = tx.get(key)
        tx.clear(key) if value is None else tx.set(key, value)
        return old

    return engine_of(rig).transact(write)


def last_key(rig, prefix):
    return engine_of(rig).read(lambda tx: tx.scan(layout.under(prefix, 100)))[-1][0]


def raising(monkeypatch, module, name, concerns):
    work = getattr(module, name)

    def broken(*arguments):
        if concerns(*arguments):
            raise RuntimeError("planted")
        return work(*arguments)

    monkeypatch.setattr(module, name, broken)

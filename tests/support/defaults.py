"""What the tests of defaults, totals and `max_queued` share."""

from collections import Counter

from fairlane.fdb_layer import layout


def set_defaults(rig, **fields):
    rig.publish({"type": "defaults", **fields})
    rig.pump()


def lease_all(rig, **fields):
    """All that may start now."""
    leases = []
    while more := rig.lease(1_000, **fields):
        leases += more
    return leases


def by_account(leases):
    return Counter(lease.account for lease in leases)


def has_filed(rig):
    """Whether any item waits in a queue, which costs more writes than waiting in memory."""
    return any(key.startswith(layout.POINTERS) for key in rig.rows("free"))

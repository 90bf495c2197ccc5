"""What the tests of defaults, totals and `max_queued` share."""

from collections import Counter


def set_defaults(rig, **fields):
    rig.publish({"type": "defaults", **fields})
    rig.pump()


def lease_all(rig, **fields):
    """All that may start now. A claim that only files items leaves them to the next."""
    leases = []
    while more := rig.lease(1_000, **fields):
        leases += more
    return leases


def by_account(leases):
    return Counter(lease.account for lease in leases)


def in_shared_rows(rig):
    """How many items wait in the inbox, and how many run in shared grants."""
    return rig.databases["free"].view(
        lambda unit: tuple(
            rows.counts_by_account().total() for rows in (unit.inbox, unit.shared_grants)
        )
    )

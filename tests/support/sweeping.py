"""Letting time pass, with the sweepers at work."""

from fairlane.dequeue.maintenance.sweeper import Sweeper


def sweep(rig, seconds):
    for _ in range(3):
        sweepers = [Sweeper(rig.backend, owner) for owner in rig.service.owners.values()]
        rig.wait(seconds / 3)
        for name in rig.databases:  # The log's time moves only with events.
            rig.enqueue(f"clock-{name}", "tick", tier=name)
        for sweeper in sweepers * 2:
            while sweeper.step():
                pass

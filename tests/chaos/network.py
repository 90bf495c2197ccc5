"""A private network with a machine for each process, and partitions in it. It needs Linux.

The machines are network namespaces on one bridge. Nothing leads out of it, and it goes when its
last process ends.
"""

import os
import subprocess
import sys
from contextlib import contextmanager

from tests.servers.base import Machine, Missing, program

_MARK = "FAIRLANE_CHAOS_HAS_NETWORK"
# Frames sent to this hardware address reach nobody, so the sender gets silence and not an error.
_NOWHERE = "02:00:00:00:00:00"

HERE = Machine("10.77.0.1", ())


def isolate_this_process():
    """Run this command again from its start, in new namespaces, unless it is in them already."""
    if _MARK in os.environ:
        return
    for name in ("ip", "nsenter"):
        program(name)
    command = [program("unshare"), "--user", "--map-root-user", "--net", "--mount"]
    # `ip netns` keeps its names in /run.
    command += ["sh", "-c", 'mount -t tmpfs none /run && exec "$@"', "-"]
    trial = subprocess.run([*command, "true"], capture_output=True, text=True)
    if trial.returncode:
        raise Missing(f"partitions need user namespaces: {trial.stderr}")
    os.execve(command[0], [*command, sys.executable, *sys.orig_argv[1:]], os.environ | {_MARK: "1"})


def connect(names):
    """Return a new machine for each name. This process, at HERE, reaches them all."""
    assert _MARK in os.environ, "this would change the real machine's network"
    _ip(HERE, ["link add eth0 address 02:00:00:00:00:01 type bridge", *_switch_on(HERE)])
    machines = {}
    for number, name in enumerate(names, 2):
        machine = Machine(f"10.77.0.{number}", ("nsenter", f"--net=/run/netns/{name}"))
        cable = f"link add port{number} up master eth0 type veth peer name eth0 netns {name}"
        _ip(HERE, [f"netns add {name}", cable])
        _ip(machine, _switch_on(machine))
        machines[name] = machine
    return machines


@contextmanager
def partitioned(side, other_side):
    """Drop every packet between the two sets of machines. Each still reaches all the rest."""
    ways = [(one, other_side) for one in side] + [(one, side) for one in other_side]
    for machine, peers in ways:
        _ip(machine, [f"neigh replace {each.ip} lladdr {_NOWHERE} dev eth0" for each in peers])
    try:
        yield
    finally:
        for machine, peers in ways:
            _ip(machine, [f"neigh delete {each.ip} dev eth0" for each in peers])


def _switch_on(machine):
    return [f"address add {machine.ip}/24 dev eth0", "link set eth0 up", "link set lo up"]


def _ip(machine, lines):
    text = "\n".join(lines) + "\n"
    subprocess.run([*machine.enter, "ip", "-batch", "-"], input=text, text=True, check=True)

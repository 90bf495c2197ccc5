"""Uses open clients in every kind of child process. Its argument is a config file."""

import asyncio
import ctypes
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

from fairlane import Admin, AsyncProducer, Producer


def use(name, producer, other, admin):
    for n in range(5):
        producer.enqueue("a", "f", id=f"{name}-{n}")
    asyncio.run(other.enqueue("a", "f", id=f"{name}-async"))
    assert admin.check().ok
    assert admin.status().databases


def other_threads():
    """What the kernel has counted for each, or None if one is awake. Empty without /proc."""
    ids = [each.native_id for each in threading.enumerate() if each != threading.current_thread()]
    files = [path for id in ids for path in Path("/proc/self/task").glob(f"{id}/status")]
    states = [re.findall(r"State.*|.*ctxt_switches.*", path.read_text()) for path in files]
    return states if all("sleeping" in state[0] for state in states) else None


def fork_from_c():
    """Fork as a server written in C does, which runs none of Python's fork handlers.

    Nor does it renew the GIL, so CPython hangs in a child that was forked while another thread
    waited for the GIL. Only a child is kept whose parent's other threads slept throughout.
    """
    while True:
        verdict, tell = os.pipe()
        before = other_threads()
        if not (pid := ctypes.PyDLL(None).fork()):
            os.read(verdict, 1)
            return 0
        if before is not None and before == other_threads():
            os.write(tell, b".")
            return pid
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(verdict)
        os.close(tell)
        time.sleep(0.01)


def fork(work, call=os.fork):
    if not (pid := call()):
        work()
        sys.exit()  # the interpreter then frees what it has inherited
    assert os.waitpid(pid, 0)[1] == 0


def main():
    clients = Producer(sys.argv[1]), AsyncProducer(sys.argv[1]), Admin(sys.argv[1])
    use("parent", *clients)
    fork(lambda: use("from-c", *clients), fork_from_c)
    stop = threading.Event()

    def keep_publishing():
        while not stop.is_set():
            clients[0].enqueue("a", "f", id="busy")

    busy = threading.Thread(target=keep_publishing)
    busy.start()
    try:
        fork(lambda: None)
        fork(lambda: [each.close() for each in clients[::2]])
        fork(lambda: (use("child", *clients), fork(lambda: use("grandchild", *clients))))
        for method in ("fork", "spawn", "forkserver"):
            child = multiprocessing.get_context(method).Process(target=use, args=[method, *clients])
            child.start()
            child.join()
            assert child.exitcode == 0
    finally:
        stop.set()
    use("afterwards", *clients)


if __name__ == "__main__":
    main()

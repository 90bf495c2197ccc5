"""Uses open clients in every kind of child process. Its argument is a config file."""

import asyncio
import ctypes
import multiprocessing
import os
import sys
import threading

from fairlane import Admin, AsyncProducer, Producer


def use(name, producer, other, admin):
    for n in range(5):
        producer.enqueue("a", "f", id=f"{name}-{n}")
    asyncio.run(other.enqueue("a", "f", id=f"{name}-async"))
    assert admin.check().ok
    assert admin.status().databases


def fork(work, call=os.fork):
    if not (pid := call()):
        work()
        sys.exit()  # the interpreter then frees what it has inherited
    assert os.waitpid(pid, 0)[1] == 0


def main():
    clients = Producer(sys.argv[1]), AsyncProducer(sys.argv[1]), Admin(sys.argv[1])
    use("parent", *clients)
    fork(lambda: use("from-c", *clients), ctypes.PyDLL(None).fork)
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

"""Servers that all the processes of one test run use together.

The run's first process keeps them, since it outlives the others. It starts each one when a test
first asks, and they end with it, however it ends.
"""

import pickle
import socket
import threading
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from tempfile import TemporaryDirectory


class SharedServer:
    """Where a server is, with no way to stop it under other tests."""

    def __init__(self, server):
        for name in ("address", "port", "in_container", "cluster_file", "classpath"):
            if hasattr(server, name):
                setattr(self, name, getattr(server, name))

    def __getattr__(self, name):
        raise AttributeError(
            f"a shared server has no `{name}`: to stop, freeze or wipe one, use `own_server`"
        )


class Keeper(ThreadingUnixStreamServer):
    """Answers `shared_server`, in any process that knows `server_address`, until it is closed."""

    def __init__(self):
        self._stack = ExitStack()
        self._folder = Path(self._stack.enter_context(TemporaryDirectory(prefix="fairlane-")))
        self._locks = defaultdict(threading.Lock)
        self._answers = {}
        super().__init__(str(self._folder / "keeper"), None)
        threading.Thread(target=self.serve_forever, args=[0.1], daemon=True).start()

    def finish_request(self, request, _):
        with request.makefile("rb") as file:
            kind, number = key = pickle.load(file)
        with self._locks[key]:
            if key not in self._answers:
                try:
                    server = kind(self._folder / f"{kind.__name__}-{number}")
                    self._answers[key] = SharedServer(self._stack.enter_context(server))
                except Exception as error:
                    self._answers[key] = error
        request.sendall(pickle.dumps(self._answers[key]))

    def close(self):
        self.shutdown()
        self.server_close()  # waits for any server that is still starting
        self._stack.close()


def shared_server(keeper_address, kind, number=0):
    """Raises whatever kept the server from starting."""
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.connect(keeper_address)
        keeper.sendall(pickle.dumps((kind, number)))
        with keeper.makefile("rb") as file:
            answer = pickle.load(file)
    if isinstance(answer, Exception):
        raise answer
    return answer

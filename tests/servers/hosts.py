"""The two ways to run a server: as a local process or in a container."""

import functools
import os
import signal
import subprocess
from contextlib import closing, suppress

import docker

STOP_SECONDS = 30


@functools.cache
def docker_answers():
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except (docker.errors.DockerException, OSError):
        return False


class Process:
    """A local process that does not outlive this one."""

    def __init__(self, command, log, env=None):
        self._command = [str(word) for word in command]
        self._log = log
        self._env = env
        self._child = self._guard = None
        self.returncode = None  # of its last run

    @property
    def pid(self):
        return self._child.pid

    def start(self):
        # A session of its own keeps Ctrl-C from reaching the server before its clients stop.
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                cwd=self._log.parent,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # The pipe closes however this process ends, kill -9 included.
        self._guard = subprocess.Popen(
            ["sh", "-c", 'read -r _; kill -9 "$0"', str(self.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def running(self):
        if self._child and self._child.poll() is not None:
            self.kill()  # dismiss the guard, since the pid may be given to another process
        return self._child is not None

    def stop(self):
        if self.running():
            self.resume()
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(STOP_SECONDS)
            self.kill()

    def kill(self):
        if self._child:
            self._child.kill()
            self._guard.kill()
            self._guard.communicate()
            self.returncode = self._child.wait()
            self._child = self._guard = None

    remove = kill

    def pause(self):
        self._child.send_signal(signal.SIGSTOP)
        # On a busy machine its other threads may go on answering for a while.
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self._child.send_signal(signal.SIGCONT)

    def output(self):
        return self._log.read_text(errors="replace")


class Container:
    """A container with one port, the same inside and out. Its data lasts until `remove`."""

    def __init__(self, image, port, *, command=None, env=None):
        from testcontainers.core.container import DockerContainer

        self._spec = DockerContainer(image, command=command, env=env)
        self._spec.with_bind_ports(port, ("127.0.0.1", port))
        self._container = None

    @property
    def pid(self):
        return self._state()["Pid"]

    def start(self):
        if self._container:
            self._container.start()
        else:
            self._container = self._spec.start().get_wrapped_container()

    def running(self):
        return self._container is not None and self._state()["Running"]

    def stop(self):
        if self.running():
            self.resume()
            self._container.stop(timeout=STOP_SECONDS)

    def kill(self):
        if self.running():
            self._container.kill()
            self._container.wait(timeout=STOP_SECONDS)

    def remove(self):
        if self._container:
            self._container.remove(force=True, v=True)
            self._container = None

    def pause(self):
        self._container.pause()

    def resume(self):
        if self._state()["Paused"]:
            self._container.unpause()

    def output(self):
        return self._container.logs().decode(errors="replace")

    def run(self, command):
        return self._container.exec_run(command).output.decode(errors="replace")

    def _state(self):
        self._container.reload()
        return self._container.attrs["State"]

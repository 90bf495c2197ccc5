"""Executors in this process and in others, for a scripted service."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from fairlane import Executor


@contextmanager
def running(executor):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(executor.run)
        try:
            yield run
        finally:
            executor.stop()
        run.result()


def executor_of(service, handler, function=None, **options):
    """`function` has the handler's own options."""
    executor = Executor(service.config, **options)
    assert executor.function("f", **function or {})(handler) is handler
    return executor


@contextmanager
def program(service, folder, text, *arguments):
    """Run `text` as app.py, or with `arguments` run Python on those. Its output goes to `log`."""
    (folder / "fairlane.toml").write_text(f'[server]\nurl = "{service.url}"')
    (folder / "app.py").write_text(textwrap.dedent(text))
    command = [sys.executable, "-u", *(arguments or ["app.py"])]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print((folder / "log").read_text()[-3000:])


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

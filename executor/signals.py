"""Turns SIGTERM and SIGINT into a stop, and keeps forked children from inheriting that."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_users: list[None] = []  # an entry for each reason to reset the signals of children
_forking = threading.local()
_sigterm_stops: list[Callable[[], None]] = []
_terminated = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handling(numbers: tuple[int, ...], on_signal: Callable[[int], None]) -> Iterator[None]:
    """Handle these signals, if this is the main thread."""
    previous = {
        number: signal.signal(number, lambda number, _: on_signal(number))
        for number in (numbers if _on_main_thread() else ())
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def delaying_sigterm(stop: Callable[[], None], before_death: Callable[[], None]) -> Iterator[None]:
    """If SIGTERM would kill the process, call `stop`, and let it kill at the end of the block.

    A program that handles SIGTERM is left alone. Several executors may be inside at once.
    """
    if not _on_main_thread() or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, _stop_all):
        yield
        return
    _sigterm_stops.append(stop)
    signal.signal(signal.SIGTERM, _stop_all)
    try:
        yield
    finally:
        _sigterm_stops.remove(stop)
        if _terminated:
            before_death()
        if not _sigterm_stops and signal.getsignal(signal.SIGTERM) is _stop_all:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if _terminated:
                signal.raise_signal(signal.SIGTERM)


def _stop_all(*_: object) -> None:
    global _terminated
    _terminated = True
    for stop in _sigterm_stops:
        stop()


@contextmanager
def default_signals_in_children() -> Iterator[None]:
    """A child that kept our handlers, or a web server's, would ignore `Process.terminate()`."""
    _users.append(None)
    try:
        yield
    finally:
        del _users[-1:]


def _before_fork() -> None:
    # Blocked, since a signal sent before the child has reset its handlers would be dropped.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS) if _users else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _terminated
    if _forking.mask is not None:
        signal.set_wakeup_fd(-1)  # or the parent's event loop would hear this child's signals
        if callable(signal.getsignal(signal.SIGTERM)):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.default_int_handler)
        _users.clear()
        _sigterm_stops.clear()
        _terminated = False
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )

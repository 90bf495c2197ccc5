"""A database's owner: it schedules from memory, and commits one round at a time.

Nothing is answered before its round is committed. If a round fails for any reason, memory is
thrown away and loaded again under a new epoch, which also fences a commit that is still on its way.

Rounds commit one after another. But a second thread may begin the next round, and settle results in
memory, while the last one's commit waits for a disk.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from fairlane.dequeue.crew import TIMEOUT_SECONDS, Crew
from fairlane.dequeue.faults import Faults
from fairlane.dequeue.granting import Granting
from fairlane.dequeue.handed_in import Answers, HandedIn, Report
from fairlane.dequeue.reaper import Reaper
from fairlane.dequeue.scheduler import rounds
from fairlane.dequeue.scheduler.recovery import recover
from fairlane.dequeue.scheduler.settings import use_defaults
from fairlane.dequeue.scheduler.shares.offers import Shares
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import Settlement
from fairlane.fdb_layer.arrivals import Front, read_front
from fairlane.fdb_layer.database import Database
from fairlane.fdb_layer.engines.seam import Transaction, TransactionTooLarge
from fairlane.fdb_layer.owners import (
    TERM_MS,
    Deposed,
    Ownership,
    commit_round,
    read_owner,
    release_ownership,
)
from fairlane.fdb_layer.round_rows import RoundRows
from fairlane.processors.backend import Backend
from fairlane.processors.fences import before_leasing
from fairlane.schemas.defaults import DefaultsTable
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import ResultStatus
from fairlane.schemas.stamps import CLOCK_STEP_MS

logger = logging.getLogger(__name__)

T = TypeVar("T")

RENEW_MS = 1_000

# A new owner first applies what came while there was none, such as a pause, for at most this long.
_CATCH_UP_MS = 500

# Rounds that have not got through for this long were frozen, or their database was.
_BREAK_SECONDS = 3.5

# A round takes no more arrivals, results, jobs or requests once they have this much each to write.
_ROUND_BYTES = 700_000
_STEP_SECONDS = 0.25  # or have taken this long, so that a slow database makes no lease expire


class Owner:
    """Safe to share between threads. Whoever calls `step` does the work that all have handed in."""

    def __init__(self, backend: Backend, database: Database, crew: Crew) -> None:
        self.database = database
        self.state: State | None = None  # None while this process does not own the database
        self.holder: Ownership | None = None  # as last seen
        self.leasing = False  # only once no replay can have taken its accounts
        self.sequence = 0  # of the arrivals, when they were last read
        self.next_ms = 0  # when another round is due, unless something is handed in before
        self.turn: AbstractContextManager[object] = threading.Lock()
        self.committing: AbstractContextManager[object] = threading.Lock()  # taken after `turn`
        self.woken = threading.Event()
        self.reaper = Reaper()
        self._backend = backend
        self._crew = crew
        self._unverified = False
        self._began = self._ended = 0.0  # the last step, by the crew's stopwatch
        self._shares = crew.shares
        self._defaults = b""
        self._unread = False  # whether arrivals are known to be left
        self._round_bytes = _ROUND_BYTES
        self._loading = False
        self._failed = False  # whether memory is ahead of a commit that has failed
        self._waiting = HandedIn()
        self._faults = Faults(database, partial(self._keep_term, 0))
        crew.owners[database.name] = self

    def settle(self, settlements: Sequence[Settlement]) -> Future[list[ResultStatus]]:
        """They are answered RETRY unless this process owns the database."""
        self._waiting.reports.append(report := Report(settlements))
        report.answer.set_running_or_notify_cancel()
        self.woken.set()
        if self._crew.stopping and not self.state:  # no thread runs rounds any more
            self.refuse()
        return report.answer

    def take_back(self, settlements: Iterable[Settlement]) -> None:
        """Leases that no executor has been given. It is tried until it is committed."""
        self._waiting.take_back(settlements)
        self.woken.set()

    def run(self, work: Callable[[State], T]) -> T:
        """Have `work` be part of a round, and return once that is committed."""
        answer: Future[T] = Future()
        self._waiting.jobs.append((work, answer))
        return self.wait(answer)

    def wait(self, answer: Future[T]) -> T:
        """For something that has been handed in, running the rounds that it takes."""
        while not answer.done():
            with suppress(Unavailable):  # `answer` has been told
                self.step(look=False, unless=answer.done)
        self.woken.set()  # the thread that runs the rounds may have a new time to wait for
        return answer.result()

    def step(
        self,
        look: bool = True,
        unless: Callable[[], bool] = bool,
        on_decided: Callable[[], object] = bool,
    ) -> bool:
        """Run a round, first taking the database if it has no owner. Say whether it did anything.

        With `look`, the round reads the arrivals. From `on_decided` on, the next one may begin.
        """
        with ExitStack() as turn:
            turn.enter_context(self.turn)
            if unless():
                return False
            self.woken.clear()
            self._notice_break()
            answers, has_turn = self._answers(), True

            def pass_turn() -> None:
                nonlocal has_turn
                if has_turn:
                    has_turn, self._ended = False, self._crew.stopwatch()
                    turn.close()
                    on_decided()

            try:
                if state := self.state or self._take():
                    with self._unless_deposed():
                        return self._round(state, answers, look, pass_turn)
                self._give_up(answers, Unavailable(f"another process owns `{self.database.name}`"))
            except BaseException as error:
                if not has_turn:
                    turn.enter_context(self.turn)
                    self.woken.set()
                if not isinstance(error, TransactionTooLarge):
                    self._give_up(answers, error)
                    raise
                self._round_bytes = 0  # one thing at a time
                self._give_up(answers, Unavailable(str(error)))
                raise Unavailable(f"a round of `{self.database.name}` was too large") from error
            finally:
                self._ended = self._crew.stopwatch()
            return False

    def refuse(self) -> None:
        """Answer all that has been handed in, with no new try at the database."""
        with self.turn:
            if self.state is None:
                self.woken.clear()
                error = Unavailable(f"`{self.database.name}` is not answering")
                self._give_up(self._answers(), error)

    def check_fences(self) -> None:
        """Begin to lease, if that had to wait because the log could not be read."""
        if self._crew.serves and self.state and not self.leasing and self._may_lease():
            self.forget()

    def forget(self) -> None:
        """Have the next round load the database again."""
        with self.turn:
            self._forget()
        self.woken.set()

    def verify(self) -> None:
        """The OWNER row has changed. Find out at once whether that concerns this process."""
        self._unverified, self.next_ms = True, 0
        self.woken.set()

    def release(self) -> None:
        """Let another process take over at once."""
        with suppress(Unavailable):
            if self.state and self._waiting.undelivered:
                self.run(bool)
        with self.turn:
            owned = self.holder is not None and self.holder.process == self._crew.process
            self._forget()
        self.refuse()
        with suppress(Unavailable):
            if owned:
                work = partial(release_ownership, process=self._crew.process)
                self.database.transact(work, TIMEOUT_SECONDS)

    def _take(self) -> State | None:
        holder, leasing = None, False
        try:
            holder, leasing = self._crew.bid(self.database, self._may_lease)
        finally:
            before, self.holder = self.holder, holder
            if (before and before.process) != (holder and holder.process):
                self._crew.on_change()
        if holder and holder.process == self._crew.process:
            return self._load(leasing)
        self.next_ms = holder.until_ms if holder else self.database.clock.now_ms() + RENEW_MS
        return None

    def _notice_break(self) -> None:
        """Executors could not renew during one, and a replay may have taken accounts."""
        now = self._crew.stopwatch()
        if now - self._ended > _BREAK_SECONDS:
            self._forget()
        elif self.state and now - self._began > _BREAK_SECONDS:
            self.reaper.interrupted()  # a round that is merely slow must not cost a reload
            self.reaper.answered(self.database.clock.now_ms())
        if self.state and self.database.clock.now_ms() < self.state.now_ms - CLOCK_STEP_MS:
            self._forget()  # the times in memory are from before the clock stepped back
            self.reaper = Reaper()
        self._began = now

    def _load(self, leasing: bool) -> State:
        database = self.database
        self._shares = self._crew.shares if leasing else Shares(0, b"", nullcontext())
        self._unread, self._defaults, self._loading, self._failed = True, b"?", True, False
        self.reaper.answered(database.clock.now_ms())
        self.state, self.leasing = State(database.name, database.config, database.rng), leasing
        return self.state

    def _may_lease(self) -> bool:
        try:
            before_leasing(self._backend, self.database)
        except Unavailable as error:
            name = self.database.name
            logger.warning("not leasing from `%s` until its fences are read: %s", name, error)
            return False
        return True

    def _round(
        self, state: State, answers: Answers, look: bool, pass_turn: Callable[[], None]
    ) -> bool:
        began_ms = self.database.clock.now_ms()
        rows = RoundRows(self.database.engine, TIMEOUT_SECONDS, partial(self._keep_term, began_ms))
        state.begin(rows, began_ms)
        loading, self._loading = self._loading, False
        self._decide(state, rows, answers, look, loading)
        assert self.holder is not None
        worked = bool(rows.size or answers)
        renewed = not loading and 0 <= state.now_ms - (self.holder.until_ms - TERM_MS) < RENEW_MS
        commits, self._unverified = worked or not renewed or self._unverified, False
        behind = self._plan(state, state.now_ms if commits else self.holder.until_ms - TERM_MS)
        ended, leasing = copy(state), self.leasing  # the next round starts its counts again
        self._await_commit()
        with self.committing:
            try:
                if commits:
                    self._commit(rows, pass_turn)
                    self.reaper.answered(ended.now_ms)
            except BaseException:
                answers.granting.answer(committed=False)  # its requests need not wait for a turn
                raise
            self._round_bytes = self._round_bytes if self._unread else _ROUND_BYTES
            self._crew.on_round(ended)
            answers.send(leasing)
        return worked or behind

    def _decide(
        self, state: State, rows: RoundRows, answers: Answers, look: bool, loading: bool
    ) -> None:
        shares, began_ms, stopwatch = self._shares, state.now_ms, self._crew.stopwatch

        def room_for_more(refresh: bool = True) -> Callable[[], bool]:
            """Each step has room of its own, so that a flood of arrivals holds up no result."""
            if refresh:
                rows.refresh()
            most = rounds.cost(state, rows) + self._round_bytes
            until = stopwatch() + _STEP_SECONDS
            return lambda: rounds.cost(state, rows) <= most and stopwatch() <= until

        settle = partial(answers.settle, state, self.database.clock.now_ms)
        if not loading:
            settle(room_for_more())
        front = self._read_front() if look or self._unread else None
        if front and front[1]:
            use_defaults(state, front[1])
            with shares.lock:
                shares.totals.forget(self.database.name)
        if loading:
            recover(state)
        if front:
            rows.refresh()
            self._unread = rounds.take_in(state, front[0], partial(room_for_more, refresh=False))
        settle(room_for_more())
        answers.run_jobs(state, room_for_more())
        if loading and state.now_ms - began_ms >= RENEW_MS:
            self.reaper.interrupted()  # no executor could renew meanwhile
            self.reaper.answered(state.now_ms)
        rounds.catch_up(state, shares, self.reaper.deadline_ms if self.leasing else None)
        catching_up = state.unsure.all and 0 <= state.now_ms - state.loaded_ms < _CATCH_UP_MS
        if self.leasing and not catching_up and not (front and front[0].more_notices):
            answers.granting.run(state, room_for_more())
        rounds.finish(state, shares)

    def _await_commit(self) -> None:
        """Of the last round. Until then, what this one reads would be behind memory."""
        with self.committing:
            if self._failed:
                raise Unavailable(f"the last round of `{self.database.name}` was not committed")

    def _commit(self, rows: RoundRows, on_written: Callable[[], object] = bool) -> None:
        database, old = self.database, self.holder
        assert old is not None
        new = replace(old, round=old.round + 1, until_ms=database.clock.now_ms() + TERM_MS)

        def commit(tx: Transaction) -> None:
            commit_round(tx, database.name, new, rows)
            on_written()  # not sooner: each write would wait for the other thread's interpreter

        self._failed = True
        database.engine.transact(commit, timeout=TIMEOUT_SECONDS)
        self.holder, self._failed = new, False

    def _keep_term(self, began_ms: int) -> None:
        """In a long round. Else each service would take over from the last before it had loaded."""
        self._await_commit()
        assert self.holder is not None
        if self.database.clock.now_ms() - max(began_ms, self.holder.until_ms - TERM_MS) >= RENEW_MS:
            self._commit(RoundRows(self.database.engine, TIMEOUT_SECONDS))

    @contextmanager
    def _unless_deposed(self) -> Iterator[None]:
        """A replaced owner reads rows that contradict its memory. What it then raises is no bug."""
        try:
            yield
        except (Unavailable, TransactionTooLarge):
            raise
        except Exception as error:
            stored = self.database.engine.read(read_owner, timeout=TIMEOUT_SECONDS)
            if stored and self.holder and stored.epoch == self.holder.epoch:
                if self.state:
                    self._faults.blame(error, self.state, self._waiting.steps(), stored.epoch)
                raise
            name = self.database.name
            raise Deposed(f"this service no longer owns database `{name}`") from error

    def _read_front(self) -> tuple[Front, DefaultsTable | None]:
        """With the defaults, if they have changed."""

        def read(tx: Transaction) -> tuple[Front, DefaultsTable | None]:
            front = read_front(tx)
            changed = front.defaults != self._defaults
            return front, self.database.defaults.at(front.defaults, tx) if changed else None

        self._await_commit()
        front, defaults = self.database.engine.read(read, timeout=TIMEOUT_SECONDS)
        self.sequence, self._defaults = front.sequence, front.defaults
        return front, defaults

    def _plan(self, state: State, renewed_ms: int) -> bool:
        """Work out when the next round is due, and say whether that is at once."""
        crew = self._crew
        behind = bool(self._unread or self._waiting)
        behind = behind or rounds.is_behind(state) or (self.leasing and crew.asks.any_has_work())
        times = [renewed_ms + RENEW_MS, rounds.next_round_ms(state, self.leasing)]
        times.append(self._shares.totals.next_ms)
        self.next_ms = state.now_ms if behind else min(each for each in times if each is not None)
        return self.next_ms <= state.now_ms

    def _give_up(self, answers: Answers, error: BaseException) -> None:
        self._forget()
        answers.refuse(error)
        self._waiting.refuse(error)

    def _forget(self) -> None:
        with self.committing:
            state, self.state, self.leasing = self.state, None, False
        if state:
            self.next_ms = 0
            self._waiting.start_over()
            self.reaper.interrupted()
            with self._shares.lock:
                self._shares.forget(self.database.name)

    def _answers(self) -> Answers:
        return Answers(self._waiting, Granting(self.database, self._crew))

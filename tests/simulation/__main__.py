"""Runs many seeds, or one with its trace."""

import argparse
import logging
import signal
import sys
import traceback
from collections import Counter
from functools import partial
from hashlib import blake2b
from multiprocessing import get_context

from tests.simulation.features import CHANCES
from tests.simulation.run import Run

_CPU_SECONDS = 10


def _give_up(*_):
    raise TimeoutError(f"no end after {_CPU_SECONDS} s of processor time")


def play(seed, features, verbose=False):
    """Return the seed, what went wrong if anything, and what it reached."""
    logging.disable(logging.ERROR)  # dead letters are part of the workload
    run, failure = Run(seed, features), None
    signal.signal(signal.SIGVTALRM, _give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS, 1)  # again, if a replaced owner caught it
    try:
        run.play()
    except Exception as error:
        failure = traceback.format_exc() if verbose else f"{type(error).__name__}: {error}"
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if verbose:
        trace = run.world.history.trace
        for tick, (time_ms, *what) in enumerate(trace, 1):
            print(tick, time_ms - trace[0][0], " ".join(map(str, what))[:400])
        print("digest", blake2b(repr(trace).encode(), digest_size=8).hexdigest())
    return seed, failure, run.world.reached


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=2_000, help="how many seeds to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="run only this seed, and print its trace")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    parser.add_argument(
        "--features", nargs="*", choices=CHANCES, help="use these, and not those that a seed draws"
    )
    options = parser.parse_args()
    if options.seeds < 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--seeds and --jobs must be at least 1")
    if options.seed is not None:
        _, failure, _ = play(options.seed, options.features, verbose=True)
        print(failure or "passed")
        return bool(failure)
    failed, reached = 0, Counter()
    flags = "" if options.features is None else " ".join([" --features", *options.features])
    with get_context("fork").Pool(options.jobs) as pool:  # no other kind can import `__main__`
        seeds = range(options.start, options.start + options.seeds)
        played = pool.imap(partial(play, features=options.features), seeds)
        for done, (seed, failure, own) in enumerate(played, 1):
            reached.update(list(+own))
            if failure:
                failed += 1
                print(f"seed {seed} failed: {failure[:300]}")
                print(f"  again: python -m tests.simulation --seed {seed}{flags}", flush=True)
            if done % 100 == 0:
                print(f"{done} of {options.seeds} seeds", flush=True)
    print("seeds that reached:", ", ".join(f"{name} {n}" for name, n in sorted(reached.items())))
    print(f"{options.seeds - failed} of {options.seeds} seeds passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Harm real servers and Fairlane's processes under load, time each stall, then heal and audit."""

import argparse
import gc
import re
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections import namedtuple
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from random import Random

from fairlane import NotFound, Producer
from tests.chaos.audit import audit, audit_limits, grouped
from tests.chaos.faults import OVERLAPPING, Faults
from tests.chaos.history import read_leases
from tests.chaos.installation import install
from tests.chaos.load import ACCOUNTS, CALLERS, Load, settings
from tests.chaos.network import isolate_this_process
from tests.chaos.reports import Reports, audit_search, audit_usage, completed_items
from tests.chaos.scene_audit import audit_scenes
from tests.chaos.scenes import Scenes
from tests.chaos.stalls import GIVE_UP_SECONDS, LIMIT_SECONDS, Probes
from tests.chaos.workflows import Workflows, audit_workflows, read_steps
from tests.servers import Missing
from tests.servers.kafka import classpath

Outcome = namedtuple("Outcome", "kind stall failed_publishes")

_MORE_OVERLAPPING = 2  # times, in each round of all the kinds
_DRAIN_SECONDS = 600
_ACCOUNTS_SEARCHED, _TAGS_SEARCHED = 4, 200
_BREACH_CHARACTERS = 1500
_BREACHES_SHOWN = 5
_began = time.monotonic()


def say(text):
    print(
        f"{time.strftime('%X', time.gmtime())} {time.monotonic() - _began:4.0f} s  {text}",
        flush=True,
    )


def inflict(kinds, targets, probes, load, rng, stop):
    """One fault at a time, each kind before any comes again. Yield each one's `Outcome`."""
    clusters = list(dict.fromkeys(target.cluster for target in targets if target.cluster))
    deck = list(kinds)
    if OVERLAPPING in kinds:
        deck += [OVERLAPPING] * _MORE_OVERLAPPING
    while True:
        for kind in rng.sample(deck, len(deck)):
            failed = load.counts["publishes that failed"]
            for _ in kinds[kind]():
                healed_at = time.time()
                stalls = [probes.measure(healed_at)]
                # Recovery goes on after work has resumed, and may stall it again.
                for cluster in clusters:
                    cluster.wait_until_whole()
                stalls.append(probes.measure(healed_at))
                probe, stall = max(stalls, key=lambda each: each[1])
                say(f"  stalled for {stall:.1f} s, at {probe}")
                before, failed = failed, load.counts["publishes that failed"]
                yield Outcome(kind, stall, failed - before)
                if stop.is_set() or stall >= GIVE_UP_SECONDS:
                    return


def suffer(site, targets, load, workflows, scenes, options):
    """Run the load and the faults, report the stalls, and return the breaches and its times."""
    stop, outcomes, breaches = threading.Event(), [], []
    rngs = (Random(f"{options.seed} {number}") for number in count())
    kinds = Faults(targets, next(rngs), stop, say).kinds()
    if not (chosen := {name: kinds[name] for name in kinds if re.search(options.only, name)}):
        sys.exit(f"--only matches none of these: {', '.join(kinds)}")
    probes = Probes(load, site.config, site.folder)
    site.publish([*settings(), *probes.settings(), *workflows.settings(), *scenes.settings()])
    site.drain(_DRAIN_SECONDS)
    say(f"started {', '.join(target.name for target in targets)}")
    faults = inflict(chosen, targets, probes, load, next(rngs), stop)
    with ThreadPoolExecutor(CALLERS + 6) as pool:
        began = time.time()
        try:
            loads = [pool.submit(load.run_singles, next(rngs), stop) for _ in range(CALLERS)]
            loads.append(pool.submit(load.run_tail, next(rngs), stop))
            loads.append(pool.submit(scenes.run, next(rngs), stop))
            loads.append(pool.submit(load.run_large_accounts, next(rngs), stop))
            loads.append(pool.submit(probes.run, stop))
            loads.append(pool.submit(workflows.run, next(rngs), stop))
            say(f"  with no fault, probes wait {probes.measure(time.time())[1]:.1f} s")
            tasks = [*loads, pool.submit(outcomes.extend, faults)]
            wait(tasks, options.minutes * 60, FIRST_COMPLETED)
        finally:
            stop.set()
            ended = time.time()
    for error in filter(None, (task.exception() for task in tasks)):
        traceback.print_exception(error)
        breaches.append(f"the run was cut short: {error!r}")
    for target in targets:
        if not target.process.running():
            breaches.append(f"{target.name} was not running at the end")
            target.process.start()
    say(f"healed after {len(outcomes)} faults; draining")
    return [*breaches, *report_stalls(chosen, outcomes)], (began, ended)


def report_stalls(kinds, outcomes):
    """Print the table, and yield its breaches."""
    print(f"{'fault':<46}{'times':>6}{'longest stall':>15}{'failed publishes':>18}")
    for kind in sorted(kinds):
        own = [each for each in outcomes if each.kind == kind]
        longest = max((each.stall for each in own), default=0)
        stall = f"{longest:.1f} s" if own else "not run"
        print(f"{kind:<46}{len(own):>6}{stall:>15}{sum(e.failed_publishes for e in own):>18}")
        if longest > LIMIT_SECONDS:
            yield f"{kind}: work stalled for {stall} after its cause had ended"


def judge(site, load, workflows, scenes, times):
    """Return the breaches, and the rate in words."""
    breaches, figures = [], load.counts.copy()
    try:
        site.drain(_DRAIN_SECONDS)
    except AssertionError as error:
        breaches.append(f"{error}: {site.admin.status()}")
    say("auditing")
    leases = read_leases(site.folder)
    by_item = dict(grouped(leases, lambda lease: lease.item))
    reports = Reports(site.admin)
    completed = completed_items(by_item, reports.state_of)
    moved = sorted(load.moved)
    tags = [scene.name for scene in scenes.played if scene.certain]
    tags = Random(0).sample(tags, min(len(tags), _TAGS_SEARCHED))
    # A scene with a failed publish is ended once more after the run.
    again = {x.account for x in scenes.played if x.kind == "erase" and not x.certain}
    # Each is a generator, so one that fails does not take the others' verdicts with it.
    audits = {
        "items and order": audit(load.sent, load.acknowledged, by_item, reports.state_of),
        "limits and totals": audit_limits(leases, figures),
        "workflows": audit_workflows(
            workflows.runs, read_steps(site.folder), leases, reports.result_of
        ),
        "scenes": audit_scenes(scenes.played, by_item, reports),
        "usage": audit_usage(reports.usage, leases, completed, reports.dead, again),
        "search": audit_search(reports, moved[:_ACCOUNTS_SEARCHED], tags, completed),
        "the installation": audit_installation(site),
    }
    for name, found in audits.items():
        own = []
        try:
            own.extend(found)
        except Exception as error:
            traceback.print_exc()
            own.append(f"the audit of {name} was cut short: {error!r}")
        say(f"  {name}: {f'{len(own)} breaches' if own else 'ok'}")
        for breach in own[:_BREACHES_SHOWN]:
            print(f"    {breach[:_BREACH_CHARACTERS]}")
        breaches += own
    for account in moved:
        with suppress(NotFound):
            figures["moves made"] += site.admin.account(account).epoch - 1
    counts = dict(figures) | {
        "items acknowledged": len(load.acknowledged),
        "accounts": len({account for account, _, _ in by_item}),
        "workflows": len(workflows.runs),
        "scenes judged": sum(scene.certain for scene in scenes.played),
        "scenes left out after a failed publish": sum(not x.certain for x in scenes.played),
        "ticks": sum(function == "tick" for _, function, _ in by_item),
        "leases": len(leases),
        "leases cut": sum(not lease.accepted for lease in leases),
        "dead letters": len(reports.dead),
    }
    say(", ".join(f"{name}: {number:,}" for name, number in counts.items()))
    began, ended = times
    published = sum(at <= ended for at in load.acknowledged.values())
    published += sum(item not in load.sent for item in by_item)
    done = sum(by_item[item][-1].ending_at <= ended for item in completed)
    rates = [f"{number / (ended - began):,.0f}" for number in (published, done)]
    return breaches, f"{rates[0]} items a second were added and {rates[1]} completed during faults"


def audit_installation(site):
    yield from (f"rejected: {each}" for each in site.admin.rejected().rejected)
    yield from (f"left after its unschedule: {each}" for each in site.admin.schedules().schedules)
    if not (report := site.report("check", status=None, timeout=_DRAIN_SECONDS))["ok"]:
        yield f"`fairlane check` failed: {report}"


def run(folder, options):
    with ExitStack() as stack:
        site, targets = install(
            folder, stack, production=options.production, embedded=options.embedded_databases
        )
        producer = stack.enter_context(Producer(site.config))
        load = Load(producer, list(site.config.shards()), options.rate)
        workflows, scenes = Workflows(load, ACCOUNTS), Scenes(load)
        suffered, times = suffer(site, targets, load, workflows, scenes, options)
        for breach in suffered:
            print(breach)
        found, rate = judge(site, load, workflows, scenes, times)
        return suffered + found, rate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of faults (default 10)")
    parser.add_argument(
        "--seed",
        type=int,
        default=secrets.randbelow(10**6),
        help="of the load and the faults; timing still varies",
    )
    parser.add_argument(
        "--rate", type=int, help="new items a second (default 1,000, or 40 with --production)"
    )
    parser.add_argument(
        "--production",
        action="store_true",
        help="replicated servers with TLS, a network namespace for each process, and partitions",
    )
    parser.add_argument(
        "--only", type=re.compile, default="", help="a pattern for the kinds of fault to use"
    )
    parser.add_argument(
        "--embedded-databases", action="store_true", help="LMDB in place of FoundationDB"
    )
    options = parser.parse_args()
    if options.rate is None:
        options.rate = 40 if options.production else 1000
    if not (0 < options.minutes <= 600 and 0 < options.rate <= 10_000):
        parser.error("--minutes must be above 0 and at most 600, and --rate from 1 to 10,000")
    if options.production:
        try:
            classpath()  # while Maven can still be reached
            isolate_this_process()
        except Missing as reason:
            sys.exit(f"--production cannot run here: {reason}")
    gc.set_threshold(100_000)  # the record of the run is large, and has no cycles
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="fairlane-chaos-"))
    say(f"seed {options.seed}; logs and histories stay in {folder} unless the run passes")
    try:
        breaches, rate = run(folder, options)
    except Missing as reason:
        shutil.rmtree(folder)
        sys.exit(f"A server is missing: {reason}\n--embedded-databases needs no FoundationDB.")
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"FAILED with seed {options.seed}, before a full audit: {error!r}; see {folder}")
    say(f"asked for {options.rate:,} a second; {rate}")
    if breaches:
        (folder / "breaches").write_text("\n".join(breaches) + "\n")
        sys.exit(f"FAILED with seed {options.seed}: {len(breaches)} breaches in {folder}/breaches")
    shutil.rmtree(folder)
    say("PASSED: each promise that it judges held, no long stall, a clean check")


if __name__ == "__main__":
    main()

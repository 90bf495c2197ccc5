"""python -m benchmarks [PART...]"""

import json
import os
import platform
import signal
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import click

from benchmarks import (
    backlogs,
    defaults,
    executors,
    fairness,
    groups,
    idle,
    interfaces,
    latency,
    migration,
    moves,
    neighbours,
    outbox,
    overtaking,
    purge,
    rates,
    scale,
    schedules,
    search,
    soak,
    waiters,
    workflows,
)
from benchmarks.bench import BACKENDS, QUEUES, Bench
from benchmarks.ours import CONCURRENCY
from benchmarks.report import lines
from benchmarks.servers import Servers
from benchmarks.targets import Row, markdown, whole_table
from fairlane import FairlaneError

# These take turns on one session of each queue. New accounts come last, since they stay.
_SHARING = {
    "latency": latency.run,
    "long-tail": rates.run_long_tail,
    "keys": rates.run_keys,
    "new-accounts": rates.run_new_accounts,
}
PARTS = _SHARING | {
    "memory": backlogs.run_memory,
    "cold-start": backlogs.run_cold_start,
    "search": search.run,
    "search-cost": search.run_cost,
    "idle": idle.run,
    "outbox": outbox.run,
    "purge": purge.run,
    "move": moves.run,
    "group-memory": groups.run_memory,
    "ordered": groups.run_ordered,
    "overtaking": overtaking.run,
    "schedules": schedules.run,
    "waiters": waiters.run,
    "workflows": workflows.run,
    "sleeping": workflows.run_sleeping,
    "soak": soak.run,
    "migration": migration.run,
    "fairness": fairness.run,
    "neighbours": neighbours.run,
    "scale": scale.run,
    "default-delay": defaults.run_delay,
    "isolated": executors.run_isolated,
    "interfaces": interfaces.run,
}
GROUPS = {
    "targets": [
        "latency",
        "long-tail",
        "cold-start",
        "memory",
        "search",
        "search-cost",
        "workflows",
        "sleeping",
        "move",
    ],
    "rates": ["latency", "long-tail"],
    "backlogs": ["cold-start", "memory"],  # nearly all their time goes to storing items
}


def _names(option, known, meaning, default=None):
    def split(context, parameter, text):
        names = text.split(",") if text else []
        return [click.Choice(list(known)).convert(name, parameter, context) for name in names]

    text = f"{meaning}: {', '.join(known)}."
    return click.option(option, callback=split, default=default, metavar="A,B", help=text)


def _file(option, meaning):
    def in_a_folder(context, parameter, path):
        if path and not path.parent.is_dir():
            raise click.BadParameter(f"there is no folder {path.parent}")
        return path

    return click.option(option, type=Path, callback=in_a_folder, metavar="FILE", help=meaning)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *PARTS]))
@_names("--backend", BACKENDS, "Fairlane's forms, by default both", ",".join(BACKENDS))
@_names("--only", QUEUES, "Only these queues, whatever --backend says")
@_names(
    "--cases",
    [*rates.CASES, *scale.CASES, *neighbours.CASES, *interfaces.CASES],
    "Only these cases of a part",
)
@click.option("--runs", type=click.IntRange(1), help="Of each case: 5, or 1 of a long part.")
@click.option(
    "--size", type=click.FloatRange(0.001, 5), default=1.0, help="Scales counts and waits."
)
@click.option("--items", type=click.IntRange(100), help="In a timed run, whatever --size says.")
@click.option(
    "--concurrency",
    type=click.IntRange(1, CONCURRENCY),
    default=CONCURRENCY,
    help="Of each Fairlane executor.",
)
@click.option("--children", type=click.IntRange(1, 256), help="Of `isolated`; by default 10.")
@click.option("--minutes", type=click.FloatRange(0.5), default=8.0, help="Of a soak; by default 8.")
@click.option("--config", type=Path, metavar="FILE", help="Use the servers of `make servers`.")
@_file("--chart", "Draw fairness as SVG.")
@_file("--json", "Add each part's figures to this file. The last table covers all that it holds.")
def main(names, config, **given):
    """Measure Fairlane beside other queues; by default, all that the targets table needs.

    A failed run exits with 1; a missed target does not.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options, names = SimpleNamespace(**given), names or ["targets"]
    chosen = dict.fromkeys(part for name in names for part in GROUPS.get(name, [name]))
    reports = _saved(options.json)
    python = platform.python_version()
    print(f"{os.cpu_count()} cores, {platform.platform()}, Python {python}\n", flush=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fairlane-bench-")))
        try:
            bench = stack.enter_context(closing(Bench(Servers(folder, stack, config), options)))
        except (FairlaneError, OSError) as error:
            raise click.UsageError(str(error)) from None
        if options.json or names[0] in GROUPS:
            stack.callback(_print_table, reports)  # after Ctrl-C too
        for name in chosen:
            reports.append(_run(bench, name))
            if options.json:
                options.json.write_text(json.dumps(reports, indent=1), encoding="utf-8")
    raise SystemExit(bench.failed)


def _saved(path):
    try:
        return json.loads(path.read_bytes()) if path and path.exists() else []
    except (OSError, ValueError) as error:
        raise click.UsageError(f"cannot read {path}: {error}") from None


def _run(bench, name):
    """Run one part and print its figures at once."""
    began, bench.targets, bench.notes = time.monotonic(), [], []
    if name not in _SHARING:
        bench.close()
    figures = bench.attempt(name, partial(PARTS[name], bench)) or {}
    print(f"## {name}, in {time.monotonic() - began:.0f} s\n")
    targets = [*markdown(bench.targets), ""] if bench.targets else []
    notes = [f"note: {note}\n" for note in bench.notes]
    print("\n".join([*lines(figures), *targets, *notes]), flush=True)
    return {
        "part": name,
        "options": {each: getattr(bench.options, each) for each in ("size", "items", "runs")},
        "figures": figures,
        "targets": [row._asdict() for row in bench.targets],
        "notes": bench.notes,
    }


def _print_table(reports):
    rows = [Row(**row) for report in reports for row in report["targets"]]
    print("\n".join(["## targets\n", *markdown(whole_table(rows))]), flush=True)
    usual = {"size": 1, "items": None, "runs": None}
    for report in reports:
        changed = [f"--{k} {v}" for k, v in report["options"].items() if v != usual[k]]
        if changed:
            print(f"\nnote: {report['part']} ran with {' '.join(changed)}", flush=True)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")

"""The commands that run until they are stopped, and the demo."""

import gc
import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import click

from fairlane._cli import options
from fairlane.runtime.addresses import Address, service_url
from fairlane.runtime.config import load_config
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import InvalidInput, unknown_name

_listen = options.address("--listen", "By default, the address in `server.url`.")
_metrics = options.address("--metrics", "Serve /metrics and /healthz here.")
_runner = click.option(
    "--runner", type=click.Choice(["faust", "direct"]), help="By default faust, on Kafka."
)


_GC_ALLOCATIONS = 50_000
_EXECUTOR_GC_ALLOCATIONS = 5_000  # fewer, since a handler's garbage may hold much memory

# A small transaction regains the GIL after each read, by default up to 5 ms behind a large one.
_SWITCH_SECONDS = 0.0005

# A FoundationDB watch that fires before its commit is on disk asks again, by default 10 ms later.
# And a transaction waits for others to share its read version, which few of ours could.
# A knob holds for the whole process, so the library leaves it alone in users' programs.
_FDB_KNOB = os.pathsep.join(["future_version_retry_delay=0.0005", "grv_batch_timeout=0"])


def _until_signal(process: AbstractContextManager[Supervisor]) -> None:
    def stop(*_: object) -> None:
        # Supervisors may send SIGTERM twice; only a second Ctrl-C cuts the orderly end short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    os.environ.setdefault("FDB_NETWORK_OPTION_KNOB", _FDB_KNOB)
    with suppress(KeyboardInterrupt), process as supervisor:
        # What has been loaded by now stays, and a batch's short-lived objects need no collector.
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATIONS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        supervisor.halted.wait()


@click.command()
@options.config
@options.as_json
def demo(config: Path | None, as_json: bool) -> None:
    """Run a noisy account beside quiet ones, and show their waits."""
    from fairlane._demo import run_demo

    run_demo(config, as_json)


@click.command()
@_listen
@_runner
@options.service
def dev(config: Path | None, listen: Address | None, runner: str | None) -> None:
    """Run every service in one process."""
    from fairlane._services import running_dev

    _until_signal(running_dev(config, runner=runner, listen=listen))


@click.command()
@click.option("--database", "databases", multiple=True, help="Only this one; may be repeated.")
@_runner
@_metrics
@options.service
def process(
    config: Path | None, databases: tuple[str, ...], runner: str | None, metrics: Address | None
) -> None:
    """Apply the log's events to the databases."""
    from fairlane._services import running

    loaded = load_config(config)
    _until_signal(
        running(loaded, databases=databases or loaded.databases, runner=runner, metrics=metrics)
    )


@click.command()
@click.option("--role", multiple=True, metavar="dequeue,metadata,admin", help="By default, all.")
@_listen
@click.option("--shard", "shards", multiple=True, help="Own only this one; may be repeated.")
@click.option(
    "--advertise",
    type=options.Parsed(service_url),
    metavar="URL",
    help="Where other services reach this one. By default, its own address.",
)
@options.service
def serve(
    config: Path | None,
    role: tuple[str, ...],
    listen: Address | None,
    shards: tuple[str, ...],
    advertise: str | None,
) -> None:
    """Run the HTTP services."""
    from fairlane._services import ROLES, running

    roles = [name.strip() for names in role for name in names.split(",")]
    for name in roles:
        if name not in ROLES:
            raise InvalidInput(unknown_name("role", name, ROLES))
    _until_signal(
        running(
            load_config(config),
            roles=roles or ROLES,
            listen=listen,
            shards=shards,
            advertise=advertise,
        )
    )


@click.command()
@click.argument("target", metavar="MODULE:NAME")
@click.option("--env", "envs", multiple=True, help="Lease only from this one; may be repeated.")
@click.option("--shard", "shards", multiple=True, help="Lease only from this one; may be repeated.")
@click.option(
    "--processes",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Run this many executors, and restart any that ends. Their metrics ports count up.",
)
@click.option("--reload", is_flag=True, help="Restart when a Python file in this folder changes.")
@_metrics
@options.service
def work(
    config: Path | None,
    target: str,
    envs: tuple[str, ...],
    shards: tuple[str, ...],
    processes: int | None,
    reload: bool,
    metrics: Address | None,
) -> None:
    """Run the Executor called NAME in MODULE."""
    from fairlane._work import load_executor, run_processes, serving_metrics, stop_with_parent

    if config is not None:  # so that a Producer in the module finds it too
        os.environ["FAIRLANE_CONFIG"] = str(config.absolute())
    gc.set_threshold(_EXECUTOR_GC_ALLOCATIONS)  # first, so that the module may set its own
    if not reload:  # with it, a module that does not load is only waiting to be put right
        executor = load_executor(target)
        executor._override(config=config, envs=envs, shards=shards)
        if processes:
            executor._check()  # or each child would fail for it, again and again
    if processes or reload:
        given = click.get_current_context().params
        line = [sys.executable, "-m", "fairlane", "work", target]
        line += [f"--log-format={given['log_format']}", f"--log-level={given['log_level']}"]
        line += [*(f"--env={each}" for each in envs), *(f"--shard={each}" for each in shards)]
        line += [f"--config={config}"] if config else []
        lines = [line] * (processes or 1)
        if metrics:
            addresses = (Address(metrics.host, metrics.port + n) for n in range(len(lines)))
            lines = [[*line, f"--metrics={Address.parse(str(each))}"] for each in addresses]
        raise SystemExit(run_processes(lines, reload))
    stop_with_parent(executor)
    with serving_metrics(executor, metrics) if metrics else nullcontext():
        executor.run()

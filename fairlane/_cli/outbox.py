"""The command that relays an application's PostgreSQL outbox."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import click

from fairlane._cli import options
from fairlane._cli.services import _until_signal
from fairlane.ingest.outbox_table import DEFAULT_TABLE, OutboxTable
from fairlane.ingest.publisher import Publisher
from fairlane.runtime.config import load_config
from fairlane.runtime.retries import repeat
from fairlane.runtime.supervisor import Supervisor
from fairlane.schemas.errors import ConfigError


@click.command()
@click.argument("database_url", envvar="DATABASE_URL")
@click.option("--table", default=DEFAULT_TABLE, show_default=True, help="Created if it is missing.")
@options.service
def outbox(config: Path | None, database_url: str, table: str) -> None:
    """Publish what an application commits to its PostgreSQL outbox."""
    _until_signal(_relaying(config, database_url, OutboxTable(table)))


@contextmanager
def _relaying(config: Path | None, url: str, table: OutboxTable) -> Iterator[Supervisor]:
    try:
        from fairlane.ingest.outbox_relay import OutboxRelay
    except ImportError as error:
        raise ConfigError(f"{error}; install Fairlane with its `outbox` extra") from None
    supervisor = Supervisor()
    with (
        closing(Publisher.open(load_config(config))) as publisher,
        closing(OutboxRelay(url, table, publisher)) as relay,
    ):
        supervisor.start("outbox", partial(repeat, "outbox", relay.step, supervisor.halted))
        try:
            yield supervisor
        finally:
            supervisor.finish()

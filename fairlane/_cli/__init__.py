"""The `fairlane` command. Each command imports what it needs when it runs, to start quickly."""

from typing import Any

import click

from fairlane._cli import (
    changes,
    clean_up,
    inspection,
    outbox,
    publishing,
    recovery,
    schedules,
    search,
    services,
    settings,
)
from fairlane.runtime.logs import printable
from fairlane.schemas.errors import FairlaneError, InvalidInput


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            error.message = printable(error.message)
            raise
        except FairlaneError as error:
            failure = click.ClickException(printable(str(error)))
            failure.exit_code = 2 if isinstance(error, InvalidInput) else 1
            raise failure from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="fairlane")
def main() -> None:
    """A fair, multi-tenant, durable job queue. Try `fairlane demo`."""


for module in (
    services,
    outbox,
    publishing,
    inspection,
    settings,
    changes,
    schedules,
    search,
    clean_up,
    recovery,
):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            main.add_command(command)

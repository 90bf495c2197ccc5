"""An operator's own connections to the log and the databases, opened when first needed."""

from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from fairlane._operations import Operations
from fairlane.schemas.config import Config
from fairlane.schemas.errors import Refused, Unavailable

if TYPE_CHECKING:
    from fairlane.processors.backend import Backend


class Servers:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._owned = ExitStack()

    @cached_property
    def backend(self) -> "Backend":
        from fairlane.dequeue.commands import apply_arrivals
        from fairlane.processors.backend import open_backend

        backend = self._owned.enter_context(open_backend(self._config))
        backend.apply_arrivals = partial(apply_arrivals, backend)
        return backend

    @cached_property
    def prepared(self) -> "Backend":
        """The backend, after the `init` that an embedded log never needs from its user."""
        from fairlane.processors.prepare import prepare

        if self._config.log.path is not None:
            with suppress(Refused, Unavailable):  # such a database says so itself when it is used
                prepare(self.backend)
        return self.backend

    @cached_property
    def operations(self) -> Operations:
        return Operations(self.prepared, with_executors=True)

    def close(self) -> None:
        self._owned.close()

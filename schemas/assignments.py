"""What producers ask the metadata service: where accounts live, and which are full."""

from typing import Annotated

from msgspec import Meta, Struct

from fairlane.schemas.fields import Name
from fairlane.schemas.flows import FullMailbox
from fairlane.schemas.limits import MAX_REQUEST_EVENTS
from fairlane.schemas.routes import Assignment


class AccountQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """`tier` counts only if the account is new."""

    account: Name
    tier: Name | None = None  # where it goes if it is new


class AssignmentsRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """The accounts that are new get assigned."""

    accounts: Annotated[list[AccountQuery], Meta(max_length=MAX_REQUEST_EVENTS)]  # those to look up


class AssignmentsReply(Struct, frozen=True):
    """In the order of the request."""

    assignments: list[Assignment]  # each account's place


class FullAccountsReply(Struct, frozen=True, omit_defaults=True):
    """The accounts that have reached their `max_queued`, each with that limit."""

    accounts: dict[str, int]  # by account, its `max_queued`
    mailboxes: list[FullMailbox] = []  # the workflows' runs that take no more signals

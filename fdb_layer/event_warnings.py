"""Warnings about events that are valid, but probably do not do what their sender meant."""

import logging
from collections.abc import Iterable, Mapping

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.database import UnitOfWork
from fairlane.fdb_layer.homes import Residence
from fairlane.schemas.defaults import wildcard_warning
from fairlane.schemas.events import Enqueue
from fairlane.schemas.stamps import Stamped
from fairlane.schemas.topology import tier_of

logger = logging.getLogger(__name__)


def warn_of(unit: UnitOfWork, events: Iterable[Stamped], shards: Mapping[str, str]) -> None:
    """For accounts that live here. A wrong tier is logged once, and kept for `explain`."""
    asked: dict[str, str] = {}
    for each in events:
        event = each.event
        if type(event) is Enqueue and event.tier is None:
            continue
        if warning := wildcard_warning(event):
            logger.warning("%s", warning)
        tier = getattr(event, "tier", None)
        if tier is not None and tier != tier_of(shards[event.account]):
            asked[event.account] = tier
    unit.load_accounts(map(layout.account_id, asked))
    for name, tier in asked.items():
        account = unit.account(layout.account_id(name))
        if account.fields.get(layout.ASKED_TIER) != tier.encode():
            account.fields[layout.ASKED_TIER] = tier.encode()
            unit.tx.set(account.prefix + layout.ASKED_TIER, tier.encode())
            logger.warning("%s", tier_note(account))


def tier_note(account: Residence) -> str | None:
    """Words for a user, if an event has named a tier that the account is not on."""
    home = account.known_home
    asked, tier = account.fields.get(layout.ASKED_TIER, b"").decode(), tier_of(home.at.shard)
    if asked in ("", tier):
        return None
    return (
        f"An event named tier `{asked}`, but account `{home.account}` is on `{tier}`. "
        "`tier` places only a new account; to change it, use `fairlane move`."
    )

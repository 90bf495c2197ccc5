"""The answer to a result or a renewal whose lease has already ended."""

from collections.abc import Sequence

from fairlane.dequeue.scheduler.items import current_copies
from fairlane.dequeue.scheduler.state import State
from fairlane.dequeue.scheduler.tokens import MOVED, Settlement
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.receipts import kept_receipts
from fairlane.schemas.erasures import base_after
from fairlane.schemas.leases import ABANDON, LOST, OK, RETRY, ResultStatus

# A receipt is a grant's id and one letter: this for a forced cancel, else its outcome's first.
FORCED_LETTER = b"!"


def answer_late(state: State, settlements: Sequence[Settlement]) -> list[ResultStatus]:
    """`ok` for a repeat of the result that was taken. Any other's lease is lost or has moved."""
    hopes = [
        (identity + grant + FORCED_LETTER, ABANDON)
        if result is None or result.outcome == "extend"
        else (identity + grant + result.outcome[0].encode(), OK)
        for identity, grant, result in settlements
    ]
    copies = current_copies(state, [each.identity for each in settlements])
    known = {identity + copy.record.receipt for identity, copy in copies.items()}
    known |= kept_receipts(state.tx, state.now_ms, [x for x, _ in hopes if x not in known])
    state.load_accounts(each.identity[: layout.ACCOUNT_BYTES] for each in settlements)
    return [status if x in known else _not_here(state, x, status) for x, status in hopes]


def _not_here(state: State, receipt: bytes, hope: ResultStatus) -> ResultStatus:
    account = state.accounts[receipt[: layout.ACCOUNT_BYTES]]
    home = account.home
    if home is None or home.at.epoch < base_after(account.erased):
        return LOST
    if home.departed:
        return ResultStatus(MOVED, error=home.at.database)
    if home.state == "replaying" and hope is OK:  # its receipt may be further on in the log
        return RETRY
    # News of the move's last batch may have overtaken its first.
    awaited = home.state in ("incoming", "catching_up") and account.leases_awaited is not False
    return RETRY if awaited else LOST

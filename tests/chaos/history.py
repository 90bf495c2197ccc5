"""What the executors wrote down, gathered by lease."""

from dataclasses import dataclass
from sys import intern

import msgspec

_NO_END = ("extend", "step")


@dataclass(slots=True)
class Lease:
    token: str
    account: str
    function: str
    id: str
    key: str | None
    attempt: int
    granted_at: float  # by the service's clock, read before the grant was committed
    expires_at: float  # the latest that the service has stated
    received_at: float
    outcome: str | None = None  # the result that was sent to end it
    delay: float | None = None
    ending_at: float = float("inf")  # when that was first sent
    accepted: bool = False
    proven_until: float = 0  # it was still the holder when this result or renewal was sent
    asked_to_stop: bool = False  # a renewal was granted, with word of a cancel

    @property
    def item(self):
        return self.account, self.function, self.id

    @property
    def last_live_at(self):
        """It had not ended before this. A result that is sent again may be answered long after."""
        return self.ending_at if self.accepted else max(self.granted_at, self.proven_until)

    def held(self, revocable):
        """When it was live for certain. A handler that goes on after that does not count."""
        promised = 0 if revocable else self.expires_at
        return self.received_at, min(self.ending_at, max(self.proven_until, promised))


def read_leases(folder):
    leases = {}
    for path in sorted(folder.glob("*.history")):
        for line in path.read_bytes().split(b"\n")[:-1]:
            what, at, rows = msgspec.json.decode(line)
            for token, *rest in rows:
                if what == "leased":
                    assert token not in leases, f"the token {token} was given out twice"
                    leases[token] = Lease(token, intern(rest[0]), intern(rest[1]), *rest[2:], at)
                else:
                    (_sent if what == "sent" else _accepted)(leases[token], at, *rest)
    return sorted(leases.values(), key=lambda lease: lease.received_at)


def _sent(lease, at, outcome, delay):
    if outcome not in _NO_END and lease.outcome is None:
        lease.outcome, lease.delay, lease.ending_at = outcome, delay, at


def _accepted(lease, _, outcome, sent_at, expires_at, cancelled):
    lease.asked_to_stop |= bool(cancelled) and outcome == "extend"
    lease.accepted |= outcome not in _NO_END
    lease.proven_until = max(lease.proven_until, sent_at)
    lease.expires_at = max(lease.expires_at, expires_at or 0)

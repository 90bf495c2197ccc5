"""What workflows keep in records, so that it moves, replays and is erased as any record is.

A run's journal is in the run's own record. A signal, a full page of text and a wait for children
are each a marker in the run's function, and a child's record names its parent.

Fields are stored by position: add new ones at the end, with a default.
"""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

# A step rewrites at most this much, however long its run's journal is.
PAGE_BYTES = 4_000


class Text(Struct, frozen=True, array_like=True, order=True, gc=False):
    """Bytes that only grow. Each full page is a marker of its own, and `tail` is the rest."""

    stamp: bytes  # of the run or the signal, which names its pages
    size: int = 0
    tail: bytes = b""

    @property
    def pages(self) -> int:
        return self.size // PAGE_BYTES

    def page_id(self, number: int) -> str:
        return f"\0page {self.stamp.hex()} {number}"

    def extended(self, more: bytes) -> tuple["Text", dict[str, bytes]]:
        """Also the pages that have become full, by their ids."""
        rest = self.tail + more
        full = len(rest) // PAGE_BYTES
        pages = {
            self.page_id(self.pages + number): rest[number * PAGE_BYTES :][:PAGE_BYTES]
            for number in range(full)
        }
        return Text(self.stamp, self.size + len(more), rest[full * PAGE_BYTES :]), pages


class Page(Struct, frozen=True, array_like=True, order=True, gc=False):
    written_ms: int  # a lost database may have logged a page, and not the journal that it was for
    text: bytes


class Journal(Struct, frozen=True, array_like=True, order=True, gc=False):
    """A line of JSON for each change of a step. Of two, the greater is the later."""

    text: Text
    steps: int = 0
    children: int = 0


class Parked(Struct, frozen=True, array_like=True, order=True, gc=False):
    """What a run waits for. It holds for one revision of its item."""

    stamp: bytes
    revision: int
    kind: str  # of the step that `explain` names
    step: str
    signals: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()
    more: bool = False  # it waits for more than those, so any signal or group wakes it
    until_ms: int = 0  # when the named step's wait ends; another step may make it due sooner


class Letter(Struct, frozen=True, array_like=True, gc=False):
    """A signal in a mailbox."""

    name: str
    data: Text  # empty once it has been received
    until_ms: int  # a repeat that was sent by then adds nothing
    received_by: bytes = b""  # that run's stamp


class FullMailbox(Struct, frozen=True):
    """A run that is sent no more signals until it has received one."""

    account: str  # the run's
    env: str  # its environment
    function: str  # its workflow
    id: str  # its id
    limit: int  # how many signals wait for it


# What producers refuse, each with its limit: an account's name, or a run's four names.
Full = Mapping[str | tuple[str, str, str, str], int]


def full_of(accounts: Mapping[str, int], mailboxes: list[FullMailbox]) -> Full:
    runs = (((x.account, x.env, x.function, x.id), x.limit) for x in mailboxes)
    return dict([*accounts.items(), *runs])


class Brood(Struct, frozen=True, array_like=True, order=True, gc=False):
    """The children of one step. Their ids are `prefix`, a slash and their index."""

    prefix: str
    function: str
    size: int


class Parent(Struct, frozen=True, array_like=True, order=True, gc=False):
    """The run that a record belongs to, which is in the same account and environment."""

    stamp: bytes  # empty for a signal, which may come before its run
    function: str
    id: str
    step: str = ""


class Flow(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    journal: Journal | None = None
    parked: Parked | None = None
    parent: Parent | None = None
    until_ms: int = 0  # a marker stays until then, and after that for as long as its parent does
    page: Page | None = None
    letter: Letter | None = None
    brood: Brood | None = None
    # Each of these holds for the item that the identity had at that time.
    purged_ms: int = 0  # when it, or a run above it, was purged
    disowned_ms: int = 0  # when a run above it was cancelled or purged


NO_FLOW = Flow()

_LATEST_WINS = tuple(name for name in Flow.__struct_fields__ if name != "letter")


def merged_flows(ours: Flow, theirs: Flow) -> Flow:
    latest = {
        name: max(value, getattr(ours, name) or value)
        for name in _LATEST_WINS
        if (value := getattr(theirs, name))
    }
    letter = ours.letter or theirs.letter
    if ours.letter and theirs.letter:
        letter = _merged_letters(ours.letter, theirs.letter)
    return replace(ours, letter=letter, **latest)


def _merged_letters(*both: Letter) -> Letter:
    """A repeat adds nothing within the window. After it, only a run that has not had it gets it."""
    first, last = sorted(both, key=lambda each: (each.data.stamp, each.data.size))
    if first.data.stamp == last.data.stamp:
        first = replace(first, until_ms=max(first.until_ms, last.until_ms))
    again = int.from_bytes(last.data.stamp[:6]) > first.until_ms
    return replace(last if again else first, received_by=max(each.received_by for each in both))

"""What workflows keep in records, so that it moves, replays and is erased as any record is.

A run's journal is in the run's own record. A signal, a full page of text and a wait for children
are each a marker in the run's function, and a child's record names its parent.

Fields are stored by position: add new ones at the end, with a default.
"""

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


class Letter(Struct, frozen=True, array_like=True, gc=False):
    """A signal in a mailbox."""

    name: str
    data: Text  # empty once it has been received
    until_ms: int  # it is for a run that was enqueued by then
    received_by: bytes = b""  # that run's stamp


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


NO_FLOW = Flow()


def merged_flows(ours: Flow, theirs: Flow) -> Flow:
    latest = {
        name: max(value, getattr(ours, name) or value)
        for name in ("journal", "parked", "parent", "until_ms", "page", "brood")
        if (value := getattr(theirs, name))
    }
    letter = ours.letter or theirs.letter
    if ours.letter and theirs.letter:
        letter = _merged_letters(ours.letter, theirs.letter)
    return replace(ours, letter=letter, **latest)


def _merged_letters(*both: Letter) -> Letter:
    """A repeat adds nothing within the window. After it, only a run that has not had it gets it."""
    first, last = sorted(both, key=lambda each: (each.data.stamp, each.data.size))
    again = int.from_bytes(last.data.stamp[:6]) > first.until_ms
    return replace(last if again else first, received_by=max(each.received_by for each in both))

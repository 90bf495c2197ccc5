"""What the title of a CSV column stands for: an event's field, or a member of its `data`."""

import re
from collections import Counter
from difflib import SequenceMatcher
from typing import NamedTuple, get_args

from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.events import Enqueue, Event

# No one cell holds these fields. A column `group` is the user's own, and goes into `data`.
_OWN = {"group", "tags"}
ENQUEUE_FIELDS = {"type", *Enqueue.__struct_fields__} - _OWN
FIELDS = ENQUEUE_FIELDS.union(*(kind.__struct_fields__ for kind in get_args(Event))) - _OWN
TYPES = [kind.__struct_config__.tag for kind in get_args(Event)]

TAG = re.compile(r"tags\.\d+")  # one tag to a cell, since a tag may hold any separator

_DATA_PREFIX = "data."
# As close to a field's name as a slip is, but more likely meant as they stand.
_ORDINARY = re.compile(r"decay|delta|en|timer|.*\d")
# As in `Delay (s)` or `delay_minutes`. No cell may be read without the unit that its title gives.
_WITH_UNIT = re.compile(
    r"(delay|debounce|max_delay|start_within|priority)_?"
    r"(?:[(\[].*|(?:in_)?(?:ms|s|secs?|seconds|mins?|minutes|h|hours|days))"
)


class Column(NamedTuple):
    field: str  # empty for `data.NAME`, and for a column with no title
    member: str  # its name in `data`, if it goes there


def field_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def is_header(titles: list[str]) -> bool:
    """Even a misspelt one, so that the complaint is about its spelling."""
    names = {_missed_field(name) or name for name in map(field_name, titles)}
    return "account" in names and bool(names & {"function", "type"})


def read_columns(titles: list[str]) -> list[Column]:
    columns = [_column(title.strip()) for title in titles]
    fields = [each.field for each in columns]
    members = [each.member for each in columns if each.field not in ENQUEUE_FIELDS]
    for names in (fields, members):
        if (name := repeated(list(filter(None, names)))) is not None:
            raise InvalidInput(f"two columns are named {name[:60]!r}; rename or remove one")
    return columns


def repeated(names: list[str]) -> str | None:
    if len(set(names)) == len(names):
        return None
    return next(name for name, count in Counter(names).items() if count > 1)


def _column(title: str) -> Column:
    if title.lower().startswith(_DATA_PREFIX):
        if not (member := title[len(_DATA_PREFIX) :].lstrip()):
            raise InvalidInput("the column `data.` needs a name after its dot")
        return Column("", member)
    if field_name(title) == "tags":
        raise InvalidInput(
            f"the column {title!r} may be the items' tags or their data; put each tag in a column "
            f"of its own (`tags.1`, `tags.2`), or name it `data.{title}` to send it as data"
        )
    if missed := _missed_field(field_name(title)):
        raise InvalidInput(
            f"the column {title!r} looks like a misspelling of `{missed}`; "
            f"correct it, or name it `data.{title}` to send it as data"
        )
    return Column(field_name(title), title)


def _missed_field(name: str) -> str | None:
    """Only an enqueue's fields matter. The other events refuse every column that they lack."""
    if with_unit := _WITH_UNIT.fullmatch(name):
        return with_unit[1]
    if name in FIELDS or _ORDINARY.fullmatch(name):
        return None
    return next((field for field in sorted(ENQUEUE_FIELDS) if _is_slip(name, field)), None)


def _is_slip(name: str, field: str) -> bool:
    """Two letters swapped, or about one added, dropped or changed.

    Likeness alone would not do: `amount` is nearly as like `account` as `dealy` is like `delay`.
    """
    name, field = name.replace("_", ""), field.replace("_", "")
    if len(field) < 3 or abs(len(name) - len(field)) > 1:
        return False
    likeness = SequenceMatcher(None, name, field).ratio()
    if sorted(name) == sorted(field):
        return likeness > 0.65
    return name[0] == field[0] and likeness >= (0.8 if len(field) <= 5 else 0.85)

"""A typed value arrives equal to what was sent, or is refused by the name of its field."""

import asyncio
import dataclasses
import json
import re
from collections import defaultdict, deque
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from functools import cached_property
from math import inf, nan
from pathlib import Path
from random import Random
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PlainValidator, SecretStr
from typing_extensions import TypedDict

from fairlane import Admin, AsyncProducer, Executor, InvalidInput, Item, ItemFailed, Producer
from fairlane.executor.payloads import decoder_for
from fairlane.ingest.encoding import to_event
from fairlane.outbox import Outbox
from fairlane.testing import make_item

T = TypeVar("T")
NOON = datetime(2030, 1, 2, 12, 0, 0, 123456, UTC)
BERLIN = ZoneInfo("Europe/Berlin")

Color = Enum("Color", {"RED": "red"})
Level = IntEnum("Level", "LOW")
Word = StrEnum("Word", "yes")
Access = Flag("Access", "READ WRITE")


@dataclass
class Animal:
    name: str


@dataclass
class Dog(Animal):
    tricks: int = 0


class Pet(BaseModel):
    name: str


class Cat(Pet):
    lives: int = 9


class Twin(BaseModel):
    name: str


class Circle(msgspec.Struct, tag=True, rename="camel", omit_defaults=True):
    line_width: int = 1
    note: str | msgspec.UnsetType = msgspec.UNSET


class Square(msgspec.Struct, tag=True):
    side: int


class Row(msgspec.Struct, array_like=True, frozen=True):
    n: int


class Point(NamedTuple):
    x: int
    odd: Any = None


class Fields(TypedDict):
    at: datetime


@dataclass
class Late:
    odd: int = field(init=False, default=0)


@dataclass
class Doubling:
    odd: int

    def __post_init__(self):
        self.odd *= 2


@dataclass
class Lenient:
    """Its own `==` would overlook a change, and fails on anything but its like."""

    id: int
    odd: Any = None

    def __eq__(self, other):
        return self.id == other.id


@dataclass
class Blob:
    content: bytes


class Computed(BaseModel, extra="forbid"):
    n: int = Field(alias="N")

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.n

    @cached_property
    def cached(self):
        return object()


class Open(BaseModel, extra="allow"):
    _odd: int = 0


@pydantic.dataclasses.dataclass
class Checked:
    odd: int = Field(default=0, alias="other")


def changed(value, **attributes):
    for name, part in attributes.items():
        setattr(value, name, part)
    return value


def model(hint, value, options=..., name="odd"):
    return pydantic.create_model("Model", odd=(hint, options))(**{name: value})


def own(value):
    return type(value), value


# A field's type and a value, for any of the three libraries.
KEPT = [
    *map(own, [None, True, 2**200, -0.0, 1e308, "é\0😀", b"bytes", UUID(int=7), Decimal("1.10")]),
    *map(own, [NOON, NOON.replace(tzinfo=None), NOON.astimezone(BERLIN), date.max, time(1, 2, 3)]),
    *map(own, [timedelta(days=-1, microseconds=1), Color.RED, Level.LOW, Word.yes]),
    *map(own, [Dog("a", 1), Cat(name="a"), Computed(N=1), Open(more=[1]), Point(1), Blob(b"a")]),
    (float, 3),
    (str, Word.yes),
    (int | str, "1"),
    (Literal["a", 1], 1),
    (UUID | None, UUID(int=1)),
    (tuple[int, str], (1, "a")),
    (tuple[date, ...], (date.min,)),
    (set[int], {1, 2, 3}),
    (frozenset[UUID], frozenset([UUID(int=1)])),
    (dict[int, str], {1: "a"}),
    (dict[UUID, Color], {UUID(int=1): Color.RED}),
    (dict[str, int], defaultdict(int, a=1)),
    (Fields, {"at": NOON}),
    (Any, {"a": [1, 2.5, None, "b", -(2**70)]}),
]
# Each has a field called `odd` that would change, or is put in one.
CHANGED = [
    *((float | None, value) for value in (nan, inf, -inf)),
    *((Any, value) for value in (inf, b"a", (1,), {1}, UUID(int=1), NOON, Decimal(1), Color.RED)),
    *((Any, value) for value in (Dog("a"), Pet(name="a"), Square(1), timedelta(1), object())),
    *((dict, value) for value in ({1: "a", "1": "b"}, {1: "a"}, {"a": b"a"}, {"a": inf})),
    (dict[str, Any], {"a": [{"b": NOON}]}),
    (Animal, Dog("a", 1)),
    (Pet, Cat(name="a")),
    (str, "\ud800"),
    own(NOON.replace(tzinfo=timezone(timedelta(minutes=53, seconds=28)))),
    own(Doubling(1)),
    own(Lenient(1, (1,))),
    own(Point(1, NOON)),
    own(changed(Open(), _odd=1)),
    own(Open(odd=NOON)),
    own(model(SecretStr, "hunter2")),
    own(model(pydantic.SecretBytes, b"hunter2")),
    own(model(Annotated[SecretStr, Field(min_length=11)], "hunter2hunter2")),
    own(model(int, 1, Field(exclude=True))),
    own(model(int, 1, Field(0, exclude=True))),
    own(model(int, 1, Field(0, serialization_alias="other"))),
    own(model(int, 1, Field(0, validation_alias="other"), "other")),
    own(model(Annotated[int, AfterValidator(lambda n: n + 1)], 1)),
    own(model(Annotated[str, PlainSerializer(str.upper)], "a")),
    own(model(Annotated[int, PlainSerializer(lambda n: n / 0)], 1)),
    own(model(Pet | Twin, Twin(name="a"))),
    own(model(list[int] | tuple[int], (1,))),
    own(model(bytes, b"\xff")),
    own(changed(model(int, 1), odd="1")),
]
# Those that only some libraries take.
KEPT_WHOLE = [
    Circle(),
    Circle(2, "a"),
    Row(1),
    Blob(b"\xff"),
    changed(Late(), odd=1),
    make_dataclass("Shapes", [("all", list[Circle | Square])])([Square(1), Circle()]),
    make_dataclass("Private", [("_n", int)], frozen=True, slots=True)(1),
    model(Access, Access.READ | Access.WRITE),
    model(Path, "/a"),
    model(deque[int], [1]),
    model(pydantic.HttpUrl, "https://example.com/a"),
    model(pydantic.Json[list[int]], "[1]"),
    model(pydantic.SerializeAsAny[Pet], Pet(name="a")),
    model(Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value)], "a"),
    model(Annotated[str, AfterValidator(str.strip)], " a "),
    model(Annotated[int, PlainSerializer(str)], 1),
    pydantic.RootModel[list[date]]([date.min]),
    Checked(),
]
CHANGED_WHOLE = [
    Checked(other=1),
    model(Late, changed(Late(), odd=1)),
    *(
        make_dataclass("Wrong", [("odd", hint)])(value)
        for hint, value in [(int, "1"), (int, None), (list[int], (1,)), (Path, Path("a"))]
    ),
]


def in_dataclass(name, hint, value):
    return own(make_dataclass("Data", [("first", int), (name, hint)])(1, value))


def in_struct(name, hint, value):
    return own(msgspec.defstruct("Struct", [("first", int), (name, hint)])(1, value))


def in_model(name, hint, value):
    kind = pydantic.create_model("Model", first=(int, ...), **{name: (hint, ...)})
    return own(kind.model_construct(first=1, **{name: value}))


def in_list(name, hint, value):
    return list[hint], [value]


def in_dict(name, hint, value):
    return dict[str, hint], {name: value}


def in_tuple(name, hint, value):
    return tuple[Pet, hint], (Pet(name="a"), value)


CLASSES = [in_dataclass, in_struct, in_model]


def sent(value):
    return to_event({"account": "a", "function": "f", "data": value}).data


def received(kind, value):
    def handler(item: Item[kind]): ...

    return decoder_for(handler)(sent(value))


def nested(seed, kind, value):
    """Inside up to three more classes and plain containers."""
    random = Random(seed)
    for _ in range(random.randrange(4)):
        wrap = random.choice([*CLASSES, in_list, in_dict])
        if wrap is not in_model or not re.search("Struct|Square", repr(value)):  # it takes none
            kind, value = wrap("outer", kind, value)
    return kind, value


def assert_refused(value):
    with pytest.raises(InvalidInput, match=r"`data\S*\.odd") as refusal:
        sent(value)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("wrap", CLASSES)
def test_a_field_that_json_can_carry_arrives_equal(wrap):
    for seed, (hint, part) in enumerate(KEPT):
        kind, value = wrap("field", hint, part)
        for each in [(kind, value), nested(f"{wrap.__name__}{seed}", kind, value)]:
            assert received(*each) == each[1]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("wrap", CLASSES)
def test_a_field_that_would_change_is_refused_by_name(wrap):
    for seed, (hint, part) in enumerate(CHANGED):
        if wrap is in_model and isinstance(part, msgspec.Struct):
            continue
        kind, value = wrap("odd", hint, part)
        assert_refused(value)
        assert_refused(nested(f"{wrap.__name__}{seed}", kind, value)[1])


@pytest.mark.parametrize("wrap", [lambda _, *same: same, in_list, in_dict, in_tuple])
def test_each_librarys_own_features_alone_and_in_plain_containers(wrap):
    for value in KEPT_WHOLE:
        kind, value = wrap("key", *own(value))
        assert received(kind, value) == value
    for value in CHANGED_WHOLE:
        assert_refused(wrap("key", *own(value))[1])


def test_a_dataclass_in_a_union_with_a_model_is_read_as_it_was_written():
    values = [Blob(b"a"), Pet(name="a"), Square(1)]
    assert received(list[Pet | Blob | Square], values) == values


@dataclass
class Box(Generic[T]):
    items: list[T]
    odd: Any = None


class StructBox(msgspec.Struct, Generic[T]):
    items: list[T]
    odd: Any = None


class ModelBox(BaseModel, Generic[T]):
    items: list[T]
    odd: Any = None


@pytest.mark.parametrize("box", [Box, StructBox, ModelBox])
def test_a_generic_class_leaves_its_parameters_to_the_handler(box):
    for part in [Dog("a"), Pet(name="a"), NOON]:
        for make in (box, box[type(part)]):
            assert received(box[type(part)], make(items=[part])) == make(items=[part])
    assert_refused(box(items=[], odd=NOON))
    assert_refused(box(items=[model(SecretStr, "hunter2")]))
    assert_refused(in_dataclass("odd", box, box(items=[Dog("a")]))[1])


def test_a_time_in_the_hour_that_repeats_keeps_its_instant():
    # Python holds such a time unequal to every time of another zone.
    for fold in (0, 1):
        at = datetime(2030, 10, 27, 2, 30, tzinfo=BERLIN, fold=fold)
        assert received(datetime, at).isoformat() == at.isoformat()
        assert received(*in_model("at", datetime, at)).at.isoformat() == at.isoformat()


class Money:
    def __init__(self, cents):
        self.cents = cents


def test_a_class_with_no_equality_is_judged_by_its_state():
    def priced(write):
        read = PlainValidator(lambda given: given if isinstance(given, Money) else Money(given))
        return model(Annotated[Money, read, PlainSerializer(write)], Money(150))

    assert received(*own(priced(lambda money: money.cents))).odd.cents == 150
    assert_refused(priced(lambda money: money.cents // 100))
    loose = make_dataclass("Loose", [("n", int)], eq=False)
    assert dataclasses.astuple(received(loose, loose(1))) == (1,)


@pytest.mark.parametrize("hint", [Animal | Blob, "OnlyForMypy", InitVar[int]])
def test_a_class_that_no_handler_can_name_is_sent_as_a_dict_would_be(hint):
    kind = make_dataclass("Unreadable", [("odd", Any), ("other", hint, None)])
    assert json.loads(bytes(sent(kind([Animal("a"), Color.RED]))))["odd"] == [{"name": "a"}, "red"]
    for part in (b"a", {1: "a", "1": "b"}, nan, model(SecretStr, "hunter2")):
        assert_refused(kind(part))


def test_a_value_that_holds_itself_is_refused():
    loop = Lenient(1)
    loop.odd = [loop]
    assert_refused(loop)


def item(data):
    return {"function": "f", "data": data}


WAYS_IN = {
    "enqueue": lambda data: Producer().enqueue("a", "f", data),
    "async": lambda data: asyncio.run(AsyncProducer().enqueue("a", "f", data)),
    "list": lambda data: Producer().enqueue_many([{"account": "a"} | item(data)]),
    "iterator": lambda data: Producer().enqueue_many(iter([{"account": "a"} | item(data)])),
    "member": lambda data: Producer().enqueue_group("a", [item(data)], id="g"),
    "then": lambda data: Producer().enqueue_group("a", [], id="g", then=item(data)),
    "schedule": lambda data: Producer().schedule("a", "f", data, id="s", every=60),
    "admin": lambda data: Admin().schedule("a", "f", data, id="s", every=60),
    "outbox": lambda data: Outbox().enqueue(None, "a", "f", data),
}
GOOD = {"all": [Computed(N=1)]}
BAD = {"all": [model(SecretStr, "hunter2")]}


@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_in_keeps_or_refuses(fairlane_capture, way):
    executor = Executor()

    @executor.function("f")
    def handler(item: Item[dict[str, list[Computed]]]): ...

    with pytest.raises(InvalidInput, match=r"`data\.all\[0\]\.odd`"):
        WAYS_IN[way](BAD)
    WAYS_IN[way](GOOD)
    assert [each.data for each in fairlane_capture.drain(executor, within=60)] == [GOOD]


def test_results_and_progress_are_kept_or_refused(fairlane_queue):
    executor, producer = Executor(), fairlane_queue.producer()
    executor.function("f", keep_result=True)(lambda item: GOOD if item.id == "good" else BAD)
    producer.enqueue_many({"account": "a", "function": "f", "id": id} for id in ("good", "bad"))
    fairlane_queue.drain(executor)
    assert Computed(**producer.result("a", "f", "good")["all"][0]) == Computed(N=1)
    with pytest.raises(ItemFailed, match=r"`result\.all\[0\]\.odd`"):
        producer.result("a", "f", "bad")
    with pytest.raises(InvalidInput, match=r"`progress\.all\[0\]\.odd`"):
        make_item().save_progress(BAD)

"""Typed payloads from a producer to a handler, and what mypy makes of them."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import partial, wraps
from pathlib import Path
from uuid import UUID

import msgspec
import pydantic
import pytest

from fairlane import Executor, InvalidInput, Item

ROOT = Path(__file__).parents[2]


class Color(Enum):
    RED = "red"


class Fields:
    id: UUID
    at: datetime
    price: Decimal
    color: Color


def typed(name, *bases):
    return type(name, bases, {"__annotations__": Fields.__annotations__, "__module__": __name__})


Plain = dataclass(typed("Plain"))
Struct = msgspec.defstruct("Struct", Fields.__annotations__.items())
Model = typed("Model", pydantic.BaseModel)
VALUES = {"id": UUID(int=7), "at": datetime.now(UTC), "price": Decimal("1.10"), "color": Color.RED}


@dataclass
class Holder:
    model: Model


class Aliased(pydantic.BaseModel, strict=True):
    sent_at: datetime = pydantic.Field(alias="sentAt")


def run(queue, handler, data, **options):
    executor = Executor()
    executor.function("f", **options)(handler)
    queue.producer().enqueue("a", "f", data, max_attempts=5)
    return queue.drain(executor, within=3600)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        *((kind, kind(**VALUES)) for kind in (Plain, Struct, Model)),
        (Holder, Holder(Model(**VALUES))),
        (list[Model | Aliased], [Model(**VALUES), Aliased(sentAt=VALUES["at"])]),
        *((type(value), value) for value in VALUES.values()),
        (dict[str, UUID] | None, {"a": UUID(int=1)}),
    ],
)
def test_data_arrives_as_the_type_that_was_sent(fairlane_queue, kind, data):
    def handler(item: Item[kind]):
        assert item.data == data

    assert [item.data for item in run(fairlane_queue, handler, data)] == [data]


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("kind", [Plain, Struct, Model])
def test_a_misfit_is_a_dead_letter_that_names_the_field(fairlane_queue, kind, isolate):
    def handler(item: Item[kind]):
        raise AssertionError("it ran")

    assert len(run(fairlane_queue, handler, VALUES | {"price": []}, isolate=isolate)) == 1
    (letter,) = fairlane_queue.dead()
    assert "`$.price`" in letter.error


def quoted(item: "Item[Plain]", unused: "OnlyForMypy" = None) -> "OnlyForMypy":  # noqa: F821
    assert isinstance(item.data, Plain)


class Callable:
    async def __call__(self, item: "Item[Plain]"):
        quoted(item)


def untyped(item: "fairlane.Item"):  # noqa: F821
    assert isinstance(item.data, dict)


@pytest.mark.parametrize(
    "handler",
    [quoted, partial(quoted, unused=1), wraps(quoted)(lambda *a: quoted(*a)), Callable(), untyped],
)
def test_the_annotation_is_found_on_any_callable(fairlane_queue, handler):
    assert len(run(fairlane_queue, handler, VALUES)) == 1


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_a_lazy_annotation_that_names_nothing_is_left_alone(fairlane_queue):
    def handler(item: Item[Plain]) -> OnlyForMypy:  # noqa: F821
        quoted(item)

    assert len(run(fairlane_queue, handler, VALUES)) == 1


def test_a_type_that_cannot_be_read_is_refused_at_once():
    def unknown(item: "Item[Missing]"): ...  # noqa: F821
    def ordinary_class(item: Item[Fields]): ...

    for handler, words in [(unknown, "Missing"), (ordinary_class, "dataclass")]:
        with pytest.raises(InvalidInput, match=words):
            Executor().function("f")(handler)


def test_pydantic_is_not_imported_unless_it_is_used():
    text = (
        "import sys, fairlane\n"
        "def handler(item: fairlane.Item[list[int]]): ...\n"
        "fairlane.Executor().function('f')(handler)\n"
        "assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-P", "-c", text], check=True, timeout=120)


USERS_PROGRAM = """
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, assert_type
from fairlane import Executor, Item
from fairlane.testing import make_item

executor = Executor()

@dataclass
class Page:
    number: int

@executor.function("render", "draw", timeout=1)
def render(item: Item[Page], scale: float = 1) -> str:
    assert_type(item.data, Page)
    return item.data.name  # type: ignore[attr-defined, no-any-return]

@executor.batch("index")
async def index(items: list[Item[Page]]) -> None:
    assert_type(items[0].data, Page)

@executor.middleware
def around(item: Item) -> Iterator[None]:
    assert_type(item.data, Any)
    yield

@executor.function("wrong")  # type: ignore[call-overload]
def wrong(item: Page) -> None: ...

assert_type(render(make_item(Page(1)), scale=2), str)
render(make_item(), scale="2")  # type: ignore[arg-type]
"""


def test_mypy_sees_the_payload_and_the_handlers_own_signature(tmp_path):
    # mypy cannot follow the folders' mapping, so it gets what the program uses, as it is installed.
    package = tmp_path / "fairlane"
    package.mkdir()
    for each in [ROOT / "fairlane/__init__.py", ROOT / "fairlane/testing.py", ROOT / "executor"]:
        (package / each.name).symlink_to(each)
    (tmp_path / "app.py").write_text(USERS_PROGRAM)
    options = ["--strict", "--follow-imports=silent", "--no-site-packages"]
    command = [sys.executable, "-m", "mypy", *options, "app.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr

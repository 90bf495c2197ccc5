"""A `Function` goes wherever a name does. What type checkers make of it is in test_types.py."""

import asyncio
import inspect
import pickle
from dataclasses import dataclass
from datetime import date
from functools import partial
from unittest.mock import create_autospec

import jwt
import pytest

from fairlane import (
    Admin,
    AsyncProducer,
    Executor,
    Function,
    InvalidInput,
    Item,
    ItemFailed,
    LeaseClient,
    Producer,
    Run,
)
from fairlane.outbox import Outbox
from fairlane.schemas.children import OPTIONS
from fairlane.schemas.events import Enqueue, Schedule
from fairlane.schemas.functions import ChildOptions, EnqueueOptions, ScheduleOptions
from fairlane.testing import MemoryQueue, make_item


@dataclass
class Page:
    number: int


render = Function[Page, date]("render")
executor = Executor()


@executor.function(render, keep_result=True)
def render_page(item):
    return date(2030, 1, item.data.number)


@executor.function("double", keep_result=True, isolate=True)
async def double(item: Item[Page]) -> Page:
    """Twice as far on."""
    return Page(item.data.number * 2)


@executor.function("outer")
@executor.function("inner")
def stacked(item, *, word="a"):
    return word


@executor.batch(Function[Page, None]("index"), wait=0)
def index(items):
    assert all(isinstance(each.data, Page) for each in items)


@executor.workflow("book", keep_result=True)
async def book(run: Run[Page]) -> list[int]:
    page = await run.call("double", double, run.data)
    day, failed = await run.map(
        "render", render, [page, Page(99)], return_exceptions=True, max_attempts=1
    )
    assert isinstance(failed, ItemFailed)
    return [page.number, day.year]


@pytest.fixture
def queue():
    return MemoryQueue()


@pytest.mark.parametrize(
    ("function", "result"),
    [
        (render, date(2030, 1, 2)),
        (render_page, date(2030, 1, 2)),
        ("render", "2030-01-02"),
        (double, Page(4)),
        (index, None),
        (book, [4, 2030]),
    ],
)
def test_data_and_results_arrive_as_the_declared_types(queue, function, result):
    id = queue.producer().enqueue("acme", function, Page(2))
    queue.drain(executor)
    assert queue.producer().result("acme", function, id) == result
    assert asyncio.run(queue.async_producer().result("acme", function, id)) == result


def test_a_result_that_does_not_fit_says_why(queue):
    producer = queue.producer()
    for name in ("render", "inner"):
        producer.enqueue("acme", name, Page(1), id="1")
    queue.drain(executor)
    with pytest.raises(InvalidInput, match="`render` does not fit its type: Expected `int`"):
        producer.result("acme", Function[Page, int]("render"), "1")
    with pytest.raises(InvalidInput, match="keep_result"):
        producer.result("acme", Function[Page, int]("inner"), "1")
    with pytest.raises(InvalidInput, match=r"write `Function\[In, Out\]\('render'\)`"):
        producer.result("acme", Function("render"), "1")


@pytest.mark.parametrize("name", ["", "é" * 1000, None, render_page])
def test_a_wrong_name_is_refused_at_once(name):
    with pytest.raises(InvalidInput, match="a function's name must be"):
        Function[Page, str](name)


@pytest.mark.parametrize("function", [render, render_page])
def test_every_call_takes_one_in_place_of_a_name(queue, function):
    with queue.capturing(), Producer() as producer, Admin() as admin:
        members = [function.member(Page(1), id="a"), {"function": function, "data": Page(2)}]
        producer.enqueue_group("acme", members, id="g", then=function.member(Page(3)))
        producer.enqueue_many([{"account": "acme", "function": function, "id": "b"}])
        Outbox().enqueue(object(), "acme", function, Page(4), id="c")
        assert [each.id for each in queue.enqueued(function)] == ["a", "g/1", "g", "b", "c"]

        producer.cancel("acme", function, "b")
        admin.reschedule("acme", function, "c", delay=60)
        admin.signal("acme", function, "c", "go")
        assert queue.explain("acme", function, "b").state == "cancelled"
        assert admin.item_data("acme", function, "c").data == {"number": 4}
        assert [each.id for each in queue.search(function=function, state="cancelled")] == ["b"]
        assert [each.id for each in queue.items("acme", function, id="c")] == ["c"]

        admin.schedule("acme", function, Page(5), id="s", every=60)
        assert [each.function for each in queue.schedules()] == ["render"]
        producer.unschedule("acme", function, "s")
        assert queue.schedules() == []

        admin.pause("acme", function=function)
        assert queue.explain("acme", function, "a").reason == "paused"
        admin.resume("acme", function=function)
        assert [each.id for each in LeaseClient().lease("e", functions=[function])] == ["a"]
        assert admin.cancel_matching("acme", function, "c") == 1
        token = admin.token("acme", ttl=60, publish=[function])
        assert jwt.decode(token, options={"verify_signature": False})["publish"] == ["render"]
    assert make_item(function=function).function == "render"


def test_a_decorated_handler_is_still_the_function_that_was_written():
    for handler in (render_page, double, stacked, index, book):
        assert isinstance(handler, Function) and inspect.isfunction(handler)
        assert pickle.loads(pickle.dumps(handler)) is handler
        assert f"def {handler.__name__}(" in inspect.getsource(handler)
    assert inspect.iscoroutinefunction(double) and double.__doc__ == "Twice as far on."
    assert render_page(make_item(Page(3))) == date(2030, 1, 3)
    assert (stacked.name, stacked(None)) == ("outer", "a")
    assert pickle.loads(pickle.dumps(render))._result_type() is date
    assert not isinstance(make_item, Function)


class Greeter:
    name = "Ada"

    def __call__(self, item):
        return "hello"

    def greet(self, item):
        return "hello"


@pytest.mark.parametrize("call", [lambda item: "hello", Greeter(), partial(Greeter.greet, None)])
def test_one_callable_may_stand_for_several_functions(queue, call):
    own = Executor()
    handlers = [own.function(name, keep_result=True)(call) for name in ("a", "b")]
    for handler in handlers:
        queue.producer().enqueue("acme", handler, id="1")
    assert sorted(each.function for each in queue.drain(own)) == ["a", "b"]
    assert [queue.producer().result("acme", each, "1") for each in handlers] == ["hello"] * 2
    assert [each(None) for each in handlers] == ["hello"] * 2
    assert not isinstance(call, Greeter) or call.name == "Ada"


def test_a_bound_method_is_returned_as_it_is_and_names_no_function(queue):
    method = Greeter().greet
    assert Executor().function("a")(method) is method
    with pytest.raises(InvalidInput, match="`function` is of type method"):
        queue.producer().enqueue("acme", method)


@pytest.mark.parametrize("option", ["dealy", "type", "group"])
def test_an_unknown_option_is_refused_and_nothing_is_published(queue, option):
    with queue.capturing():
        for call in (
            Producer().enqueue,
            partial(Outbox().enqueue, object()),
            partial(Admin().schedule, id="s", every=60),
        ):
            with pytest.raises(InvalidInput, match=f"unknown option `{option}`"):
                call("acme", render, Page(1), **{option: "cancel"})
    assert queue.enqueued() == queue.schedules() == []


def test_the_typed_options_are_those_of_the_events():
    named = {"v", "account", "function", "data"}
    assert EnqueueOptions.__optional_keys__ == {*Enqueue.__struct_fields__} - named - {"group"}
    assert ScheduleOptions.__optional_keys__ == {*Schedule.__struct_fields__} - named - {"id"}
    assert ChildOptions.__optional_keys__ == {*OPTIONS}


def test_a_mock_of_the_async_producer_can_be_awaited():
    producer = create_autospec(AsyncProducer, instance=True)
    asyncio.run(producer.enqueue("acme", render, Page(1), delay=1))
    producer.enqueue.assert_awaited_once()

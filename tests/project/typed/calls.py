"""A user's program, for type checkers only. They must refuse just the lines that say so."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypedDict, assert_type

from fairlane import (
    Admin,
    AsyncProducer,
    Executor,
    Function,
    Item,
    ItemFailed,
    Member,
    Producer,
    Run,
)
from fairlane.outbox import Outbox
from fairlane.testing import MemoryQueue, make_item


@dataclass
class Page:
    number: int


class Cover(Page):
    pass


class Mail(TypedDict):
    to: str


class AsyncConnection:
    async def execute(self, statement: Any, parameters: Any) -> None: ...


render = Function[Page, str]("render")
send = Function[Mail, None]("send")
tidy = Function[None, int]("tidy")
scale = Function[list[float], Page]("scale")
paint = Function[Literal["red", "blue"] | None, None]("paint")
executor, outbox = Executor(), Outbox()


@executor.function(render, "old-render", keep_result=True)
def render_page(item: Item[Page]) -> str:
    return str(item.data.number)


@executor.function(render)
async def render_later(item: Item[Page]) -> str:
    return ""


@executor.function(render)
def render_anything(item: Item) -> str:
    return ""


@executor.function("count")
def count(item: Item[Page]) -> int:
    return 1


@executor.function("count")
async def count_later(item: Item[Page]) -> int:
    return 1


@executor.function("plain")
def plain(item: Item, loudly: bool = False) -> None: ...


@executor.batch(send, size=10)
def send_all(items: list[Item[Mail]]) -> dict[str, Exception]:
    return {}


@executor.batch("index")
async def index(items: list[Item[Page]]) -> None: ...


@executor.workflow("book")
async def book(run: Run[Page]) -> list[str]:
    assert_type(await run.call("a", render, run.data, priority=1), str)
    assert_type(await run.call("b", tidy), int)
    assert_type(await run.call("c", count_later, Page(1)), int)
    assert_type(await run.call("d", "by-name", 1), Any)
    assert_type(
        await run.map("e", render, [Page(1)], return_exceptions=True), list[str | ItemFailed]
    )
    await run.map("f", send, [{"to": "ada"}])
    await run.call("g", render, 1)  # refused
    await run.call("h", render)  # refused
    await run.call("i", render, Page(1), dealy=1)  # refused
    await run.map("j", render, ["one"])  # refused
    return await run.map("k", render, [Page(1), Cover(0)])


@executor.workflow(render)
async def render_in_steps(run: Run[Page]) -> str:
    return ""


def takes_mail(item: Item[Mail]) -> str:
    return ""


async def gives_a_number(item: Item[Page]) -> int:
    return 1


def gives_nothing(item: Item[Page]) -> None: ...


def takes_two(item: Item[Page], more: int) -> str:
    return ""


def takes_pages(items: list[Item[Page]]) -> None: ...


executor.function(render)(takes_mail)  # refused
executor.function(render)(gives_a_number)  # refused
executor.function(render)(gives_nothing)  # refused
executor.function(render)(takes_two)  # refused
executor.function("by-name")(takes_two)  # refused
executor.workflow(render)(gives_a_number)  # refused
executor.batch(send)(takes_pages)  # refused
executor.batch(render)  # refused


async def handlers_can_be_called() -> None:
    assert_type(render_page(make_item(Page(1))), str)
    assert_type(await render_later(make_item(Page(1))), str)
    assert_type(await count_later(make_item(Page(1))), int)
    assert_type(send_all([]), dict[str, Exception])
    assert_type(plain.__name__, str)
    plain(make_item(), loudly=True)
    plain(item=make_item())
    render_page(Page(1))  # refused


def produce(producer: Producer) -> None:
    id = assert_type(producer.enqueue("acme", render, Page(1), delay=timedelta(1)), str)
    producer.enqueue("acme", render, data=Cover(1), tags=["a"])
    producer.enqueue("acme", send, {"to": "ada"})
    producer.enqueue("acme", scale, [1, 2])
    producer.enqueue("acme", scale, [])
    producer.enqueue("acme", paint, "red")
    producer.enqueue("acme", paint)
    producer.enqueue("acme", tidy)
    producer.enqueue("acme", plain)
    producer.enqueue("acme", index, Page(1))
    producer.enqueue("acme", "by-name")
    producer.enqueue("acme", "by-name", {"any": object()})
    producer.enqueue("acme", rendre, Page(1))  # refused  # noqa: F821
    producer.enqueue("acme", takes_mail, Page(1))  # refused
    producer.enqueue("acme", render, {"number": 1})  # refused
    producer.enqueue("acme", render)  # refused
    producer.enqueue("acme", send, {"too": "ada"})  # refused
    producer.enqueue("acme", paint, "green")  # refused
    producer.enqueue("acme", count, "one")  # refused
    producer.enqueue("acme", render_page, "one")  # refused
    producer.enqueue("acme", "by-name", dealy=1)  # refused
    producer.enqueue("acme", "by-name", singleton="always")  # refused

    assert_type(producer.result("acme", render, id, wait=30), str)
    assert_type(producer.result("acme", count_later, id), int)
    assert_type(producer.result("acme", book, id), list[str])
    assert_type(producer.result("acme", "by-name", id), Any)
    print(producer.result("acme", render, id) + 1)  # refused

    producer.schedule("acme", render, Page(1), id="daily", cron="0 0 * * *")
    producer.schedule("acme", tidy, id="often", every=60)
    producer.schedule("acme", render, 1, id="daily", every=60)  # refused
    producer.schedule("acme", tidy, id="often", evry=60)  # refused
    producer.cancel("acme", render, id)
    producer.signal("acme", book, id, "approved")


def produce_groups(producer: Producer) -> None:
    group = producer.enqueue_group
    rows = ({"function": "import-row", "data": number} for number in range(100))
    assert_type(group("acme", rows, id="g", then={"function": "done"}), list[str])
    members: list[Member] = [{"function": render, "data": Page(1), "priority": 1}]
    group("acme", members, id="g", then=tidy.member(None))
    group("acme", (render.member(Page(n), key="k") for n in range(9)), id="g")
    group("acme", [{"function": "f", "data": n} for n in range(9)], id="g")
    group("acme", [{"function": "f", "dealy": 1}], id="g")  # refused
    group("acme", [{"function": "f", "dealy": n} for n in range(9)], id="g")  # refused
    group("acme", [{"data": 1}], id="g")  # refused
    group("acme", [], id="g", then={"function": "f", "dealy": 1})  # refused
    group("acme", [render.member(1)], id="g")  # refused
    group("acme", [render_page.member(Page(1), dealy=1)], id="g")  # refused


async def produce_later(producer: AsyncProducer) -> None:
    id = assert_type(await producer.enqueue("acme", render, Page(1)), str)
    assert_type(await producer.result("acme", render, id, wait=30), str)
    assert_type(await producer.result("acme", "by-name", id), Any)
    assert_type(await producer.enqueue_many([]), list[str | None])
    await producer.cancel("acme", render, id)
    await producer.enqueue("acme", render, 1)  # refused
    await producer.result("acme", render, id, wiat=30)  # refused
    print(await producer.result("acme", render, id) + 1)  # refused
    producer.cancel("acme", render, id)  # refused


async def use_the_outbox(connection: int, later: AsyncConnection) -> None:
    assert_type(outbox.enqueue(connection, "acme", render, Page(1), delay=1), str)
    assert_type(await outbox.enqueue(later, "acme", render, Page(1)), str)
    assert_type(await outbox.enqueue(later, "acme", "by-name"), str)
    outbox.enqueue(connection, "acme", render, 1)  # refused
    outbox.enqueue(connection, "acme", "by-name", dealy=1)  # refused
    await outbox.enqueue(later, "acme", "by-name", 1, dealy=1)  # refused


def operate(admin: Admin, queue: MemoryQueue) -> None:
    admin.configure("acme", function=render, concurrency=1)
    admin.search(function=render_page)
    admin.redrive("acme", render)
    admin.token("acme", ttl=60, publish=[render, send, "by-name"])
    admin.schedule("acme", render, 1, id="daily", every=60)  # refused
    assert_type(queue.explain("acme", render, "1").id, str)
    queue.explain("acme", render, "1", evn="test")  # refused
    queue.enqueued(render)

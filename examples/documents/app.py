"""A document pipeline: fetch, read each page, wait for an approval, rest a day, and follow up."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from fairlane import Executor, Item, Run

executor = Executor()


@dataclass
class Document:
    path: str


@dataclass
class Approval:
    by: str


def fetch(path: str) -> list[str]:
    """Its pages are its paragraphs."""
    return Path(path).read_text(encoding="utf-8").split("\n\n")


@executor.workflow("document", keep_result=True)
async def document(run: Run[Document]) -> str:
    pages = await run.step("fetch", fetch, run.data.path)
    words = await run.map("read", "read-page", pages)
    try:
        approval = await run.receive("approved", timeout=timedelta(days=3), type=Approval)
    except TimeoutError:
        return "expired"
    await run.sleep("cool-off", timedelta(days=1))
    return str(await run.call("follow-up", "send-email", {"to": approval.by, "words": sum(words)}))


@executor.function("read-page")
async def read_page(item: Item[str]) -> int:
    await asyncio.sleep(0.01)  # in place of a call to a service that has a rate limit
    return len(item.data.split())


@executor.function("send-email")
def send_email(item: Item) -> str:
    return f"told {item.data['to']} of {item.data['words']} words"

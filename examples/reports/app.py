"""A FastAPI application that builds its customers' reports in the background, in one process."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from fairlane import Admin, AsyncProducer, Executor, Function, InvalidInput, Item

# Where browsers reach the queue's service.
QUEUE_URL = os.environ.get("QUEUE_URL", "http://127.0.0.1:7480")


class Report(BaseModel):
    title: str = Field(max_length=200)
    pages: int = Field(ge=1)


build = Function[Report, str]("build-report")


@contextmanager
def open_database() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("reports.db", isolation_level=None)) as database:
        database.execute(
            "create table if not exists reports (account, id, text, primary key (account, id))"
        )
        yield database


executor = Executor(concurrency=20, lifespan=open_database)


@executor.function(build, timeout=5, keep_result=True)
async def build_report(item: Item[Report]) -> str:
    lines = [item.data.title]
    for page in range(1, item.data.pages + 1):
        await asyncio.sleep(0.1)  # stands for a call to a slow service
        lines.append(f"page {page}")
        item.save_progress(100 * page // item.data.pages)
    text = "\n".join(lines)
    # `replace`, since an item may run more than once.
    item.context.execute("replace into reports values (?, ?, ?)", (item.account, item.id, text))
    return text


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    # The server leaves this block at SIGTERM, and running reports then get time to finish.
    with open_database() as database, Admin() as admin:
        async with AsyncProducer() as producer, executor.running() as working:
            yield {"admin": admin, "database": database, "producer": producer, "working": working}


app = FastAPI(lifespan=lifespan)


@app.put("/accounts/{account}/reports/{id}", status_code=202)
async def order_report(
    account: str, id: str, report: Report, request: Request, project: str = "general"
) -> None:
    producer: AsyncProducer = request.state.producer
    tags = [f"project:{project}"]
    try:
        await producer.enqueue(account, build, report, id=id, max_attempts=2, tags=tags)
    except InvalidInput as error:
        raise HTTPException(422, str(error)) from None


@app.get("/accounts/{account}/reports/{id}")
async def read_report(account: str, id: str, request: Request) -> dict[str, str]:
    query = "select text from reports where account = ? and id = ?"
    if row := request.state.database.execute(query, (account, id)).fetchone():
        return {"text": row[0]}
    raise HTTPException(404, "this report has not been built")


@app.get("/accounts/{account}")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("page.html"))


@app.get("/accounts/{account}/token")
async def token(account: str, request: Request) -> dict[str, str]:
    admin: Admin = request.state.admin
    try:
        return {"url": QUEUE_URL, "token": admin.token(account, ttl=timedelta(minutes=10))}
    except InvalidInput as error:
        raise HTTPException(422, str(error)) from None


# These two are plain `def`, which FastAPI runs on a thread, since `Admin` blocks.
@app.get("/staff/failures")
def failures(request: Request) -> list[dict[str, str | None]]:
    admin: Admin = request.state.admin
    found = admin.search(function=build, state="dead", since=timedelta(hours=1))
    return [{"account": x.account, "id": x.id, "error": x.error} for x in found.items]


@app.get("/staff/usage")
def usage(request: Request) -> list[dict[str, Any]]:
    admin: Admin = request.state.admin
    rows = admin.usage(timedelta(days=30), timedelta(0)).rows
    return [{"account": x.account, "reports": x.completed, "seconds": x.seconds} for x in rows]


@app.get("/healthz")
async def health(request: Request) -> None:
    if request.state.working.done():
        raise HTTPException(503, "the executor has stopped")

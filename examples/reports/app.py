"""A FastAPI application that builds its customers' reports in the background, in one process."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from typing import Any

from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, Field

from fairlane import AsyncProducer, Executor, InvalidInput, Item


class Report(BaseModel):
    title: str = Field(max_length=200)
    pages: int = Field(ge=1)


@contextmanager
def open_database() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect("reports.db", isolation_level=None)) as database:
        database.execute(
            "create table if not exists reports (account, id, text, primary key (account, id))"
        )
        yield database


executor = Executor(concurrency=20, lifespan=open_database)


@executor.function("build-report", timeout=5)
async def build_report(item: Item[Report]) -> None:
    lines = [item.data.title]
    for page in range(1, item.data.pages + 1):
        await asyncio.sleep(0.1)  # stands for a call to a slow service
        lines.append(f"page {page}")
    # `replace`, since an item may run more than once.
    row = item.account, item.id, "\n".join(lines)
    item.context.execute("replace into reports values (?, ?, ?)", row)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    # The server leaves this block at SIGTERM, and running reports then get time to finish.
    with open_database() as database:
        async with AsyncProducer() as producer, executor.running() as working:
            yield {"database": database, "producer": producer, "working": working}


app = FastAPI(lifespan=lifespan)


@app.put("/accounts/{account}/reports/{id}", status_code=202)
async def order_report(account: str, id: str, report: Report, request: Request) -> None:
    try:
        await request.state.producer.enqueue(account, "build-report", report, id=id, max_attempts=2)
    except InvalidInput as error:
        raise HTTPException(422, str(error)) from None


@app.get("/accounts/{account}/reports/{id}")
async def read_report(account: str, id: str, request: Request) -> dict[str, str]:
    query = "select text from reports where account = ? and id = ?"
    if row := request.state.database.execute(query, (account, id)).fetchone():
        return {"text": row[0]}
    raise HTTPException(404, "this report has not been built")


@app.get("/healthz")
async def health(request: Request) -> None:
    if request.state.working.done():
        raise HTTPException(503, "the executor has stopped")

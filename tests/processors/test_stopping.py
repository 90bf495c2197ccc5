"""No wait of a stop is without end, whatever call a client of the log is stuck in."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from fairlane.ingest.log import kafka, seam
from fairlane.ingest.log.kafka import KafkaLog
from fairlane.processors.runners import direct
from fairlane.schemas.config import parse_config
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.routes import Topic
from tests.support.rig import Rig
from tests.support.runners import Recorder

EVENTS = Topic("free", "events")


@pytest.fixture
def stuck():
    """Waited for by a call that never returns."""
    released = threading.Event()
    yield released
    released.set()


@pytest.fixture
def log(monkeypatch):
    """It never connects: each test gives it the client that is stuck."""
    monkeypatch.setattr(kafka, "REQUEST_SECONDS", 0.05)
    monkeypatch.setattr(kafka, "connect", lambda *_: pytest.fail("it has made a client"))
    return KafkaLog(parse_config({"log": {"kafka": "127.0.0.1:1"}}, Path("unused")))


def ends(call):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(call).result(20)
    finally:
        pool.shutdown(wait=False)


def test_a_runner_stops_without_a_thread_that_is_stuck(stuck, monkeypatch, caplog):
    monkeypatch.setattr(direct, "STOP_SECONDS", 0.5)
    rig, recorder, stop = Rig(), Recorder("free"), threading.Event()
    recorder.maintain = lambda holding: stop.set() or stuck.wait()
    ends(lambda: direct.run_direct(rig.config, rig.log, [recorder], stop))
    assert "`maintain-free`, which is stuck" in caplog.text


def test_a_question_that_is_never_answered_fails(log):
    log._admin_client = SimpleNamespace(
        describe_topics=lambda *_, **__: {log._name(EVENTS): Future()},
        list_topics=lambda timeout: None,
        poll=lambda seconds: None,
    )
    with pytest.raises(Unavailable, match="Timed out"):
        ends(lambda: log.describe(EVENTS))


def test_a_write_that_is_never_confirmed_fails(log, monkeypatch):
    monkeypatch.setattr(seam, "_SENT_SECONDS", 0.01)
    log._producer = SimpleNamespace(produce=lambda *_, **__: None)
    with pytest.raises(Unavailable, match="has not confirmed"):
        ends(lambda: log.append([seam.Entry(EVENTS, "acme", b"[]")]))


def test_the_log_closes_without_a_reader_that_is_stuck(log, stuck, monkeypatch):
    closing = threading.Event()

    class Reader:
        def close(self):
            closing.set()
            stuck.wait()

    monkeypatch.setattr(kafka, "Consumer", Reader)
    log._readers.append(Reader())
    ends(log.close)
    assert closing.wait(20)

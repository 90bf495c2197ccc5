"""The guides' samples, used as their text says."""

from datetime import timedelta

import pytest

from tests.project.test_docs import ROOT, samples


@pytest.mark.parametrize(
    ("clicks", "result"),
    [([True, False], "paid"), ([False, True], "refused"), ([], "expired")],
)
def test_an_approval_takes_the_first_answer_or_expires(fairlane_queue, clicks, result):
    (sample,) = (
        each for each in samples(ROOT / "docs/workflows.md", "python") if "def refund" in each
    )
    guide = {"__name__": __name__}
    exec(sample, guide)
    executor, producer, paid = guide["executor"], fairlane_queue.producer(), []
    executor.function("pay-refund")(lambda item: paid.append(item.data))

    id = producer.enqueue("acme", "refund", {"amount": 5})
    fairlane_queue.drain(executor)
    assert fairlane_queue.explain("acme", "refund", id).reason == "signal"
    for approved in clicks:
        guide["decide"](producer, "acme", id, approved)
    fairlane_queue.drain(executor, within=timedelta(days=4))

    assert producer.result("acme", "refund", id) == result
    assert paid == ([{"amount": 5}] if result == "paid" else [])

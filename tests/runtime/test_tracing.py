"""Trace context travels from a publish to its handler."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fairlane import Executor, InvalidInput
from fairlane.testing import MemoryQueue


@pytest.mark.parametrize("is_async", [False, True])
def test_each_attempt_is_a_child_of_the_publishing_span(monkeypatch, is_async):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    queue, executor, seen = MemoryQueue(), Executor(), []

    def handle(item):
        seen.append(trace.get_current_span().get_span_context().trace_id)
        if item.attempt == 1:
            raise RuntimeError("once")

    async def handle_async(item):
        handle(item)

    executor.function("f")(handle_async if is_async else handle)
    with provider.get_tracer("app").start_as_current_span("request") as request:
        queue.producer().enqueue("acme", "f")
    queue.drain(executor, within=60)

    _, first, second = exporter.get_finished_spans()
    assert seen == [request.context.trace_id] * 2
    assert first.parent.span_id == second.parent.span_id == request.context.span_id
    assert (first.name, first.status.is_ok, second.status.is_ok) == ("process f", False, True)


def test_a_malformed_traceparent_is_refused():
    with pytest.raises(InvalidInput, match="traceparent"):
        MemoryQueue().producer().enqueue_many(
            [{"account": "a", "function": "f", "traceparent": "x"}]
        )


def test_a_workflows_steps_and_children_are_in_its_trace(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer", provider.get_tracer)
    queue, executor = MemoryQueue(), Executor()
    executor.function("child")(lambda item: None)

    @executor.workflow("flow")
    async def flow(run):
        await run.step("fetch", int)
        await run.call("send", "child")

    with provider.get_tracer("app").start_as_current_span("request"):
        queue.producer().enqueue("acme", "flow")
    queue.drain(executor)

    request, step, first, child, second = exporter.get_finished_spans()
    assert (step.name, child.name) == ("step fetch", "process child")
    assert step.parent.span_id == child.parent.span_id == first.context.span_id
    assert first.parent.span_id == second.parent.span_id == request.context.span_id
    assert first.status.is_ok  # parking is no error

"""OpenTelemetry, for applications that have imported it. Others pay one dictionary lookup."""

import sys
from contextlib import AbstractContextManager, nullcontext

from fairlane.schemas.leases import Lease

_UNTRACED = nullcontext()


def current_traceparent() -> str | None:
    if not tracing():
        return None
    import opentelemetry.trace as trace

    if trace.get_current_span() is trace.INVALID_SPAN:  # libraries such as redis import it too
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def tracing() -> bool:
    return "opentelemetry.trace" in sys.modules


def handler_span(lease: Lease) -> AbstractContextManager[object]:
    """A span for one run of a handler, in the trace that published its item."""
    if not tracing():
        return _UNTRACED
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier = {"traceparent": lease.traceparent} if lease.traceparent else {}
    return trace.get_tracer("fairlane").start_as_current_span(
        f"process {lease.function}",
        TraceContextTextMapPropagator().extract(carrier),
        trace.SpanKind.CONSUMER,
        {
            "messaging.system": "fairlane",
            "messaging.destination.name": lease.function,
            "messaging.message.id": lease.id,
            "fairlane.account": lease.account,
            "fairlane.env": lease.env,
            "fairlane.attempt": lease.attempt,
        },
    )


def step_span(name: str, attempt: int) -> AbstractContextManager[object]:
    """A span for one attempt of a workflow's step, within its handler's."""
    if not tracing():
        return _UNTRACED
    from opentelemetry import trace

    attributes: dict[str, str | int] = {"fairlane.step": name, "fairlane.attempt": attempt}
    return trace.get_tracer("fairlane").start_as_current_span(f"step {name}", attributes=attributes)

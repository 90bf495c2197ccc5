"""Publish to start on an idle system."""

from benchmarks.bench import idle_waits_ms, medians

_SAMPLES = 60


def _idle(bench, queue):
    with bench.shared(queue) as session:
        session.tidy()
        return idle_waits_ms(session, max(5, bench.sized(_SAMPLES)))


def run(bench):
    waits = medians(bench.each(bench.beside("pgqueuer"), _idle))
    for queue in bench.subjects():
        if queue in waits and "pgqueuer" in waits:
            bench.result("latency", queue, waits[queue]["p50"] / waits["pgqueuer"]["p50"])
    return {"idle wait, ms": waits}

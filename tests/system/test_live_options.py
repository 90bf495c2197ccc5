"""Edits and singletons keep coming while their account moves between real processes."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import pytest

from fairlane import Producer
from tests.support.live import site_on

OPTIONS = {
    "edit": {"debounce": 0.3, "max_delay": 0.6},
    "skip": {"singleton": "skip"},
    "replace": {"singleton": "replace"},
}


@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_each_key_runs_one_at_a_time_and_nothing_is_silently_lost(engines, request):
    with site_on(engines, request) as site, Producer(site.config) as producer:
        admin = site.admin

        def wave(number):
            for function, options in OPTIONS.items():
                data = {"sleep": 0.2}
                producer.enqueue("acme", function, data, id=str(number), key="k", **options)
            time.sleep(0.1)

        producer.enqueue("acme", "unserved", id="late", start_within=3)
        site.work(functions=list(OPTIONS), concurrency=10)
        numbers = count()
        while len(site.runs("end")) < 3:
            wave(next(numbers))
        with ThreadPoolExecutor() as threads:
            moved = threads.submit(site.report, "move", "acme", "--to", "pro", "--wait")
            while not moved.done():
                wave(next(numbers))
            moved.result()
        site.drain()
        wave(last := next(numbers))
        site.applied()
        site.drain()
        site.check()

        assert admin.account("acme").database == "pro"
        assert admin.explain("acme", "unserved", "late").reason == "start_within"
        for function in OPTIONS:
            starts, ends = (
                sorted((run.at, int(run.id)) for run in site.runs(x) if run.function == function)
                for x in ("start", "end")
            )
            ran = [number for _, number in starts]
            assert ran[-1] == last and len(set(ran)) == len(ran)
            assert function == "skip" or all(a < b for a, b in pairwise(ran))
            assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))
            for number in set(range(last)) - set(ran):
                told = admin.explain("acme", function, str(number))
                assert (told.state, bool(told.skipped_by)) == ("skipped", True)

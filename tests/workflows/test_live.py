"""The chaos run's workflows and their audit, through real processes that are killed on the way."""

import threading
from pathlib import Path
from random import Random

import pytest

from fairlane import NotFound, Producer
from tests.chaos.history import read_leases
from tests.chaos.load import Load
from tests.chaos.workflows import Workflows, audit_workflows, read_steps
from tests.support.live import site_on

WITNESS = Path(__file__).parents[1] / "chaos" / "witness.py"


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["embedded", "servers"])
def test_runs_outlive_their_executor_their_service_and_a_move(engines, request):
    with site_on(engines, request) as site, Producer(site.config) as producer:

        def result_of(run):
            try:
                return site.admin.explain(*run).result
            except NotFound:
                return None

        workflows, stop = Workflows(Load(producer, [], 0), ["acme"]), threading.Event()
        site.publish(workflows.settings())
        worker = site.work(module=WITNESS, functions=[], ttl=2)
        (loading := threading.Thread(target=workflows.run, args=[Random(0), stop])).start()
        try:
            for harm in (worker.kill, lambda: site.admin.move("acme", "pro"), site.service.kill):
                before = len(read_steps(site.folder))
                site.until(lambda n=before: len(read_steps(site.folder)) > n, "a step", pause=0.01)
                harm()
                for each in (worker, site.service):
                    if not each.running():
                        each.start()
        finally:
            stop.set()
            loading.join()
        site.until(lambda: all(map(result_of, workflows.runs)), "every run to complete")
        steps, leases = read_steps(site.folder), read_leases(site.folder)
        assert list(audit_workflows(workflows.runs, steps, leases, result_of)) == []
        assert len(steps) == 3 * len(workflows.runs) > 0
        site.check()

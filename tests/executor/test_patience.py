"""An executor soon gives up on a frozen service, and learns to wait for a slow one."""

import time
from contextlib import closing

import pytest

from fairlane.executor.client import LeaseCalls
from fairlane.schemas.errors import Unavailable
from fairlane.schemas.leases import LeaseRequest, Result
from tests.support.scripted_service import ScriptedService


@pytest.mark.parametrize("kind", ["lease", "report"])
def test_a_silent_service_gets_longer_each_time(kind):
    with ScriptedService() as service, closing(LeaseCalls(service.config.server, 0.02)) as calls:
        service.intercept = lambda *_: time.sleep(0.3)
        argument = LeaseRequest("e") if kind == "lease" else [Result("t", "complete")]
        for failures in range(12):  # noqa: B007
            try:
                getattr(calls, kind)(argument)
                break
            except Unavailable:
                pass
    assert 0 < failures < 11

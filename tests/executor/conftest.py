import threading

import pytest

from tests.support.scripted_service import ScriptedService, eventually


@pytest.fixture
def service():
    """Also checks that an executor leaves no thread behind."""
    before = set(threading.enumerate())
    with ScriptedService() as service:
        yield service
        eventually(
            lambda: not any("fairlane" in each.name for each in set(threading.enumerate()) - before)
        )

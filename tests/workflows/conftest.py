import pytest

from tests.workflows.support import App


@pytest.fixture
def app():
    return App()

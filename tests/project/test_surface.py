"""What the last release made public is still there, unchanged. Additions pass."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.project.surface import python_names, surface

RELEASED = Path(__file__).with_name("released_surface.txt")


def test_nothing_that_was_released_has_gone_or_changed(tmp_path):
    missing = set(RELEASED.read_text().splitlines()) - surface(tmp_path)
    assert not missing, "no longer true:\n" + "\n".join(sorted(missing))


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
    ],
)
def test_only_changes_that_break_a_caller_are_caught(later, compatible):
    def facts(function):
        return set(python_names(SimpleNamespace(__name__="m", __all__=["f"], f=function)))

    assert (facts(lambda a, b=1, *, c=2: None) <= facts(later)) == compatible

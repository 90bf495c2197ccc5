"""What operators are told. These are public JSON replies: durations are seconds.

A list that has more to come gives `next`, an opaque cursor to pass as `after`.
"""
# ruff: noqa: F403

from fairlane.schemas.reports.accounts import *
from fairlane.schemas.reports.base import *
from fairlane.schemas.reports.dead import *
from fairlane.schemas.reports.installation import *
from fairlane.schemas.reports.items import *
from fairlane.schemas.reports.moves import *
from fairlane.schemas.reports.schedules import *
from fairlane.schemas.reports.search import *
from fairlane.schemas.reports.steps import *

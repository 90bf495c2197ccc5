"""The usual ways to write a cron expression, and steps that cannot mean what they say."""

from itertools import islice

import pytest

from fairlane import InvalidInput
from fairlane.ingest.encoding import to_event
from fairlane.schemas.schedules import Timing
from fairlane.schemas.times import to_datetime
from fairlane.testing import MemoryQueue
from tests.support.running_service import Site
from tests.support.timed import Timed

SCHEDULE = {"type": "schedule", "account": "acme", "function": "f", "id": "s"}
MONDAY_MS = 1_735_516_800_000 - 1  # just before 30 December 2024


def first_times(cron, form):
    MemoryQueue().producer().schedule("acme", "f", id="s", cron=cron)
    times = Timing(to_event(SCHEDULE | {"cron": cron}).cron, "UTC", 0).after(MONDAY_MS)
    return " ".join(to_datetime(each).strftime(form) for each in islice(times, 4))


@pytest.mark.parametrize(
    ("days", "fired"),
    [
        ("MON-SUN", "Mon Tue Wed Thu"),
        ("fri-sun", "Fri Sat Sun Fri"),
        ("Sat-Sun", "Sat Sun Sat Sun"),
        ("6-0", "Sat Sun Sat Sun"),
        ("6-7", "Sat Sun Sat Sun"),
        ("SAT-7", "Sat Sun Sat Sun"),
        ("TUE,SAT-SUN,WED", "Tue Wed Sat Sun"),
        ("MON-SUN/2", "Mon Wed Fri Sun"),
        ("SUN-SUN", "Sun Sun Sun Sun"),
        ("0-0", "Sun Sun Sun Sun"),
        ("SUN-TUE", "Mon Tue Sun Mon"),
        ("*/7", "Sun Sun Sun Sun"),
    ],
)
def test_a_week_may_end_on_sunday(days, fired):
    assert first_times(f"0 8 * * {days}", "%a") == fired
    assert first_times(f"0 8 ? * {days}", "%a") == fired


@pytest.mark.parametrize(
    ("cron", "form", "fired"),
    [
        ("0 8 15 jan-Feb ?", "%F", "2025-01-15 2025-02-15 2026-01-15 2026-02-15"),
        ("@hourly", "%R", "00:00 01:00 02:00 03:00"),
        ("*/60 * * * *", "%R", "00:00 01:00 02:00 03:00"),
        ("0 */24 * * *", "%d/%R", "30/00:00 31/00:00 01/00:00 02/00:00"),
        (" @Daily ", "%d/%R", "30/00:00 31/00:00 01/00:00 02/00:00"),
        ("@midnight", "%d/%R", "30/00:00 31/00:00 01/00:00 02/00:00"),
        ("@WEEKLY", "%a%d", "Sun05 Sun12 Sun19 Sun26"),
        ("@monthly", "%b%d", "Jan01 Feb01 Mar01 Apr01"),
        ("@yearly", "%F", "2025-01-01 2026-01-01 2027-01-01 2028-01-01"),
        ("@annually", "%F", "2025-01-01 2026-01-01 2027-01-01 2028-01-01"),
    ],
)
def test_other_spellings(cron, form, fired):
    assert first_times(cron, form) == fired


@pytest.mark.parametrize(
    ("cron", "complaint"),
    [
        ("*/90 * * * *", "a step of 90 minutes.*`every`"),
        ("5,0-59/61 * * * *", "a step of 61 minutes.*`every`"),
        ("0 */36 * * *", "a step of 36 hours.*`every`"),
        ("0 0 */45 * *", "a step of 45 days.*`every`"),
        ("0 0 1 */18 *", "a step of 18 months.*`every`"),
        ("0 0 * * MON/14", "a step of 14 days.*`every`"),
        ("@reboot", "`@daily`.*`every`"),
        ("@every 5m", "`@daily`.*`every`"),
        ("? 8 * * *", "bad minute"),
        ("0 8 * * FRI-MON", "bad day-of-week"),
    ],
)
def test_a_producer_refuses_what_cron_cannot_do(cron, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        MemoryQueue().producer().schedule("acme", "f", id="s", cron=cron)


def test_the_commands_refuse_a_long_step(tmp_path):
    site = Site(tmp_path)
    text = "type,account,function,id,cron\nschedule,acme,f,s,*/90 * * * *\n"
    for result in (
        site.run("schedule", "acme", "f", "s", "--cron", "*/90 * * * *"),
        site.run("publish", "-", input=text),
    ):
        assert result.exit_code == 2 and "`every`" in result.stderr


@pytest.mark.parametrize("upheaval", ["restart", "move", "replay", "snapshot"])
def test_a_long_step_that_is_in_the_log_goes_on_ticking(upheaval):
    rig = Timed()
    rig.send("free", SCHEDULE | {"cron": "*/90 * * * *"})
    rig.pump()
    assert rig.ran(3600) == [3600]
    rig.undergo(upheaval)
    assert rig.ran(3600) == [7200]

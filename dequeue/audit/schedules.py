"""Whether each schedule will be looked at again."""

from fairlane.dequeue.audit.page import Page
from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.seam import Row, Span
from fairlane.fdb_layer.records import decode_schedule
from fairlane.fdb_layer.timers import TICK, Timer, Timers

# One that is behind has its timer at about the present, and only so many of those are searched.
_SOON_MS = 10_000
_SEARCHED_TIMERS = 2_000


def check_timers(page: Page, rows: list[Row]) -> None:
    timers = [
        Timer(TICK, due_ms, key[1:])
        for key, value in page.staying(rows)
        if (due_ms := decode_schedule(value).known_due_ms(page.info(key[1:]).name))
    ]
    own = page.tx.get_many([timer.key for timer in timers])
    paused = page.tx.get_many([layout.PAUSED_SCHEDULES + timer.subject for timer in timers])
    missing = [x for x, *found in zip(timers, own, paused, strict=True) if found == [None, None]]
    if not missing:
        return
    end = Timer(TICK, page.unit.now_ms + _SOON_MS, b"").key
    soon = page.tx.scan(Span(layout.TIMERS + TICK, end, _SEARCHED_TIMERS), snapshot=True)
    subjects = {Timer.at(key).subject for key, _ in soon}
    for timer in missing:
        if timer.subject in subjects:
            continue
        if len(soon) == _SEARCHED_TIMERS:
            page.unjudged.append(timer.subject[: layout.FUNCTION_BYTES])
        elif page.mend("no_timer", timer.subject, layout.SCHEDULES + timer.subject):
            Timers(page.tx, page.unit.now_ms).set(*timer)

"""Which features a seed uses. Each is drawn by itself, so any of them may meet."""

from random import Random

CHANCES = {
    "options": 0.5,  # debounce, singleton, start_within and priority
    "groups": 0.3,
    "workflows": 0.25,
    "purges": 0.25,
    "erases": 0.2,
    "timed": 0.3,  # schedules and timed pauses
    "defaults": 0.25,  # totals and `max_queued` too
    "values": 0.5,  # results, progress and tags
}


def features_of(seed):
    rng = Random(f"features {seed}")
    return {name for name, chance in CHANCES.items() if rng.random() < chance}

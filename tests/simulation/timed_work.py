"""The events of the seeds that have schedules and timed pauses."""

from itertools import count

FUNCTION = "timed"


class TimedWork:
    """Each storm has new schedules: a steady one and a changing one, for some of the accounts."""

    def __init__(self, world):
        self._world = world
        self._rng = world.rng
        self._storms = count()
        self._names = []

    def opening(self):
        storm = next(self._storms)
        accounts = self._rng.sample(self._world.accounts, min(2, len(self._world.accounts)))
        self._names = [(x, f"{kind}{storm}") for x in accounts for kind in ("steady", "changing")]
        return [self._schedule(account, name, 2) for account, name in self._names]

    def change(self, account):
        rng = self._rng
        if rng.random() < 0.3:
            scope = rng.choice(({}, {"env": "default"}, {"env": "default", "function": FUNCTION}))
            pause = {"paused": True, "duration": rng.choice((0.5, 2))}
            return {"type": "configure", "account": account} | scope | pause
        account, name = rng.choice(self._names)
        every = 2 if name.startswith("steady") else rng.choice((1, 2, 3, None))
        return self._schedule(account, name, every)

    def closing(self):
        """Or no drain would ever end."""
        return [self._schedule(account, name, None) for account, name in self._names]

    def _schedule(self, account, name, every):
        names = {"account": account, "function": FUNCTION, "id": name}
        if every is None:
            return {"type": "unschedule"} | names
        data = {"padding": "x" * self._rng.choice((1, 1, 3_000))}
        return {"type": "schedule", **names, "every": every, "catch_up": "all", "data": data}

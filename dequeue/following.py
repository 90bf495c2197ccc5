"""Takes a result to the database that has its lease, which a move may have carried off.

A token names the database that granted it. That one says where the account has gone, and the
result is sent there with the new name in its token. If it cannot say, all the others are asked.
"""

from collections.abc import Collection, Generator, Sequence

from msgspec.structs import replace

from fairlane.dequeue.scheduler.tokens import MOVED, parse_token, readdressed
from fairlane.schemas.leases import LOST, OK, RETRY, Result, ResultStatus

_Search = Generator[str, ResultStatus, ResultStatus]


class Following:
    """Send `results` by their tokens and `take` the answers, until none is left.

    `statuses` then has the answer to each of the results that it began with.
    """

    def __init__(self, results: Sequence[Result], databases: Collection[str]) -> None:
        self.results = self._given = results
        self.statuses: list[ResultStatus] = []
        self._databases = databases
        self._searches: dict[int, _Search] = {}

    def take(self, answers: Sequence[ResultStatus]) -> None:
        searches, self._searches, self.results = self._searches, {}, []
        for (place, search), answer in zip(searches.items(), answers, strict=False):
            self._go_on(place, search, answer)
        if searches:
            return
        self.statuses = list(answers)
        for place, answer in enumerate(answers):
            if answer.status != OK.status and (token := parse_token(self._given[place].token)):
                self._go_on(place, _search(token[0], answer, self._databases), None)

    def _go_on(self, place: int, search: _Search, answer: ResultStatus | None) -> None:
        try:
            database = search.send(answer) if answer else next(search)
        except StopIteration as end:
            self.statuses[place] = end.value
        else:
            result, self._searches[place] = self._given[place], search
            assert isinstance(self.results, list)
            self.results.append(replace(result, token=readdressed(result.token, database)))


def _search(database: str, answer: ResultStatus, databases: Collection[str]) -> _Search:
    """Yields each database to ask, and is sent its answer."""
    unasked = [each for each in databases if each != database]
    while answer.status == MOVED and answer.error in unasked:
        unasked.remove(database := answer.error)
        answer = yield database
    if answer.status == MOVED:
        database = answer.error or ""
        if database in databases:
            return RETRY  # the lease is between the two
    if database not in databases:  # it has been removed
        answer = LOST
    elif answer != RETRY:
        return answer
    for each in unasked:
        other = yield each
        if other.status == OK.status or other.cancelled:
            return other
        answer = RETRY if other == RETRY else answer
    return answer

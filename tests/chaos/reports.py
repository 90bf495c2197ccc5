"""What the installation says of itself once it has drained, and the audit of search and usage."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from fairlane import NotFound

_PAGE = 1000


class Reports:
    """An item is (account, function, id)."""

    def __init__(self, admin):
        self.listed_twice = []
        self._admin, self._explained = admin, {}
        self.dead = self.search(state="dead")

    def search(self, **filters):
        rows, after = {}, None
        while True:
            page = self._admin.search(**filters, limit=_PAGE, after=after)
            assert not page.unreachable, f"search could not reach {page.unreachable}"
            for row in page.items:
                if rows.setdefault((row.account, row.function, row.id), row) is not row:
                    self.listed_twice.append(row)
            if (after := page.next) is None:
                return rows

    def explain(self, item):
        if item not in self._explained:
            try:
                self._explained[item] = self._admin.explain(*item)
            except NotFound:
                self._explained[item] = None
        return self._explained[item]

    def state_of(self, item):
        """A dead letter that ran out of expiries is `expired`."""
        if item in self.dead and not self.dead[item].expiries:
            return "dead"
        found = self.explain(item)
        return "unknown" if not found else "expired" if found.reason == "expired" else found.state

    def result_of(self, item):
        return self.state_of(item) == "completed" and self.explain(item).result

    def erased(self, account):
        return self._admin.erasure(account).finished

    def usage(self):
        now, day = datetime.now(UTC), timedelta(days=1)
        rows = self._admin.usage(now - day, now + day, by=("account", "function")).rows
        return {(row.account, row.function): row for row in rows}


def completed_items(by_item, state_of):
    """Only an item whose result got no reply is looked up."""
    return {
        item
        for item, leases in by_item.items()
        for lease in leases
        if lease.outcome == "complete" and (lease.accepted or state_of(item) == "completed")
    }


def audit_usage(read_usage, leases, completed, dead, erased_again=()):
    """Ends are counted exactly. `runs` also has the leases that no executor saw end."""
    usage = read_usage()
    exact = {"completed": Counter(x[:2] for x in completed), "dead": Counter(x[:2] for x in dead)}
    runs = Counter((x.account, x.function) for x in leases if x.accepted and x.outcome != "release")
    for name in sorted({*usage, *runs}):
        row = usage.get(name)
        if name[1] == "erased" or name[0] in erased_again:
            if row:
                yield f"usage has outlived an erase: {row}"
            continue
        expected = {field: counts[name] for field, counts in exact.items()}
        if not row or row.runs < runs[name] or any(getattr(row, k) != expected[k] for k in exact):
            yield f"the usage of {name} is {row}, after {expected} and {runs[name]} runs or more"


def audit_search(reports, accounts, tags, completed):
    """Search must list just the completed items of these accounts, and of these scenes' tags."""
    expected = {("account", name): set() for name in accounts}
    expected |= {("tag", name): set() for name in tags}
    for item in completed:
        scene = item[2].partition("/")[0].partition("@")[0]
        for filter in ("account", item[0]), ("tag", scene):
            if filter in expected and item[1] != "erased":
                expected[filter].add(item)
    for (field, name), items in expected.items():
        if (found := reports.search(state="completed", **{field: name}).keys()) != items:
            missing, extra = sorted(items - found)[:5], sorted(found - items)[:5]
            yield f"a search for the {field} {name} lacks {missing}, and wrongly has {extra}"
    yield from (f"search listed an item twice: {row}" for row in reports.listed_twice)

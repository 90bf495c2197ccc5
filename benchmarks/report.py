"""A part's figures as Markdown."""


def lines(figures):
    """`figures` has tables by title. A table has rows by name, and a row has values by column."""
    for title, rows in figures.items():
        rows = {name: dict(_flattened(row)) for name, row in rows.items() if row}
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        if not rows:
            continue
        yield f"| {' | '.join([title, *(each.replace('_', ' ') for each in columns)])} |"
        yield "|---" * (len(columns) + 1) + "|"
        for name, row in rows.items():
            yield f"| {' | '.join([name, *(_show(row.get(each, '')) for each in columns)])} |"
        yield ""


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _flattened(row):
    for name, value in row.items():
        if isinstance(value, dict):
            yield from ((f"{name}: {inner}", each) for inner, each in _flattened(value))
        else:
            yield name, value


def _show(value):
    if isinstance(value, list):
        return "; ".join(map(_show, value))
    return value if isinstance(value, str) else number(value)

"""Which dead letters count as having the same error."""

import re

_MAX_CHARS = 200
_VARYING = re.compile(
    r"""
    (?P<status>\b(?:HTTP|[Ss]tatus|[Cc]ode|Errno)[ :=]+\d{1,3}\b | \b[45]\d\d(?=\ [A-Z]))
    | \b(?=[a-fA-F-]*\d)[0-9a-fA-F-]{8,}\b  # a UUID or a digest
    | (?<![^\W_])\d+(?:\.\d+)*
    | (?<=executor\ )`[^`]*`
    """,
    re.VERBOSE,
)


def error_group(error: str | None) -> str:
    """An error's first line, with `#` for its ids and for each number but a status code."""
    line = (error or "").strip().partition("\n")[0][:_MAX_CHARS]
    return _VARYING.sub(lambda found: found["status"] or "#", line).strip() or "failed"

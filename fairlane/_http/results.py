"""Reads the body of `POST /v1/results`, in which each result stands alone."""

import re

import msgspec
from msgspec import Raw, Struct

from fairlane._http.bodies import decode_body
from fairlane.schemas.decoding import describe
from fairlane.schemas.leases import Result, ResultStatus, invalid

# An escaped backslash and a whole pair are matched only so that they are passed over.
_HALF_A_PAIR = re.compile(
    rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)
_REWORDED = 20  # complaints in a request; rewording one costs as much as reading hundreds

_decode = msgspec.json.Decoder(Result).decode


class _Request(Struct, forbid_unknown_fields=True):
    results: list[Raw]


def read_results(body: bytes) -> list[Result | ResultStatus]:
    """Each result, or the status of one that is invalid."""
    # JavaScript cuts text between the halves of a character, and Go between its bytes.
    body = _HALF_A_PAIR.sub(lambda found: rb"\ufffd" if found[1] else found[0], body)
    entries: list[Result | ResultStatus] = []
    faults = 0
    for text in decode_body(body, _Request, "results").results:
        try:
            entries.append(_read(text))
        except msgspec.ValidationError as error:
            faults += 1
            entries.append(invalid(describe(error, Result) if faults <= _REWORDED else str(error)))
    return entries


def _read(text: Raw) -> Result:
    """A `result` that is not UTF-8 passes unchanged, and its item says why it was not kept."""
    try:
        return _decode(text)
    except (UnicodeDecodeError, msgspec.DecodeError):
        return _decode(bytes(text).decode(errors="replace"))

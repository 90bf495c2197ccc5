"""Only brackets outside strings count towards the depth of `data`."""

import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from fairlane.schemas.decoding import check_data
from fairlane.schemas.limits import MAX_DATA_DEPTH


@seed(1)
@given(st.lists(st.text('[]{}"\\x', max_size=5), min_size=1, max_size=5))
def test_the_limit_is_exact_whatever_the_strings_hold(texts):
    value = texts
    for level in range(MAX_DATA_DEPTH - 1):
        text = texts[level % len(texts)]
        value = {text: value} if level % 2 else [text, [], value, {}]
    check_data(json.dumps(value).encode())
    with pytest.raises(ValueError, match="nested more than"):
        check_data(json.dumps([value]).encode())

import io
import json
import sys

import pytest

from fairlane.ingest import files
from fairlane.ingest.files import MAX_EVENT_CHARS, open_events
from fairlane.schemas.errors import InvalidInput
from fairlane.schemas.event_json import encode_event
from fairlane.schemas.limits import MAX_DATA_BYTES

GOOD = '{"account": "a", "function": "f"}'
PLAIN = {"type": "enqueue", "account": "a", "function": "f"}


@pytest.fixture
def read(tmp_path):
    """Read twice, and give each line's event as plain values, or its complaint."""

    def plain(event):
        if isinstance(event, InvalidInput):
            return str(event)
        fields = json.loads(encode_event(event))
        return {name: value for name, value in fields.items() if value is not None}

    def read(content, name="events"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_events(path) as file:
            entries = [(line, plain(event)) for line, event in file]
            assert file.bytes_read == file.size == path.stat().st_size
            assert [(line, plain(event)) for line, event in file] == entries
        return entries

    return read


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        f"\n\n{GOOD}\n  \n{GOOD}",
        f"\n[\n{GOOD},\n\n{GOOD}\n]\n",
        "\naccount,function\na,f\n,\na,f\n",
        '\n Account ; "FUNCTION";\na ; f;\n\n"a";f;\n',
        "sep=;\naccount;function\na;f\n\na;f",
        "\t\nfunction\taccount\nf\ta\n\nf\ta",
    ],
)
def test_files_as_people_save_them(read, mark, newline, text):
    assert read(mark + text.replace("\n", newline)) == [(3, PLAIN), (5, PLAIN)]


@pytest.mark.parametrize("text", ["", "\n \n", "[ ]", "account,function\n"])
def test_no_events(read, text):
    assert read(text) == []


def test_a_bad_line_spares_its_neighbours(read):
    bad = [b"oops", b'{"acount": "a"}', b'{"account": "\xe9"}', b"x" * (2 * MAX_EVENT_CHARS + 5)]
    entries = dict(read(b"\n".join([*bad, GOOD.encode()]), "events.jsonl"))
    for line, words in enumerate(["not JSON", "`account`", "UTF-8", "longer than"], 1):
        assert words in entries[line]
    assert entries[5] == PLAIN


@pytest.mark.parametrize("window", range(105, 125))
def test_an_array_reads_alike_wherever_the_window_ends(read, monkeypatch, window):
    monkeypatch.setattr(files, "MAX_EVENT_CHARS", window)
    events = [PLAIN | {"data": ['],"\\é', 10**number]} for number in range(22)]
    text = "[" + " " * 300 + ",\n".join(json.dumps(event) for event in events) + "]"
    assert read(text) == list(enumerate(events, 1))


def test_csv_cells(read):
    text = (
        "account,function,id,delay,Max Attempts,data,to,Zip Code\n"
        'a,f,007,5m,3.0,"{""n"": 12345678901234567890123}","x\ny",01234\n'
        "a,f,,,,,,1\n"
    )
    data = {"n": 12345678901234567890123, "to": "x\ny", "Zip Code": "01234"}
    assert read(text) == [
        (2, PLAIN | {"id": "007", "delay": 300, "max_attempts": 3, "data": data}),
        (4, PLAIN | {"data": {"to": "", "Zip Code": "1"}}),
    ]


def test_csv_of_mixed_types(read):
    text = "type,account,function,to,paused\n,a,f,,\nMove,a,,pro,\nconfigure,a,,,TRUE\n"
    assert [event for _, event in read(text)] == [
        PLAIN,
        {"type": "move", "account": "a", "to": "pro"},
        {"type": "configure", "account": "a", "paused": True},
    ]


def test_the_largest_data_fits_a_cell(read):
    data = "x" * (MAX_DATA_BYTES - 2)
    assert read(f'account,function,data\na,f,"""{data}"""') == [(2, PLAIN | {"data": data})]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (b"a,f", "2 cells"),
        (b"a,f,,,,surplus", "no column name"),
        (b",f,,,", "`account`"),
        (b"a,f,soon,,", "not a duration"),
        (b"a,f,,hello,", "`data` is 'hello': not JSON"),
        (b"a,f,,[1],", "must be a JSON object"),
        (b'a,f,,"{""note"":1}",', "both a column"),
        (b"a,f,,,caf\xe9", "UTF-8"),
        (b"a,f,caf\xe9,,", "UTF-8"),
        (b"Account,function,delay,data,note", "header is repeated"),
    ],
)
def test_a_bad_row_spares_its_neighbours(read, row, words):
    bad, good = read(b"account,function,delay,data,note\n" + row + b"\na,f,,,n\n")
    assert bad[0] == 2 and words in bad[1]
    assert bad[1].encode()
    assert good == (3, PLAIN | {"data": {"note": "n"}})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD.encode("utf-16"), "not UTF-8"),
        ("account,function".encode("utf-32"), "not UTF-8"),
        ("account,function,ID, id\n", "line 1: two columns are named 'id'"),
        ("Report\naccount,function\n", "line 1: .*`account` column"),
        ('account,function\na,f\na,"f\na,f\n', "line 3: not CSV"),
        ("account,function\n" + "," * (MAX_EVENT_CHARS + 1), "line 2: the row is longer"),
        ('account,function\na,"' + "x\n" * MAX_EVENT_CHARS, "line 2: the row is longer"),
        (f"[{GOOD},\n{GOOD}", "line 2: expected `,`"),
        (f"[{GOOD},\n]", "line 2: not JSON"),
        (f"[{GOOD}]\n[{GOOD}]", "line 2: there is more"),
        ('["' + "x" * 3 * MAX_EVENT_CHARS, "line 1: the event is longer"),
        ("[" * 100_000, "nested too deep"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_damage_that_cannot_be_skipped(read, content, words):
    with pytest.raises(InvalidInput, match=words):
        read(content)


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(GOOD.encode())))
    with open_events("-") as file:
        assert [entry.event.account for entry in [*file, *file]] == ["a", "a"]


def test_a_missing_file(tmp_path):
    with (
        pytest.raises(InvalidInput, match=r"cannot read .*nothing"),
        open_events(tmp_path / "nothing"),
    ):
        pass

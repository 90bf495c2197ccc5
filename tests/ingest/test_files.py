import io
import json
import re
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


@pytest.mark.parametrize(
    "title",
    [
        "Jobs for May",
        "Account",
        "Account,acme",
        'The 5" list; draft',
        '"Jobs, all",,\nBy Ada,,\n,,',
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_the_header_may_follow_a_title(read, title, separator):
    text = f"{title}\n" + "account,function,id\na,f,7\n".replace(",", separator)
    assert read(text) == [(title.count("\n") + 3, PLAIN | {"id": "7"})]


@pytest.mark.parametrize(
    ("title", "field"),
    [
        *[(each, "delay") for each in ("dealy", "Dely", "delai", "dellay", "delays")],
        *[(each, "priority") for each in ("prority", "priorty", "Prioirty")],
        *[(each, "max_attempts") for each in ("max_atempts", "maxAttempts", "Max Attempt")],
        *[(each, "delay") for each in ("Delay (s)", "delay_seconds", "Delay in minutes")],
        ("Priority [1-5]", "priority"),
        ("debounceMs", "debounce"),
        ("debouce", "debounce"),
        ("singelton", "singleton"),
        ("start_witin", "start_within"),
        ("kye", "key"),
        ("teir", "tier"),
        ("evn", "env"),
        ("tpye", "type"),
        ("dta", "data"),
    ],
)
def test_a_near_miss_of_a_field_is_refused_unless_it_is_marked_as_data(read, title, field):
    shown = re.escape(title)
    with pytest.raises(InvalidInput, match=f"line 1: .*'{shown}'.*`{field}`.*`data.{shown}`"):
        read(f"account,function,{title}\na,f,5\n")
    assert read(f"account,function,data.{title}\na,f,5\n") == [(2, PLAIN | {"data": {title: "5"}})]


def test_ordinary_columns_are_data(read):
    titles = (
        "date,email,name,amount,count,day,days,time,timer,title,text,delta,relay,action,bounce,"
        "single,attempts,account_id,Account Name,discount,uid,idx,en,alt,max_days,data1,key2,group"
    )
    text = f"account,function,{titles}\na,f{',x' * len(titles.split(','))}\n"
    assert read(text) == [(2, PLAIN | {"data": dict.fromkeys(titles.split(","), "x")})]


def test_any_name_can_be_data(read):
    text = (
        "type,account,function,id,every,delay,data.delay,Data.Type,data.a.b\n"
        ",a,f,,,5,long,x,\nschedule,a,f,s,60,,,y,z\ncancel,a,f,c,,,,,\ncancel,a,f,c,,,x,,\n"
    )
    enqueue, schedule, cancel, wrong = (event for _, event in read(text))
    assert enqueue == PLAIN | {"delay": 5, "data": {"delay": "long", "Type": "x", "a.b": ""}}
    assert schedule["data"] == {"delay": "", "Type": "y", "a.b": "z"}
    assert cancel == PLAIN | {"type": "cancel", "id": "c"}
    assert "unknown field `data`" in wrong


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [("priority", "+3", 3), ("priority", "-2.0", -2), ("debounce", "5s", 5), ("id", "1E5", "1E5")],
)
def test_a_column_is_its_field(read, column, cell, value):
    assert read(f"account,function,key,{column}\na,f,k,{cell}") == [
        (2, PLAIN | {"key": "k", column: value})
    ]


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("priority", "9"),
        ("priority", "high"),
        ("priority", "1.5"),
        ("singleton", "yes"),
        ("debounce", "TRUE"),
        ("start_within", "0"),
        ("delay", "-5"),
        ("delay", "1.000"),
        ("delay", "1,500"),
        ("delay", "1E999"),
        ("at", "01/02/2030"),
        ("at", "2030-01-02 03:04:05"),
        ("type", "invoice"),
        ("v", "0"),
        ("id", "1.23457E+15"),
        ("cron", "@daily"),
        ("every", "5m"),
    ],
)
def test_a_bad_value_names_its_line_and_column(read, column, cell):
    ((line, complaint),) = read(f"account;function;key;{column}\na;f;k;{cell}")
    assert line == 2 and isinstance(complaint, str) and f"`{column}`" in complaint


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("delay", "2,5", 2.5),
        ("delay", "0,125", 0.125),
        ("delay", "1.5000", 1.5),
        ("delay", "1.500E+03", 1500),
        ("max_attempts", "3,00", 3),
        ("priority", "\N{MINUS SIGN}1", -1),
    ],
)
def test_numbers_as_spreadsheets_write_them(read, column, cell, value):
    assert read(f"account;function;{column}\na;f;{cell}") == [(2, PLAIN | {column: value})]


def test_a_limit_can_be_lifted(read):
    ((_, event),) = read("type,account,concurrency\nconfigure,a,None")
    assert event == {"type": "configure", "account": "a", "concurrency": "none"}


@pytest.mark.parametrize("form", ["{}", "[{}]"])
@pytest.mark.parametrize(
    ("member", "words"),
    [
        ('"dealy": 5', "nearest known one is `delay`"),
        ('"priority": 9', "`priority`"),
        ('"delay": 60, "delay": 0', "`delay` is given twice"),
        ('"account": "b"', "`account` is given twice"),
    ],
)
def test_json_means_what_it_says(read, form, member, words):
    ((line, complaint),) = read(form.format(f"{GOOD[:-1]}, {member}}}"))
    assert line == 1 and isinstance(complaint, str) and words in complaint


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
        (GOOD.encode("utf-16"), "line 1: expected UTF-8"),
        ("account,function".encode("utf-32"), "line 1: expected UTF-8"),
        ("account,function,Email,data.Email\n", "line 1: two columns are named 'Email'"),
        ("account,function,data.\n", "line 1: .*`data.`"),
        ("Jobs\nacount,function\n", "line 2: .*'acount'.*`account`"),
        ("a,f\naccount,function\nb,f\n", "line 2: .*line 1 looks like an event"),
        ("x\n" * 21 + "account,function\n", "line 1: .*`account` and `function`"),
        ("account,function,ID, id\n", "line 1: two columns are named 'id'"),
        ("\nReport\ncustomer,function\n", "line 2: .*`account` and `function`.*'Report'"),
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


def test_each_tag_has_a_column_and_one_named_tags_is_ambiguous(read):
    text = 'account,function,Tags.1,tags.2,data.tags,tag\na,f," order:1,2",007,x,y\na,f,,,x,y\n'
    data = {"data": {"tags": "x", "tag": "y"}}
    assert read(text) == [(2, PLAIN | data | {"tags": ["order:1,2", "007"]}), (3, PLAIN | data)]
    with pytest.raises(InvalidInput, match=r"`tags\.1`.*`data\.Tags`"):
        read("account,function,Tags\na,f,red\n")
    [(_, error)] = read("account,function,tags.1\na,f,1.23457E+15\n")
    assert "rounded" in error

"""What `send` makes of a file."""

import gzip
import io
import json
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchsender.cli.events import Events, source

from .support import bodies, stored

VALUES = [
    '{"n":1.10,"big":123456789012345678901234567890}',
    '"é\u2028,]\\""',
    "null",
    "1e999",
    "[]",
]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(VALUES),
        "\ufeff" + "\r\n\r\n".join(VALUES) + "\r\n",
        "\r".join(VALUES),
        "\n \t\n" + " \n\ufeff".join(VALUES) + "\n\n",
        " ".join(VALUES),
        "\r\n".join(VALUES).replace(":", ":\r\n  "),
        "".join(f"\x1e{value}\n" for value in VALUES),
        f"[{','.join(VALUES)}]\n",
        "\ufeff\r\n[\r\n  " + ",\r\n  ".join(VALUES).replace(":", ":\r\n ") + "\r\n]\r\n\r\n",
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_values_arrive_as_written_however_the_file_was_saved(cli, tmp_path, text, pack):
    (tmp_path / "events").write_bytes(pack(text.encode()))
    assert cli("send", "events") == (0, "Sent 5 messages.\n", "")
    assert bodies() == VALUES
    assert {each.format.content_type for each in stored()} == {"application/json"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (b"[1,2]\n\n[3]\n", [], ["[1,2]", "[3]"]),
        (b"[1,2]\n", [], ["1", "2"]),
        (b"[1,2]\n", ["--format", "lines"], ["[1,2]"]),
        (b"[1,\n 2]\n[3][4]", ["--format", "lines"], ["[1,2]", "[3]", "[4]"]),
        (b"[1,\n 2]\n[3][4]", ["--format", "array"], ["1", "2", "3", "4"]),
        (b" [ ]", [], []),
        (b"", [], []),
    ],
)
def test_lines_of_arrays_are_not_one_array(cli, text, options, expected):
    assert cli("send", "-", *options, stdin=text).code == 0
    assert bodies() == expected


@pytest.mark.parametrize(
    ("text", "complaint", "sent", "rest"),
    [
        (b"1\r\n\r\n{oops}\r\n4", "line 3 is not JSON", 1, "line 3"),
        (b"1\nNaN\n", "line 2 is not JSON: it has NaN", 1, "line 2"),
        ('1\n"é"\n'.encode("latin-1"), "line 2 is not UTF-8", 1, "line 2"),
        ("1\n".encode("utf-16"), "line 1 is not UTF-8", 0, "line 1"),
        ("1\n".encode("utf-16-le"), "UTF-16", 0, "line 1"),
        (b"1\n" + b"[" * 100_000, "line 2 is nested too deeply", 1, "line 2"),
        (b'1\n"' + b"x" * 2**24, "line 2 is longer than 16 MiB", 1, "line 2"),
        (b'1\n"\\ud83d"\n', "line 2 has a lone surrogate", 1, "line 2"),
        (b'"\\ud83d\\ude00"\n"\\ude00 x"\n', "line 2 has a lone surrogate", 1, "line 2"),
        (b'["\\\\ud83d",\n"\\uD83D"]', "item 2, on line 2, has a lone surrogate", 1, "item 2"),
        (b"id,full name\n1,Ann\n", "line 1 is not JSON: it looks like CSV", 0, "line 1"),
        (b'"id";"name"\n', "it looks like CSV", 0, "line 1"),
        (b"1\t2\n", "it looks like CSV", 0, "line 1"),
        (b"PK\x03\x04", "is a ZIP archive", 0, "line 1"),
        (b"1\n{'a': 1}\n", "line 2 is not JSON: it has single quotes", 1, "line 2"),
        (b'{"a": 1},\n{"a": 2}', "line 1 is not JSON: a comma follows it", 0, "line 1"),
        (b'1\n{"a":\n{}\n{}\n', "line 2 is not JSON: it is cut short", 1, "line 2"),
        (b'{\n "a": 1\n}\n{\n "a": x\n}', "invalid character on line 5", 1, "line 4"),
        (b'{"a":1}{"a":x}{}', "item 2, on line 1, is not JSON", 1, "item 2"),
        (gzip.compress(b"1\n23")[:-4], "line 2: the gzip data is truncated", 1, "line 2"),
        (gzip.compress(b"1\n") + b"junk", "line 2: the gzip data is damaged", 1, "line 2"),
        (b"[1,\n\n 2 3,4]", "item 2, on line 3, is not JSON", 1, "item 2"),
        (b"[1,,2]", "item 2, on line 1, is not JSON", 1, "item 2"),
        (b"[1,\n23", "item 2, on line 2, is cut short", 1, "item 2"),
        (b'[1,\n"a,\n"b"]', "item 2, on line 2, is cut short", 1, "item 2"),
        (b"[1,\n2]\n\n3", "line 4 follows the array's end", 2, "item 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_ends_it(cli, text, complaint, sent, rest):
    result = cli("send", "-", stdin=text)
    assert result.code == 1
    assert complaint in result.err
    assert result.out.startswith(f"Sent {sent} message")
    assert result.out.endswith(f"Not sent: {rest.replace(' ', 's ')} to the end.\n")
    assert len(bodies()) == sent


def test_bad_lines_can_be_skipped(cli):
    result = cli("send", "-", "--skip-bad", stdin=b"1\nsecret\n3\n{\n")
    assert (result.code, result.out) == (1, "Sent 2 messages.\nSkipped 2 bad lines.\n")
    assert [line[:13] for line in result.err.splitlines()] == ["Error: line 2", "Error: line 4"]
    assert "secret" not in result.err
    assert bodies() == ["1", "3"]


def test_a_key_is_text_or_a_number_as_written(cli):
    lines = b'{"a":{"b":"\\u00e9"}}\n{"a.b": 1.10 }\n{"a":{"b":null}}\n{"a":1}\n[]'
    result = cli("send", "-", "--key", "a.b", "--skip-bad", stdin=lines)
    assert [each.key for each in stored()] == ["é", "1.10"]
    assert "line 3 cannot be sent: its field 'a.b' is no key" in result.err
    assert result.err.count("it has no field 'a.b'") == 2


json_values = st.recursive(
    st.none() | st.integers() | st.text('[]{},"\\\n é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[}"\\'), inner),
    max_leaves=8,
)


@given(st.lists(json_values), st.sampled_from([None, 1]), st.integers(1, 9))
def test_an_array_may_be_cut_anywhere_between_reads(values, indent, piece):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "PIECE", piece)
        found = Events(io.BytesIO(json.dumps(values, indent=indent).encode()))
        assert [json.loads(event.body) for event in found] == values


@pytest.mark.parametrize("separator", [",", ",\n"])
def test_a_huge_array_is_never_in_memory(tmp_path, separator):
    item = json.dumps({"text": "x" * 10_000})
    (tmp_path / "huge").write_text(f"[{separator.join([item] * 4000)}]")
    tracemalloc.start()
    try:
        with open("huge", "rb") as file:
            assert sum(event.body == item.encode() for event in Events(file)) == 4000
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


class Pipe:
    """Gives one piece for each read, and fails the test if it is asked for one too many."""

    def __init__(self, *pieces):
        self.pieces = list(pieces)

    def read(self, size):
        assert self.pieces, "the reader waited for more than it needed"
        return self.pieces.pop(0)


def read(text, **options):
    """The values that would be sent, and the faults."""
    found = list(Events(io.BytesIO(text.encode()), **options))
    values = [json.loads(event.body) for event in found if not event.fault]
    return values, [event.fault for event in found if event.fault]


@given(
    st.lists(json_values), st.sampled_from([None, 0, 2]), st.sampled_from(" \n"), st.integers(1, 9)
)
def test_values_may_be_cut_anywhere_between_reads(values, indent, separator, piece):
    text = separator.join(json.dumps(value, indent=indent) for value in values)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "PIECE", piece)
        assert read(text, layout="lines", skip_bad=True) == (values, [])
        wrapper = json.dumps({"before": values, "a": {"b": values}, "after": 1}, indent=indent)
        assert read(wrapper * 2, items_field="a.b") == (values * 2, [])


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_every_member_of_a_gzip_is_read(monkeypatch, piece):
    monkeypatch.setattr(source, "PIECE", piece)
    members = [gzip.compress(part) for part in (b"1\n" * 600 + b"2", b"", b"3\n")]
    found = Events(io.BytesIO(members[0] + members[1] + b"\0\0" + members[2] + b"\0"))
    assert [event.body for event in found] == [b"1"] * 600 + [b"23"]


def test_a_gzip_that_is_cut_anywhere_gives_whole_values_and_says_so():
    lines = [str(7**power).encode() for power in range(20)]
    packed = gzip.compress(b"\n".join(lines))
    for size in range(2, len(packed)):
        *good, last = Events(io.BytesIO(packed[:size]), skip_bad=True)
        assert [event.body for event in good] == lines[: len(good)]
        assert last.is_fatal
        assert f"line {len(good) + 1}: the gzip data is truncated" in last.fault


def flushed(text):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(text) + packer.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    ("piece", "options"),
    [
        (b'{"a":1}\n', {}),
        (b'{\n  "a": 1\n}\n', {"skip_bad": True}),
        (b'{"a":1}{', {}),
        (b'{"a":2,\n{"a":1}\n', {"skip_bad": True}),
        (b'{"r": [{"a":1},', {"items_field": "r"}),
        (flushed(b'{"a":1}\n'), {}),
        (gzip.compress(b"\n") + gzip.compress(b'{"a":1}\n'), {}),
    ],
    ids=range(7),
)
def test_an_event_does_not_wait_for_more_of_a_pipe(piece, options):
    assert next(each.body for each in Events(Pipe(piece), **options) if each.body) == b'{"a":1}'


def test_an_error_does_not_wait_for_more_of_a_pipe():
    assert "line 1 is not JSON" in next(iter(Events(Pipe(b"{oops\n")))).fault


@pytest.mark.parametrize("start", [b'{"a": [\n', b'{"a": "', b"{oops\n", b'[{"a": ['])
def test_an_endless_value_is_refused_at_the_limit(start):
    piece = b"  " + b"1" * 2**18 + (b",\n" if start.endswith(b"\n") else b",")
    [event] = Events(Pipe(start, *[piece] * 66), skip_bad=True)
    assert "is longer than 16 MiB" in event.fault


NESTED = {"one": [7], "texts": ["x", 'y"]'], "objects": [{"a": 1}, {}], "inner": {"b": [[2]]}}
AROUND = [{"n": [1]}, {"n": {"m": 2}}, {"n": 3}]


def damaged(text, lose_lines=True):
    """Cut short at each character, and without each character or line."""
    lines = text.split("\n")
    versions = [text[:at] for at in range(1, len(text))]
    versions += [text[:at] + text[at + 1 :] for at in range(len(text))]
    if lose_lines:
        versions += ["\n".join(lines[:at] + lines[at + 1 :]) for at in range(len(lines))]
    for version in filter(None, versions):
        try:
            json.loads(version)
        except ValueError:
            yield version


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_broken_value_is_skipped_whole_and_its_neighbours_are_sent(indent):
    first, *rest = (json.dumps(value, indent=indent) for value in AROUND)
    for broken in damaged(json.dumps(NESTED, indent=indent)):
        values, faults = read("\n".join([first, broken, *rest]), skip_bad=True)
        assert values == AROUND, broken
        assert faults


def test_a_broken_value_with_no_indentation_gives_no_fragment():
    for broken in damaged(json.dumps(NESTED, indent=0), lose_lines=False):
        if broken.startswith("{"):
            values, faults = read(f"{broken}\n", skip_bad=True)
            assert (values, bool(faults)) == ([], True), broken


def test_an_input_that_begins_inside_a_value_gives_no_fragment():
    lines = json.dumps(NESTED, indent=2).split("\n")
    for start in range(1, len(lines)):
        assert read("\n".join([*lines[start:], "{}"]), layout="lines", skip_bad=True)[0] == [{}]


@pytest.mark.parametrize(
    "line", ["404 not found", "[1] [INFO] up", '"a": 1', '{"a": 1}, "b": 2}', "up, at last", "1,2"]
)
def test_a_line_that_only_begins_as_json_gives_no_event(line):
    values, faults = read(f"{{}}\n{line}\n{line}\n{{}}\n", skip_bad=True)
    assert (values, [fault[:6] for fault in faults]) == ([{}, {}], ["line 2", "line 3"])


def test_lines_that_each_could_continue_the_last_are_named_one_by_one():
    values, faults = read('{"a":\n' * 10_000 + "{}\n", skip_bad=True)
    assert (values, len(faults)) == ([{}], 10_000)


@pytest.mark.parametrize("form", ['[1,"{}",2]', '1 \n{{"a":"{}"}}\n2', '1\n{{\n "a": "{}"\n}}\n2'])
def test_a_lone_surrogate_costs_only_its_own_value(form):
    values, [fault] = read(form.format("\\ud83d"), skip_bad=True)
    assert values == [1, 2]
    assert "lone surrogate" in fault


def test_csv_is_refused_and_not_skipped_row_by_row(cli):
    result = cli("send", "-", "--skip-bad", stdin=b'id,note\n1,"a\n2\nb"\n')
    assert result.out == "Sent 0 messages.\nNot sent: lines 1 to the end.\n"
    assert result.err.count("it looks like CSV") == 1


def test_the_items_of_several_wrappers_arrive_as_written(cli):
    wrapper = f'{{"id": "]", "Records": [{",".join(VALUES)}], "more": {{"Records": [1]}}}}'
    result = cli("send", "-", "--items", "Records", stdin=gzip.compress(wrapper.encode()) * 2)
    assert result == (0, "Sent 10 messages.\n", "")
    assert bodies() == VALUES * 2


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        (rb'{"a": "secret", "\u001b[2J": 1}', r"its fields are 'a', '\x1b[2J'"),
        (b'{"r": null}', "the object on line 2 has no array in its field 'r'"),
        (b"[2]", "line 2 is not an object"),
        (b'{"r": [{"a": [2,', "item 2, on line 2, is cut short"),
        (b'{"r" [2]}', "line 2 is not JSON: ':' is missing"),
        (b'{"r": []', "line 2 is cut short"),
    ],
)
def test_what_is_wrong_with_a_wrapper_is_named(cli, second, complaint):
    result = cli("send", "-", "--items", "r", stdin=b'{"r": [1]}\n' + second)
    assert (result.code, result.out) == (1, "Sent 1 message.\nNot sent: items 2 to the end.\n")
    assert complaint in result.err
    assert "secret" not in result.err


def test_a_wrapper_without_the_field_can_be_skipped(cli):
    result = cli("send", "-", "--items", "r", "--skip-bad", stdin=b'{"r":[1]}{"a":2}{"r":[3,x]}')
    assert bodies() == ["1", "3"]
    assert result.out.endswith("Not sent: items 3 to the end.\n")


@pytest.mark.parametrize(("field", "count"), [("Records", 2000), ("records", 0)])
def test_a_huge_gzipped_wrapper_is_never_in_memory(field, count):
    packed = gzip.compress(json.dumps({"Records": ["x" * 10_000] * 2000}).encode(), 1)
    tracemalloc.start()
    try:
        faults = [event.fault for event in Events(io.BytesIO(packed), items_field=field)]
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert faults.count(None) == count
    assert all("its fields are 'Records'" in fault for fault in faults if fault)

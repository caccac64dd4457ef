"""What `send` makes of a file."""

import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchsender.cli import events
from batchsender.cli.events import Events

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
        f"[{','.join(VALUES)}]\n",
        "\ufeff\r\n[\r\n  " + ",\r\n  ".join(VALUES).replace(":", ":\r\n ") + "\r\n]\r\n\r\n",
    ],
)
def test_values_arrive_as_written_however_the_file_was_saved(cli, tmp_path, text):
    (tmp_path / "events").write_bytes(text.encode())
    assert cli("send", "events") == (0, "Sent 5 messages.\n", "")
    assert bodies() == VALUES
    assert {each.format.content_type for each in stored()} == {"application/json"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (b"[1,2]\n\n[3]\n", [], ["[1,2]", "[3]"]),
        (b"[1,2]\n", [], ["1", "2"]),
        (b"[1,2]\n", ["--format", "lines"], ["[1,2]"]),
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
        patch.setattr(events, "PIECE", piece)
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

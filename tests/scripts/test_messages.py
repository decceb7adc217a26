import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from subflows.scripts.messages import BadMessage, Lines, TooDeep, check, parse
from subflows_sandbox.shared.channel import frame

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
PIECES = ["[", "]", "{", "}", ",", ":", '"', '"log"', "1", "1e999", "NaN", '"\\ud800"', '"\\ud83d\\ude42"', "9" * 5000]
almost = st.lists(st.sampled_from(PIECES), max_size=6).map(lambda pieces: f'["log",{"".join(pieces)}]'.encode())


@given(st.binary() | almost | values.map(lambda value: json.dumps(value).encode()))
def test_any_bytes_are_refused_or_give_json_that_can_be_written_again(line):
    try:
        kind, arguments = parse(line, 10)
    except BadMessage:
        return
    again = json.dumps([kind, *arguments], allow_nan=False, ensure_ascii=False).encode()
    assert (type(kind), json.loads(again)) == (str, json.loads(line))


@given(st.lists(st.tuples(st.text(), st.lists(values, max_size=3)), max_size=4), st.integers(1, 50))
def test_messages_arrive_whole_however_the_stream_is_cut(sent, size):
    stream, lines = b"".join(frame([kind, *arguments]) for kind, arguments in sent), Lines(10**6)
    chunks = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert [parse(line, 100) for chunk in chunks for line in lines.feed(chunk)] == sent


@given(st.integers(1, 30), st.sampled_from([b"", b"\n"]))
def test_a_long_line_is_refused_whether_or_not_it_ends(size, end):
    stream, lines = b"a" * 21 + end, Lines(20)
    with pytest.raises(BadMessage, match="longer than 20"):
        [lines.feed(stream[start : start + size]) for start in range(0, len(stream), size)]


@given(st.integers(1, 70), st.sampled_from(["returned", "returned2", "log"]), st.integers(0, 50))
def test_only_the_named_kind_of_message_may_be_longer(size, kind, length):
    message = frame([kind, "a" * length])
    stream, lines = frame(["returned", "a" * 20]) + message, Lines(20, {"returned": 40})
    chunks = [stream[start : start + size] for start in range(0, len(stream), size)]
    limit = 40 if kind == "returned" else 20
    if len(message.rstrip()) <= limit:
        assert b"\n".join(line for chunk in chunks for line in lines.feed(chunk)) == stream.rstrip()
    else:
        with pytest.raises(BadMessage, match=f"longer than {limit}"):
            [lines.feed(chunk) for chunk in chunks]


@pytest.mark.parametrize(("depth", "cap"), [(20, 10), (100_000, 10), (100_000, None)])
def test_deep_nesting_is_refused(depth, cap):
    with pytest.raises(TooDeep):
        parse(b'["log",' + b"[" * depth + b"]" * depth + b"]", cap)


@pytest.mark.parametrize("arguments", [[], [1], [True, "a"], [1.0, "a"], [1, 2], [1, "a", None]])
def test_arguments_must_have_exactly_their_types(arguments):
    with pytest.raises(BadMessage):
        check("log", arguments, [int, (str, type(None))])

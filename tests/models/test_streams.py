import json
from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from subflows.models.wire import streams
from subflows.models.wire.failures import ReplyTooLarge
from subflows.models.wire.streams import Event, EventReader
from subflows.models.wire.tool_calls import ToolCallAssembler

NAMES = ("stock", "stock_level", "order", "ping")
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def cut(whole, places):
    edges = sorted({0, len(whole), *(place % (len(whole) + 1) for place in places)})
    return [whole[start:end] for start, end in pairwise(edges)]


@seeded
@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 200)))
def test_events_are_the_same_however_the_bytes_are_cut(newline, places):
    lines = ['\ufeffdata: {"a": "é\u2028"}', 'data:{"b": 1}', "", ": hi", "event: x", 'data: {"c":', "data: 2}", ""]
    reader = EventReader()
    pieces = cut(newline.join([*lines, "error: no", "data: [DONE]"]).encode(), places)
    events = [event for piece in pieces for event in reader.feed(piece)] + reader.end()
    assert events == [
        Event("", {"a": "é\u2028"}),
        Event("", {"b": 1}),
        Event("x", {"c": 2}),
        Event("error", "no"),
        Event("", "[DONE]"),
    ]


@pytest.mark.parametrize("piece", [b"x" * 100, b"data: [" + b"1," * 50 + b"\n", b": padding" * 10 + b"\n"])
def test_a_line_an_event_or_a_stream_that_never_ends_is_refused(monkeypatch, piece):
    monkeypatch.setattr(streams, "MAX_REPLY", 1000)
    monkeypatch.setattr(streams, "MAX_STREAM", 5000)
    reader = EventReader()
    with pytest.raises(ReplyTooLarge):
        [reader.feed(piece) for _ in range(60 if piece.startswith(b":") else 11)]


def assemble(*deltas):
    assembler = ToolCallAssembler(NAMES)
    for index, id, name, arguments in deltas:
        assembler.add(index=index, id=id, name=name, arguments=arguments)
    return [(call.name, call.arguments) for call in assembler.calls()]


texts = st.text('{}"\\ :a', max_size=6)
values = st.recursive(texts | st.integers(0, 9), lambda inner: st.dictionaries(texts, inner, max_size=2), max_leaves=4)


@seeded
@given(
    calls=st.lists(st.tuples(st.sampled_from(NAMES), values, st.lists(st.integers(0, 60))), min_size=1, max_size=3),
    indexes=st.sampled_from(["right", "missing", "same", "first only"]),
    ids=st.sampled_from(["first only", "every delta", "missing", "same", "changing"]),
    names=st.sampled_from(["first only", "every delta", "pieces"]),
    arguments=st.sampled_from(["pieces", "cumulative", "object", "braces first", "repeated"]),
)
def test_any_mix_of_slips_gives_the_calls_that_the_model_made(calls, indexes, ids, names, arguments):
    if arguments in ("braces first", "repeated") and names != "first only":
        ids, indexes, names = "every delta", "right", "every delta"  # otherwise it reads as two calls
    deltas, expected = [], []
    for number, (name, value, places) in enumerate(calls):
        whole = {"n": number, "value": value}
        text = json.dumps(whole)
        expected.append((name, text))
        pieces = cut(text, places)
        pieces = {
            "pieces": pieces,
            "cumulative": ["".join(pieces[: end + 1]) for end in range(len(pieces))],
            "object": [whole],
            "braces first": ["{}", *pieces],
            "repeated": [*pieces, text],
        }[arguments]
        assume(len(pieces) > 1 or (ids, names) != ("changing", "every delta"))  # that is two calls as well
        heads = [name[:2], name[2:]] if names == "pieces" else [name]
        parts = [(head, "") for head in heads] + [(name if names == "every delta" else None, p) for p in pieces]
        for at, (head, piece) in enumerate(parts):
            first = at == 0
            index = {"right": number, "same": 0, "first only": number if first else None}.get(indexes)
            id = {
                "first only": f"c{number}" if first else None,
                "every delta": f"c{number}",
                "same": "c",
                "changing": f"c{number}-{at}",
            }.get(ids)
            deltas.append((index, id, head, piece))
    assert assemble(*deltas) == expected


A, B = '{"a": 1}', '{"a": 2}'


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        pytest.param(
            [(0, "x", "stock", ""), (1, "y", "order", ""), (0, None, None, A), (1, None, None, B)],
            [("stock", A), ("order", B)],
            id="interleaved",
        ),
        pytest.param(
            [(0, "x", "stock", ""), (0, "y", "stock", ""), (0, "x", None, A), (0, "y", None, B)],
            [("stock", A), ("stock", B)],
            id="interleaved on one index",
        ),
        pytest.param(
            [(0, "x", "stock", ""), (1, None, None, A), (1, "y", "order", ""), (2, None, None, B)],
            [("stock", A), ("order", B)],
            id="an index that moves",
        ),
        pytest.param([(0, "x", None, A), (0, None, "stock", None)], [("stock", A)], id="the name comes last"),
        pytest.param([(0, "x", "stock", ""), (0, "x", "stock_level", A)], [("stock_level", A)], id="cumulative name"),
        pytest.param([(0, None, "ping", ""), (0, None, "stock", A)], [("ping", ""), ("stock", A)], id="no arguments"),
        pytest.param([(0, "x", "stock", A), (1, "x", "stock", A)], [("stock", A)], id="one call sent twice"),
        pytest.param([(0, "x", "stock", A), (1, "y", "stock", A)], [("stock", A)] * 2, id="two equal calls"),
        pytest.param([(0, "x", "stock", A), (0, None, None, "{}")], [("stock", A)], id="braces last"),
        pytest.param([(0, "x", "stock", A), (1, None, None, "")], [("stock", A)], id="an empty delta"),
        pytest.param([(0, "x", "stock", A), (0, None, None, B)], [("stock", A + B)], id="two readings stay"),
        pytest.param([(0, "x", "stock", A), (1, "y", None, B)], [("stock", A), ("", B)], id="no name is invented"),
        pytest.param([(0, "x", "stock", '{"a": ')], [("stock", '{"a": ')], id="no end is invented"),
    ],
)
def test_a_slip_is_repaired_only_where_it_has_one_reading(deltas, expected):
    assert assemble(*deltas) == expected

import json

import jsonschema
import pytest

from subflows.models import wire
from subflows.models.protocol import EMIT_RESULT, Reply, Request, ToolCall

INTEGER = {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER}, "required": ["x"]}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


def request(schema, messages=()):
    return Request("job", "job", "", messages, output_schema=schema)


@pytest.mark.parametrize(
    "schema",
    [
        True,
        False,
        {},
        INTEGER,
        {"anyOf": [POINT, {"type": "null"}]},
        {"type": "array", "items": {"$ref": "#"}},
        {
            "type": "array",
            "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/result"}]},
            "$defs": {"result": INTEGER},
        },
        {"type": "array", "prefixItems": [INTEGER, {"$ref": "#/prefixItems/0"}]},
        {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
        {"$ref": "#/definitions/list", "definitions": {"list": {"type": "array", "items": {"$ref": "#"}}}},
        {"$id": "urn:example:list", "type": "array", "items": {"$ref": "#"}},
        {"type": ["object", "null"], "properties": {"const": {"$ref": "#"}}},
        {"const": {"$ref": "#"}},
    ],
    ids=json.dumps,
)
def test_a_wrapped_schema_takes_just_what_the_original_does(schema):
    sent = wire.body(request(schema), "tool")["tools"][0]["function"]["parameters"]
    original, wrapped = jsonschema.Draft202012Validator(schema), jsonschema.Draft202012Validator(sent)
    assert sent["type"] == "object"
    scalars_and_lists = [None, 1, "a", [], [[]], [1, 2], [1, "a"], [[1]]]
    objects = [{"x": 1}, {"kids": [{}]}, {"kids": [1]}, {"const": None}, {"const": 1}, {"$ref": "#"}]
    for value in scalars_and_lists + objects:
        assert wrapped.is_valid({"result": value}) == original.is_valid(value), value


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        (' { "result" : 0.10000000000000000001 }\n', "0.10000000000000000001"),
        ('{"result": {"result": "}"}}', '{"result": "}"}'),
        ("[1]", "[1]"),
        ('{"result": [1', '{"result": [1'),
        ('{"result": 1, "more": 2}', '{"result": 1, "more": 2}'),
    ],
)
def test_only_a_whole_envelope_is_opened(said, answer):
    reply = wire.unwrap(Reply(said, [ToolCall(EMIT_RESULT, said), ToolCall("other", said)]), request(True), "tool")
    assert [reply.text, *(call.arguments for call in reply.tool_calls)] == [answer, answer, said]


@pytest.mark.parametrize(("schema", "mode"), [(None, "tool"), (POINT, "native"), (True, "instruction")])
def test_an_answer_that_was_not_wrapped_is_not_opened(schema, mode):
    assert wire.unwrap(Reply('{"result": 1}'), request(schema), mode).text == '{"result": 1}'


def test_a_past_answer_goes_back_as_the_model_wrote_it():
    call = {"id": "1", "type": "function", "function": {"name": EMIT_RESULT, "arguments": '{"x": 1}'}}
    sent = wire.body(request({"anyOf": [POINT]}, [{"role": "assistant", "tool_calls": [call]}]), "tool")
    assert sent["messages"][-1]["tool_calls"][0]["function"]["arguments"] == '{"result": {"x": 1}}'


@pytest.mark.parametrize(
    ("schema", "closed"),
    [
        (POINT, True),
        ({"anyOf": [{"$ref": "#/$defs/point"}] * 2, "$defs": {"point": POINT}}, True),
        ({"$ref": "#/$defs/tree", "$defs": {"tree": TREE}}, False),
        ({"type": "object", "additionalProperties": INTEGER}, False),
        ({"type": "array", "items": {}}, False),
        (True, False),
    ],
)
def test_recursion_and_free_form_values_are_not_closed(schema, closed):
    assert wire.is_closed(schema) is closed

"""Schemas as other programs write them."""

import json

import jsonschema
import pytest

import subflows
from subflows.core.fingerprints import digest_value
from subflows.models.dialects import form
from subflows.schemas.compiler import Invalid, compile_schema, schema_digest
from subflows.testing import FakeModel

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ENVELOPES = [
    {"name": "count", "description": "How many.", "schema": COUNT},
    {"type": "json_schema", "json_schema": {"name": "count", "strict": True, "schema": COUNT}},
    {"type": "json_schema", "schema": COUNT},
    {"type": "function", "function": {"name": "count", "parameters": COUNT}},
    {"name": "count", "input_schema": COUNT},
]


@pytest.mark.anyio
@pytest.mark.parametrize("envelope", ENVELOPES)
async def test_a_schema_in_an_envelope_is_enforced(envelope):
    model = FakeModel(lambda request: '{"n": 1}' if len(request.messages) > 1 else '{"n": "one"}')
    script = subflows.Script("return (await ctx.agent('a', 'x', input)).output")
    async with subflows.Session(model) as session:
        assert await session.run(script, envelope) == {"n": 1}
        assert (await session.run(lambda ctx: ctx.wait(ctx.agent("a", "x", envelope))))[0].output == {"n": 1}
    assert [request.output_schema["required"] for request in model.requests] == [["n"]] * 4
    assert schema_digest(compile_schema(envelope)) == digest_value(envelope)  # as the first release had it


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^(?<major>\d+)\.\d+$", "1.2", "1"),
        (r"^(?<q>[ab])x\k<q>(?<!b)$", "axa", "axb"),
        (r"^\u{1F600}[^]\cI$", "\U0001f600\n\t", "x\n\t"),
        (r"^(?P<python>a)\(?<b$", "a<b", "ab"),
    ],
)
def test_a_pattern_may_be_in_the_syntax_of_javascript(pattern, good, bad):

    for schema, wrap in [
        ({"properties": {"pattern": {"pattern": pattern}}}, lambda text: {"pattern": text}),
        ({"patternProperties": {pattern: True}, "additionalProperties": False}, lambda text: {text: 1}),
    ]:
        compiled = compile_schema(schema)
        assert compiled.validate(json.dumps(wrap(good))).value == wrap(good)
        with pytest.raises(Invalid):
            compiled.validate(json.dumps(wrap(bad)))


def having(*names, **parts):
    properties = {name: {"type": "string"} for name in names} | parts
    return {"type": "object", "properties": properties, "required": list(properties)}


def either(*names):
    return {"oneOf": [having(name) for name in names]}


@pytest.mark.parametrize("dialect", ["openai", "claude"])
@pytest.mark.parametrize(
    ("schema", "answers"),
    [
        (having("a") | {"oneOf": [{"$ref": "#/$defs/phone"}, having("b")]}, ["ab", "am", "al"]),
        ({"allOf": [either("a", "b"), having("c")]}, ["ac", "bc"]),
        ({"allOf": [either("a", "b"), either("c", "d")]}, ["ac", "ad", "bc", "bd"]),
        ({"anyOf": [having("a"), having("b")], "oneOf": [having("c"), {"$ref": "#/$defs/phone"}]}, ["ac", "bm"]),
        (either("a", "b") | {"required": ["c"]}, ["ac", "bc"]),
    ],
)
def test_no_branch_of_a_union_is_lost_on_the_wire(schema, answers, dialect):
    wrapped = {
        "allOf": [having(inner=having("x")), having(inner=having(y=schema))],
        "$defs": {"phone": either("m", "l")},
    }
    for keys in answers:
        answer = {"inner": {"x": "", "y": dict.fromkeys(keys, "")}}
        jsonschema.validate(answer, wrapped)
        jsonschema.validate(answer, form(wrapped, dialect).schema)

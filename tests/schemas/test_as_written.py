"""Schemas as other programs write them."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import subflows
from subflows.core.fingerprints import digest_value
from subflows.models.wire.dialects import form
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


@pytest.mark.parametrize("dialect", ["openai", "claude"])
@pytest.mark.parametrize(
    "rule",
    [
        {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"allOf": [{"required": ["unlisted"]}]},
        {"not": {"required": ["a", "b"]}},
        {"maxProperties": 1},
        {"minProperties": 3},
    ],
)
def test_no_strict_mode_is_used_where_its_fixed_keys_could_rule_out_every_valid_answer(rule, dialect):
    schema = {"type": "object", "properties": {name: {"type": ["string", "null"]} for name in "ab"}}
    assert (form(schema, dialect).strict, form(schema | rule, dialect).strict) == (True, False)


def test_a_unions_tag_is_required_on_the_wire_although_it_has_a_default():
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog"

    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    sent = jsonschema.Draft202012Validator(form(Home.model_json_schema(), "openai").schema)
    assert [sent.is_valid({"pet": {"kind": kind}}) for kind in ("cat", "dog", None)] == [True, True, False]

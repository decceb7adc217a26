"""Every schema on every provider: the server takes it, a right answer fits what was sent, and comes back unchanged."""

import datetime
import enum
import json
from contextlib import aclosing
from typing import Annotated, Any, Literal

import hypothesis
import pydantic
import pytest
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from subflows.models.protocol import EMIT_RESULT, Resources
from subflows.models.wire.dialects import form
from tests.models import rules
from tests.models.clients import HOSTED, model_on, request
from tests.models.servers import Say

INTEGER, TEXT, ROOT = {"type": "integer"}, {"type": "string"}, {"$ref": "#"}


class Size(enum.Enum):
    SMALL = "s"
    LARGE = 'a "large" one'


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(gt=0, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: int | None


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind", description="Who lives here.")]
    code: Annotated[str, Field(pattern=r"^\p{Lu}\d+$", max_length=9)] = "A1"
    site: pydantic.AnyUrl | None = None
    built: datetime.date
    rooms: set[int]


class Tree(BaseModel):
    kids: list["Tree"]
    favourite: Cat = Field(default=Cat(kind="cat"), description="A reference, with words beside it.")


def of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def nested(depth, leaf, wrap):
    for _ in range(depth):
        leaf = wrap(leaf)
    return leaf


CASES = [
    (of(Home), {"pet": {"kind": "cat"}, "built": "2020-01-02", "rooms": [1], "site": None}),
    (of(list[Cat | Dog]), [{"kind": "cat"}, {"kind": "dog", "lives": None}]),
    (of(Tree), {"kids": [{"kids": [], "favourite": {"kind": "cat"}}]}),
    (of(dict[str, list[Cat]]), {"any key": [{"kind": "cat"}]}),
    (of(dict[str, Any]), {"a": [None, {"b": 1}]}),
    ({"type": ["integer", "array", "object"], "items": ROOT, "additionalProperties": ROOT}, [1, {"a": []}]),
    (of(tuple[int, str, Cat]), [1, "a", {"kind": "cat"}]),
    (of(Size), 'a "large" one'),
    (of(Literal[1, "", True, None]), ""),
    (of(int | None), None),
    (True, {"a": 1}),
    (record(), {}),
    (record(["a"]), {"a": 1}),
    (record(["a b", "é"], **{"a b": INTEGER, "é": {"type": ["string", "null"]}}), {"a b": 1, "é": None}),
    (record(type=TEXT, properties=INTEGER, enum=TEXT, never=False), {"properties": 1}),
    (record(["a", "b"], a=record(x=INTEGER), b={"$ref": "#/properties/a"}), {"a": {}, "b": {"x": 1}}),
    ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"type": "array", "items": {"$ref": "#"}}}}, [[], [[]]]),
    ({"allOf": [record(["a"], a=INTEGER), record(b=TEXT)]}, {"a": 1, "b": "x"}),
    ({**record(a=INTEGER, b=TEXT), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": "x"}),
    ({"type": "object", "oneOf": [record(["a"], a=INTEGER), record(["b"], b=TEXT)]}, {"b": "x"}),
    ({**record(a=INTEGER), "patternProperties": {"^x": TEXT}, "additionalProperties": False}, {"x1": "y"}),
    ({**record(a=INTEGER), "if": {"required": ["a"]}, "then": record(["b"], b=TEXT)}, {"a": 1, "b": "x"}),
    ({"type": "array", "items": [INTEGER, TEXT], "additionalItems": False}, [1, "a"]),
    ({"type": "array", "minItems": 2, "maxItems": 5000}, [1, None]),
    ({"const": {"$ref": "#"}}, {"$ref": "#"}),
    ({"$ref": "#thing", "$defs": {"a": {"$anchor": "thing", **INTEGER}}}, 1),
    ({"enum": list(range(1001))}, 7),
    (record(**{f"f{number}": INTEGER for number in range(25)}), {"f3": 3}),
    (nested(11, INTEGER, lambda part: record(["a"], a=part)), nested(11, 1, lambda part: {"a": part})),
]


def as_sent(value, sent):
    """The value as a model would write it that keeps to the schema it was sent."""
    checker = Draft202012Validator(sent)

    def shaped(value, node):
        if "$ref" in node:
            return shaped(value, sent["$defs"][node["$ref"].split("/")[2]])
        if "anyOf" in node:
            tries = ((shaped(value, branch), checker.evolve(schema=branch)) for branch in node["anyOf"])
            return next((each for each, branch in tries if branch.is_valid(each)), value)
        if isinstance(value, list) and "items" in node:
            return [shaped(item, node["items"]) for item in value]
        if isinstance(value, dict) and "properties" in node:
            value = dict.fromkeys(node.get("required", ())) | value
            return {name: shaped(item, node["properties"].get(name, {})) for name, item in value.items()}
        return value

    written = shaped({"result": value} if "result" in sent["properties"] else value, sent)
    checker.validate(written)
    return written


def schemas_in(body):
    """By tool name; `None` for the answer's own."""
    found = {}
    for tool in body.get("tools", ()):
        for each in tool.get("function_declarations") or [tool.get("function", tool)]:
            found[each["name"]] = each.get("parameters") or each.get("input_schema") or each["parametersJsonSchema"]
    native = body.get("response_format", {}).get("json_schema") or body.get("output_format")
    native = native or body.get("output_config", {}).get("format") or body.get("text", {}).get("format")
    if schema := native["schema"] if native else body.get("generationConfig", {}).get("response_json_schema"):
        found[None] = schema
    return found


LEAVES = st.sampled_from(
    [
        ({"type": "integer", "exclusiveMinimum": 0}, 1),
        ({"type": "string", "pattern": "^(?!b)", "format": "colour"}, "a"),
        ({"type": ["boolean", "null"]}, None),
        ({"enum": ["a", 2.5, None]}, 2.5),
        ({"const": "tag"}, "tag"),
        ({}, [1]),
        ({"$ref": "#/$defs/chain", "description": "Links."}, {"next": [{"next": []}], "n": 1}),
    ]
)
CHAIN = record(["next"], next={"type": "array", "items": {"$ref": "#/$defs/chain"}}, n=INTEGER)


@st.composite
def grown(draw, inner):
    parts = draw(st.lists(inner, min_size=1, max_size=3))
    schemas, values = [schema for schema, _ in parts], [value for _, value in parts]
    kind = draw(st.sampled_from(["object", "object", "array", "tuple", "map", "anyOf", "allOf"]))
    if kind == "object":
        states = dict(zip("abc", [draw(st.sampled_from(["required", "given", "absent"])) for _ in parts], strict=False))
        schema = record(
            [name for name in states if states[name] == "required"], **dict(zip(states, schemas, strict=True))
        )
        return schema, {name: value for name, value in zip(states, values, strict=True) if states[name] != "absent"}
    return {
        "array": ({"type": "array", "items": schemas[0], "uniqueItems": True}, values[:1]),
        "tuple": ({"type": "array", "prefixItems": schemas, "items": False}, values),
        "map": ({"type": "object", "additionalProperties": schemas[0]}, {"key": values[0]}),
        "anyOf": ({"anyOf": schemas}, values[-1]),
        "allOf": ({"allOf": [schemas[0], {"description": "Words."}, schemas[0]]}, values[0]),
    }[kind]


INVENTED = st.recursive(LEAVES, grown, max_leaves=8).map(lambda pair: ({**pair[0], "$defs": {"chain": CHAIN}}, pair[1]))


def without_nulls(value):
    """Strict mode can't tell an absent field from a null one, where both are allowed."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@hypothesis.settings(max_examples=150)
@hypothesis.given(INVENTED)
def test_any_schema_passes_each_providers_rules_and_maps_back(case):
    schema, value = case
    openai, claude, gemini, plain = (form(schema, dialect) for dialect in ("openai", "claude", "gemini", "plain"))
    assert not [
        *rules.openai(openai.schema, openai.strict),
        *rules.gemini(gemini.schema),
        *rules.anywhere(plain.schema),
    ]
    for sent in (openai, claude, gemini, plain):
        back = json.loads(sent.restore(json.dumps(as_sent(value, sent.schema))))
        Draft202012Validator(schema).validate(back)
        assert without_nulls(back) == without_nulls(value)


@pytest.fixture(scope="module")
def invented():
    cases = []

    @hypothesis.settings(max_examples=12)
    @hypothesis.given(INVENTED)
    def collect(case):
        cases.append(case)

    collect()
    return cases


@pytest.mark.anyio
@pytest.mark.parametrize("provider", HOSTED)
async def test_every_schema_travels_as_an_answer_or_as_a_tools_parameters(provider, invented, anyio_backend):
    as_tool = anyio_backend[0] == "trio"  # the rewriting is the same on both, so each takes half of the work

    def obey(received):
        [(name, sent)] = schemas_in(received.body).items()
        written = as_sent(value, sent)
        return Say(calls=[(name, written)]) if name else Say(json.dumps(written))

    with provider(obey) as server:
        model = model_on(server)
        async with aclosing(Resources()) as resources:
            for schema, value in CASES + invented:
                tool = {"type": "function", "function": {"name": "use", "parameters": schema}}
                fields = {"tools": [tool]} if as_tool else {"output_schema": schema}
                reply = await model.complete(request(resources, **fields))
                assert [call.name for call in reply.tool_calls] in ([["use"]] if as_tool else [[], [EMIT_RESULT]])
                back = json.loads(reply.tool_calls[0].arguments if reply.tool_calls else reply.text)
                assert back == value if (schema, value) in CASES else without_nulls(back) == without_nulls(value)


@pytest.mark.parametrize(
    ("annotation", "openai", "claude"),
    [(Home, True, True), (list[Cat | Dog], True, True), (Tree, True, False), (dict[str, int], False, False)],
)
def test_strict_modes_are_used_where_they_can_hold_the_schema(annotation, openai, claude):
    assert (form(of(annotation), "openai").strict, form(of(annotation), "claude").strict) == (openai, claude)


def test_a_dropped_rule_is_told_in_words():
    sent = form(of(Home), "openai")
    assert "maxLength: 9" in sent.schema["properties"]["code"]["description"]
    assert sent.footnote == ""
    assert json.dumps(unusual := {"type": "string", "not": {"const": "a"}}) in form(unusual, "gemini").footnote


def doubling(combine):
    defs = {f"d{n}": combine({"$ref": f"#/$defs/d{n + 1}"}) for n in range(60)}
    return {"$ref": "#/$defs/d0", "$defs": {**defs, "d60": INTEGER}}


@pytest.mark.parametrize(
    "schema",
    [
        doubling(lambda ref: record(["a", "b"], a=ref, b=ref)),
        doubling(lambda ref: record(a={"allOf": [ref, record()]}, b={"allOf": [ref, record()]})),
        doubling(lambda ref: {"anyOf": [ref, {**ref, "description": "Again."}]}),
        {"$ref": "#"},
        {"$ref": "#/nowhere"},
        {"type": "object", "properties": 3},
        nested(400, INTEGER, lambda part: {"type": "array", "items": part}),
        nested(20, INTEGER, lambda part: {"type": "array", "prefixItems": [part, TEXT], "items": False}),
    ],
    ids=range(8),
)
def test_an_explosive_or_malformed_schema_stays_small(schema):
    for dialect in ("openai", "claude", "gemini", "plain"):
        assert len(form(schema, dialect).text) < 50_000


@pytest.mark.parametrize(
    ("said", "answer"),
    [
        (' { "result" : 0.10000000000000000001 }\n', "0.10000000000000000001"),
        ('{"result": {"result": "}"}}', '{"result": "}"}'),
        ("[1]", "[1]"),
        ('{"result": [null', '{"result": [null'),
        ('{"result": 1, "more": 2}', '{"result": 1, "more": 2}'),
    ],
)
def test_only_a_whole_envelope_is_opened(said, answer):
    assert form(of(list[Cat]), "openai").restore(said) == answer
    assert form(of(Cat), "openai").restore(said) == said

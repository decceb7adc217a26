import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from subflows.core.errors import UsageError
from subflows.schemas.compiler import compile_schema
from subflows.schemas.invent import invent


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Node(pydantic.BaseModel):
    name: str
    parent: "Node | None"
    children: list["Node"]


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Pair(pydantic.BaseModel):
    kind: Literal["pair"]
    left: "Annotated[Pair | Leaf, pydantic.Field(discriminator='kind')]"
    right: "Pair | Leaf"


def assert_fits(source):
    schema = compile_schema(source)
    value = invent(schema.json_schema)
    assert json.loads(schema.validate(json.dumps(value)).json) == value


@pytest.mark.parametrize(
    "kind",
    [
        *(Any, None, bool, bytes, Colour, Node, Pair, pathlib.Path, decimal.Decimal, uuid.UUID, pydantic.UUID1),
        *(datetime.date, datetime.time, datetime.timedelta, pydantic.AwareDatetime, pydantic.HttpUrl),
        *(ipaddress.IPv4Address, ipaddress.IPv6Network, pydantic.NegativeInt, pydantic.Json[list[int]]),
        *(set[bool], set[Colour], tuple[int, str], dict[str, Node], dict[Colour, int], dict[uuid.UUID, int]),
        dict[int, str],
        Annotated[float, pydantic.Field(gt=0, lt=0.001)],
        Annotated[decimal.Decimal, pydantic.Field(max_digits=4, decimal_places=2, gt=5)],
        Annotated[set[str], pydantic.Field(min_length=20)],
    ],
    ids=str,
)
def test_an_invention_is_valid_for_a_type(kind):
    assert_fits(list[kind])


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^[A-Z]{2,5}-\d+$"},
        {"type": "string", "pattern": r"^v?(0|[1-9]\d*)(\.\d+){2}$"},
        {"type": "string", "pattern": r"^[^@\s]+@[^@\s]+\.(com|org)$"},
        {"type": "string", "pattern": "^[a-f0-9]+$", "minLength": 40, "maxLength": 40},
        {"type": "string", "pattern": r"^(?=.*\d)(?=.*[A-Z]).{8}$", "examples": ["Abcdefg1"]},
        {"allOf": [{"properties": {"a": {"minimum": 5}}}, {"properties": {"a": {"maximum": 5}}, "required": ["a"]}]},
        {"oneOf": [{"type": "integer"}, {"type": "number"}, {"type": "string"}]},
        {"enum": [1, 2, 3], "not": {"const": 1}},
        {"type": "integer", "if": {"minimum": 10}, "then": {"multipleOf": 7}, "else": False},
        {"type": "array", "contains": {"const": 9}, "minContains": 2, "items": {"type": "integer"}},
        {"type": "object", "patternProperties": {"^x-": {"type": "null"}}, "minProperties": 2},
        {"properties": {"a": {}, "b": {}, "c": False}, "maxProperties": 1, "required": ["b"]},
    ],
    ids=json.dumps,
)
def test_an_invention_is_valid_for_a_json_schema(schema):
    assert_fits(schema)


@given(st.integers(-1000, 1000), st.integers(0, 50), st.sampled_from([1, 3, 0.5, 0.01]))
def test_numbers_keep_their_bounds(low, spare, step):
    assert_fits({"type": "number", "exclusiveMinimum": low, "maximum": low + 3 + spare, "multipleOf": step})
    assert_fits({"type": "integer", "minimum": low, "maximum": low + spare})


def test_arrays_get_a_few_different_items_so_that_dry_runs_fan_out():
    nodes = invent(compile_schema(list[Node]).json_schema)
    assert len({node["name"] for node in nodes}) == 3


def test_each_call_gives_an_equal_value_of_its_own():
    schema = {"type": "array", "items": {"type": "integer"}}
    invent(schema).clear()
    assert invent(schema) == [1, 2, 3]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (False, "nothing is allowed"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "bounds"),
        ({"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}, "without end"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "examples"),
        ({"type": "array", "minItems": 10**9}, "minItems"),
        ({"type": "array", "minItems": 999, "items": {"type": "array", "minItems": 999}}, "too large"),
    ],
)
def test_a_schema_that_nothing_fits_says_why(schema, reason):
    with pytest.raises(UsageError, match=f"can't invent.*{reason}.*reply function"):
        invent(schema)

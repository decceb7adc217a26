import dataclasses
import datetime
import json
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Annotated, Literal

import pydantic
import pytest

from subflows.core.errors import UsageError
from subflows.schemas.compiler import CACHE_SIZE, Invalid, compile_schema


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool


class Tree(pydantic.BaseModel):
    id: int
    items: list["Tree"] = []


@dataclasses.dataclass
class Point:
    x: float
    seen: datetime.date


class Opaque:
    pass


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (int, " 3 ", 3),
        (int | None, "null", None),
        (list[int | bool], "[1, true]", [1, True]),
        (list[Cat | Dog], '[{"kind": "dog", "good": true}]', [Dog(kind="dog", good=True)]),
        (Tree, '{"id": 1, "items": [{"id": 2}]}', Tree(id=1, items=[Tree(id=2)])),
        (Point, '{"x": 1.5, "seen": "2025-01-02"}', Point(1.5, datetime.date(2025, 1, 2))),
        (Annotated[int, {"unhashable": []}], "1", 1),
        (pydantic.TypeAdapter(set[int]), "[1]", {1}),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", [[], [[]]]),
        ({"multipleOf": 0.01}, "19.99", 19.99),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "integer"}]}, '[1, "a"]', [1, "a"]),
    ],
)
def test_any_root_gives_its_value(kind, text, value):
    assert repr(compile_schema(kind).validate(text).value) == repr(value)


def test_stored_json_validates_to_the_same_value_despite_aliases_and_validators():
    class Account(pydantic.BaseModel):
        user_name: Annotated[str, pydantic.AfterValidator(lambda name: name + "!")] = pydantic.Field(alias="userName")
        token: pydantic.SecretStr

    schema = compile_schema(Account)
    answer = schema.validate('{ "userName": "Zoë", "token": "t" }')
    assert answer.json == '{"userName":"Zoë","token":"t"}'
    assert schema.validate(answer.json).value == answer.value


@pytest.mark.parametrize("as_json_schema", [False, True])
@pytest.mark.parametrize(
    ("kind", "data", "path"),
    [
        (Tree, {"id": 0, "items": [{"id": 1}, {"id": 2}, {"id": "x"}]}, "output.items[2].id: "),
        (Tree, {"id": 0, "items": [{"id": False}]}, "output.items[0].id: false"),
        (list[Cat | Dog], [{"kind": "cat", "lives": "x"}], "output[0].lives: "),
        (dict[str, Tree | None], {"a b": {"id": []}}, 'output["a b"].id: '),
    ],
)
def test_an_error_starts_with_its_path(kind, data, path, as_json_schema):
    schema = compile_schema(pydantic.TypeAdapter(kind).json_schema() if as_json_schema else kind)
    with pytest.raises(Invalid) as caught:
        schema.validate(json.dumps(data))
    assert str(caught.value).startswith(path)


def test_a_union_that_nothing_fits_lists_its_choices():
    with pytest.raises(Invalid, match=r"none of the choices.*'cat'.*'dog'"):
        compile_schema(pydantic.TypeAdapter(Cat | Dog).json_schema()).validate('{"kind": "fox"}')


def test_a_validator_that_crashes_refuses_the_answer():
    with pytest.raises(Invalid, match="a validator raised KeyError"):
        compile_schema(Annotated[str, pydantic.AfterValidator(lambda key: {}[key])]).validate('"a"')


def containing_itself():
    schema = {}
    schema["items"] = schema
    return schema


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"properties": {"a": {"type": "str"}}}, r"schema\.properties\.a\.type.*'string'"),
        ({"properties": {"a": {"required": True}}}, "List the names"),
        ({"$schema": "http://json-schema.org/draft-03/schema#"}, "draft 3"),
        ({"pattern": "("}, "bad pattern"),
        ({"patternProperties": {"a": {}, "(?i)b": {}}}, "bad pattern"),
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "points to nothing"),
        ({"$ref": "#"}, "loops"),
        ({"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/b"}]}, "b": {"not": {"$ref": "#/$defs/a"}}}}, "loops"),
        ({"$ref": "#/parts/a", "parts": {"a": {"minimum": "1"}}}, "minimum"),
        ({"$ref": "#/title", "title": "x"}, "not of type"),
        ({"name": str}, "must be a JSON Schema"),
        ({"maximum": float("inf")}, "must be a JSON Schema"),
        (containing_itself(), "contains itself"),
        (Tree(id=1), "instance of Tree"),
        ([Tree], r"list\[str\]"),
        ('{"type": "string"}', "is a string"),
        (Opaque, "pydantic can't read Opaque"),
        (Callable[[], int], "pydantic can't read"),
        (list["Undefined"], "pydantic can't read"),  # noqa: F821
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(source, message):
    with pytest.raises(UsageError, match=f"^invalid schema: .*{message}"):
        compile_schema(source)


def test_a_reference_is_never_fetched(tmp_path):
    file = tmp_path / "schema.json"
    file.write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for reference in (file.as_uri(), str(file), f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"):
            with pytest.raises(UsageError, match="never fetched"):
                compile_schema({"items": {"$ref": reference}})
        with pytest.raises(BlockingIOError):
            server.accept()


def test_changing_a_schema_later_changes_nothing():
    source = {"enum": ["before"]}
    schema = compile_schema(source)
    source["enum"][0] = "after"
    assert schema.json_schema == {"enum": ["before"]}
    assert schema.validate('"before"').value == "before"
    assert compile_schema(source).validate('"after"').value == "after"


def test_the_cache_goes_by_content_and_is_bounded():
    first = compile_schema({"const": 1})
    assert compile_schema({"const": 1}) is first
    assert compile_schema({"const": True}) is not first
    assert compile_schema(list[Tree]) is compile_schema(list[Tree])
    assert compile_schema(Literal["a", "b"]).json_schema != compile_schema(Literal["b", "a"]).json_schema
    for number in range(CACHE_SIZE):
        compile_schema({"title": f"filler {number}"})
    assert compile_schema({"const": 1}) is not first


def test_validators_are_imported_only_when_needed():
    script = """
import sys
from subflows.schemas import answers, compiler as schemas, invent
assert not {"jsonschema", "pydantic"} & set(sys.modules)
schemas.compile_schema({"type": "string"})
assert "pydantic" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

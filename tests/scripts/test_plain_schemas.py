import json

from hypothesis import given, settings
from hypothesis import strategies as st

from subflows_sandbox.child.script.schemas import _LEAVES, is_plain
from subflows_sandbox.shared.schemas.json_schemas import Checker

ODD = [None, True, -1, 2, 2.5, "string", "nope", [], ["null"], ["a", "a"], [1], [[]], {}, {"$ref": "#"}]
ODD += ["(", "a{99999999999}", {"$ref": "#/$defs/a"}]
KEYWORDS = [*_LEAVES, "items", "additionalProperties", "properties", "anyOf", "$ref", "$defs", "a"]

schemas = st.recursive(
    st.sampled_from(ODD),
    lambda inner: st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=2) | st.lists(inner, max_size=2),
    max_leaves=4,
)


def test_each_keyword_is_plain_only_with_a_value_that_passes_the_full_check():
    plain = [schema for key in KEYWORDS for value in ODD if is_plain(schema := {key: value})]
    assert all(Checker(json.dumps(schema)) for schema in plain)
    assert {key for schema in plain for key in schema} >= set(_LEAVES)


@settings(max_examples=300)
@given(schemas)
def test_a_plain_schema_passes_the_full_check(schema):
    assert not is_plain(schema) or Checker(json.dumps(schema))


def test_a_reference_is_plain_only_if_it_leads_somewhere_and_cannot_loop():
    a = {"$ref": "#/$defs/a"}
    definitions = [{"a": {}}, {"a": {"items": a}}, {"a": a}, {"a": {"anyOf": [a, True]}}, {"b": {}}, {"a": {"type": 1}}]
    found = [{**a, "$defs": each} for each in definitions]
    assert list(map(is_plain, found)) == [True, True, False, False, False, False]
    assert all(Checker(json.dumps(schema)) for schema in found[:2])

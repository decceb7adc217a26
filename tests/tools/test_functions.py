from __future__ import annotations

import functools
import json
import socket
from typing import Annotated, Literal

import pydantic
import pytest

import subflows
from subflows import ToolContext, UsageError
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio


class Range(pydantic.BaseModel):
    low: int


def search(context: ToolContext, /, schema: str, within: Range, _mode: Literal["a", "b"] = "a") -> list[object]:
    """Search the notes.

    Args:
        schema: What to look for.
    """
    return [context.run, context.job, context.owner, context.deps["secret"] == "s3", schema, within.low, _mode]


async def use(tool, attempt, **options):
    fake = FakeModel(lambda request: attempt if len(request.messages) == 1 else request.messages[-1]["content"])
    result = await subflows.run(lambda ctx: ctx.agent("job", "x", tools=[tool]), model=fake, tools=[tool], **options)
    return fake.requests[0].tools[0]["function"], result.output


async def test_a_tool_is_described_by_its_signature_and_gets_typed_arguments():
    attempt = call("search", schema="q", within={"low": 2})
    definition, output = await use(search, attempt, owner="me", deps={"secret": "s3"})
    parameters = definition["parameters"]
    assert (definition["name"], definition["description"]) == ("search", "Search the notes.")
    assert (list(parameters["properties"]), parameters["required"]) == (
        ["schema", "within", "_mode"],
        ["schema", "within"],
    )
    assert parameters["properties"]["schema"] == {"type": "string", "description": "What to look for."}
    assert json.loads(output) == ["workflow-1", "job", "me", True, "q", 2, "a"]


async def test_what_a_partial_binds_is_hidden_from_the_model():
    def fetch(count: Annotated[int, pydantic.Field(gt=0, description="How many.")], key: str = ""):
        return key

    definition, output = await use(functools.partial(fetch, key="secret"), call("fetch", count=1, key="other"))
    assert definition["parameters"]["properties"] == {
        "count": {"type": "integer", "exclusiveMinimum": 0, "description": "How many."}
    }
    assert "invalid arguments" in output


def connect(to: socket.socket): ...


def vague(what: Missing): ...  # noqa: F821


@pytest.mark.parametrize(
    ("tools", "message"),
    [([lambda: 1], "can't name a tool"), ([connect], "ToolContext"), ([vague], "'Missing'"), (["name"], "functions")],
)
def test_a_function_that_cannot_be_a_tool_is_refused(tools, message):
    with pytest.raises(UsageError, match=message):
        subflows.Session(FakeModel(), tools=tools)

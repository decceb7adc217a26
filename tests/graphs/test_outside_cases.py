"""Real files of other systems, with the results that those systems gave. They are not part of this project."""

import json
import re
from pathlib import Path

import anyio
import pytest

import subflows
from subflows.testing import FakeModel

CASES = Path(__file__).parents[3] / "shared" / "cases"
FLOWS = CASES / "visualflow"

pytestmark = pytest.mark.anyio


def cases(file, part=None):
    if not file.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"the outside cases are not at {file}"))]
    found = json.loads(file.read_text())
    found = found if part is None else found[part]
    return [pytest.param(each, id=each if isinstance(each, str) else each["file"]) for each in found]


def simplest(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: simplest(inner) for name, inner in schema.get("properties", {}).items()}
    if schema.get("type") == "array":
        return [simplest(schema.get("items", {}))]
    return {"number": 1, "integer": 1, "boolean": False, "null": None}.get(str(schema.get("type")), "x")


def answer(request):
    return f"re: {request.prompt}" if request.output_schema is None else json.dumps(simplest(request.output_schema))


def without_side_data(value):
    if isinstance(value, dict):
        return {name: without_side_data(inner) for name, inner in value.items() if name not in ("meta", "scratchpad")}
    return list(map(without_side_data, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("case", cases(FLOWS / "expected.json", "cases"))
async def test_a_visualflow_gives_its_prompts_and_result(case, anyio_backend, monkeypatch):
    monkeypatch.setattr("subflows.core.jobs.waits.Timer.seconds_left", lambda timer: 0)
    model, events, called = FakeModel(answer), [], []

    def stub(name):
        def tool(**arguments):
            called.append({"name": name, "arguments": arguments})
            return "ok"

        tool.definition = {"name": name, "description": "", "parameters": {"type": "object"}}
        return tool

    tools = map(stub, {call["name"] for call in case["tool_calls"]})
    async with subflows.Session(model, tools=tools, on_event=events.append) as session:
        id = await session.start(subflows.load(FLOWS / "flows" / case["file"]), case["input"])
        while (record := await session.wait(id, "paused")).status == "paused":
            for name in record.questions:
                await session.answer(id, name, "yes")
            await anyio.lowlevel.checkpoint()
    assert record.error is None
    assert [request.prompt for request in model.requests] == case["prompts"]
    assert [request.system or "" for request in model.requests] == [call["system"] or "" for call in case["calls"]]
    assert [request.messages[:-1] for request in model.requests] == [call["history"] for call in case["calls"]]
    assert called == case["tool_calls"]
    emitted = [event.data for event in events if event.type == "emit"]
    if "events" not in case.get("omitted", ()):
        others = [{"name": each["name"], "payload": each["value"]} for each in emitted if each["name"] != "answer_user"]
        assert without_side_data(others) == without_side_data(case["events"])
    if "messages" in case:
        assert [each["value"]["text"] for each in emitted if each["name"] == "answer_user"] == case["messages"]
    if case["has_end_node"] and "result" in case:
        result = without_side_data(record.result)
        for path in case.get("omitted", ()):
            *above, last = path.split(".")
            holder = {"result": result}
            for name in above:
                holder = holder.get(name, {})
            holder.pop(last, None)
        assert result == case["result"]


@pytest.mark.parametrize("file", cases(FLOWS / "expected.json", "refused"))
def test_a_visualflow_that_needs_its_own_host_is_refused_by_node(file):
    with pytest.raises(subflows.GraphError) as refusal:
        subflows.load(FLOWS / "flows" / file)
    assert re.search(r"node '[^']+'.*(AbstractFramework|provider|triggers)", str(refusal.value))


@pytest.mark.parametrize("case", cases(CASES / "graphs" / "expected.json"))
async def test_a_graph_gives_its_prompts_and_result(case):
    def echo(request):
        if request.prompt == "primary":
            raise RuntimeError("it is down")
        return f"re: {request.prompt}"

    model, profiles = FakeModel(echo), map(subflows.Profile, case.get("profiles", ()))
    result = await subflows.run(
        subflows.load(CASES / "graphs" / case["file"]), case["input"], model=model, profiles=profiles
    )
    assert [request.prompt for request in model.requests] == case["prompts"]
    assert result == case.get("result", result)

"""Approvals, caps, working folders, workflows as tools, and compaction."""

import asyncio

import anyio
import pydantic
import pytest

import subflows
from subflows import Limits, Profile, Session, ToolContext
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio


def calling(*turns):
    """Makes these calls, and then answers with their results."""

    def answer(request):
        if request.name != "agent":
            return f"re: {request.prompt}"
        turn = sum(message["role"] == "assistant" for message in request.messages)
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return turns[turn] if turn < len(turns) else results

    return FakeModel(answer)


def using(*names):
    async def flow(ctx):
        return (await ctx.agent("agent", "x", list[str], tools=names)).unwrap()

    return flow


async def test_a_run_parks_on_an_approval_and_goes_on_days_later_with_its_folder(tmp_path):
    sent, folders = [], []

    def draft(context: ToolContext):
        (context.folder / "draft").write_text("Dear all")
        folders.append(context.folder)

    @subflows.tool(approval=True)
    def send(to: str, context: ToolContext):
        sent.append((to, (context.folder / "draft").read_text()))
        return "sent"

    fake, flow = calling([call("draft"), call("send", to="a"), call("send", to="b")]), using("draft", "send")
    options = {"tools": [draft, send], "store": tmp_path / "runs.db"}
    async with Session(fake, **options) as session:
        record = await session.wait(await session.start(flow), until="paused")
    assert (sent, record.questions["agent/approve-2"].text) == ([], """May 'agent' call send with {"to": "a"}?""")
    async with Session(fake, **options) as session:
        await session.answer(record.id, "agent/approve-2", False)
        await session.answer(record.id, "agent/approve-3", True)
        _, refused, allowed = (await session.wait(await session.resume(record.id, flow))).result
    assert ("did not allow" in refused, allowed, sent) == (True, "sent", [("b", "Dear all")])
    assert (len(fake.requests), len(folders), folders[0].exists()) == (2, 1, False)


async def test_an_agent_may_ask_the_user_after_its_workflow_has_returned():
    async def flow(ctx):
        ctx.agent("agent", "x", tools=["ask_user"])

    async with Session(calling(call("ask_user", question="Which?")), tools=[subflows.ask_user]) as session:
        record = await session.wait(await session.start(flow), until="paused")
        await session.answer(record.id, "agent/ask-1", "That one.")
        assert (await session.wait(record.id)).agents[0].output == '["That one."]'


async def test_a_workflow_that_fails_withdraws_its_agents_approval():
    async def flow(ctx):
        ctx.agent("agent", "x", tools=["len"])
        await ctx.ask("gate", "?")
        raise KeyError

    def risky(): ...

    risky.__name__ = "len"
    async with Session(calling(call("len")), tools=[subflows.tool(risky, approval=True)]) as session:
        record = await session.wait(await session.start(flow), until="paused")
        await session.answer(record.id, "gate", "go")
        await session.wait(record.id)
    assert [job.status for job in record.jobs.values()] == ["cancelled", "completed", "cancelled"]


@pytest.mark.fake_clock
async def test_a_tools_time_and_output_are_capped():
    async def slow():
        await anyio.sleep(20)
        return "z" * 100

    async def patient():
        return await slow()

    tools = [slow, subflows.tool(patient, timeout=30, max_output=10)]
    fake, limits = calling([call("slow"), call("patient")]), Limits(tool_timeout=5)
    late, long = await subflows.run(using("slow", "patient"), model=fake, tools=tools, limits=limits)
    assert (late, long.count("z"), "first 10 of 100" in long) == ("Error: slow timed out after 5 s.", 10, True)


class Topic(pydantic.BaseModel):
    word: str


async def research(ctx, topic: Topic):
    """Look into a topic."""
    results = await ctx.wait([ctx.agent(f"read-{i}", topic.word) for i in range(2)])
    return [result.unwrap() for result in results][1 // len(topic.word)]


async def test_a_workflow_is_a_tool_that_runs_as_a_subflow_even_on_one_slot(tmp_path):
    (tmp_path / "shout.py").write_text("async def main(ctx):\n    return 'HEY'")
    tools = [
        subflows.as_tool(research),
        subflows.as_tool(subflows.Script("return input * 2"), "double"),
        subflows.as_tool(tmp_path / "shout.py"),
    ]
    calls = [
        call("research", input={"word": "tides"}),
        call("research", input={"word": ""}),
        call("double", input=4),
        call("shout"),
    ]
    fake = calling(calls)
    async with Session(fake, tools=tools, limits=Limits(max_concurrency=1)) as session:
        results = await session.run(using("research", "double", "shout"))
    assert [text[:24] for text in results] == ["re: tides", "Error: ZeroDivisionError", "8", "HEY"]
    assert "agent/research-1/read-0" in session.workflows["workflow-1"].agents
    definition = fake.requests[0].tools[0]["function"]
    assert (definition["description"], definition["parameters"]["required"]) == ("Look into a topic.", ["input"])


async def test_a_workflow_that_calls_itself_as_a_tool_stops_at_max_depth():
    async def again(ctx):
        return (await ctx.agent("agent", "x", tools=["again"])).unwrap()

    result = await subflows.run(
        again, model=calling(call("again")), tools=[subflows.as_tool(again)], limits=Limits(max_depth=2)
    )
    assert "max_depth" in result


async def test_a_long_conversation_is_compacted_and_can_still_be_resumed():
    pages = iter(range(99))

    def page():
        return f"page {next(pages)} " + "word " * 300

    def answer(request):
        if not request.tools:
            return "my notes"
        return "done" if "page 7" in request.messages[-1]["content"] else call("page")

    async def flow(ctx):
        first = await ctx.agent("reader", "Read it all.", profile="long")
        await ctx.agent("more", "And?", resume=first.id)
        return first.output

    fake = FakeModel(answer)
    assert (
        await subflows.run(flow, model=fake, tools=[page], profiles=[Profile("long", tools=["page"], compact=1400)])
        == "done"
    )
    assert max(len(str(request.messages)) for request in fake.requests) < 7000
    for request in fake.requests[-2:]:
        assert request.messages[0]["content"].startswith("Read it all.")
        assert request.messages[0]["content"].endswith("my notes")
        assert [message["role"] for message in request.messages[:3]] == ["user", "assistant", "tool"]
        assert not any("summary" in message for message in request.messages)


async def stray():
    """Awaits a task that something else has cancelled."""
    if anyio.get_cancelled_exc_class() is not asyncio.CancelledError:
        raise asyncio.CancelledError
    task = asyncio.ensure_future(asyncio.Event().wait())
    asyncio.get_running_loop().call_soon(task.cancel)
    await task


@pytest.mark.parametrize("names", [["stray"], ["slow", "stray", "slow"]])
@pytest.mark.parametrize("tool_timeout", [None, 100])
async def test_a_stray_cancellation_is_an_error_of_its_tool_alone(names, tool_timeout):
    async def slow():
        """Ends after the stray one."""
        await anyio.wait_all_tasks_blocked()
        return "done"

    def answer(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return "|".join(results) or [call(name) for name in names]

    result = await subflows.run(
        lambda ctx: ctx.agent("a", "x", tools=["stray", "slow"]),
        model=FakeModel(answer),
        tools=[stray, slow],
        limits=subflows.Limits(tool_timeout=tool_timeout),
    )
    error = "Error: StrayCancellation: something that it awaited was cancelled (asyncio.CancelledError)"
    assert result.output.split("|") == [error if name == "stray" else "done" for name in names]


async def test_a_stray_cancellation_fails_a_step_a_runner_or_a_model():
    async def flow(ctx):
        return await ctx.wait([ctx.step("step", stray), ctx.agent("runner", "x", profile="p"), ctx.agent("model", "x")])

    profile = subflows.Profile("p", runner=lambda request: stray())
    results = await subflows.run(flow, model=FakeModel(lambda request: stray()), profiles=[profile])
    assert [result.error_kind for result in results] == ["exception", "exception", "provider"]
    assert all("CancelledError" in result.error for result in results)

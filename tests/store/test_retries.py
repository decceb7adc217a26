"""A resume retries the failed jobs of a completed run, and repeats no finished effect unasked."""

import json

import pytest

import subflows
from subflows import Graph, Session, Toolkit, UsageError
from tests.stage import Stage

pytestmark = pytest.mark.anyio


@pytest.fixture
def model():
    """Its first answer to `b` fails."""

    def answer(request):
        if request.name == "b" and stage.paths.count("b") == 1:
            raise RuntimeError("overloaded")
        return f"re: {request.prompt}"

    stage = Stage(answer)
    return stage


async def collect(ctx):
    return [result.output for result in await ctx.wait([ctx.agent(name, name) for name in "ab"]) if result.ok]


def sending(sent, **options):
    async def flow(ctx):
        found = await collect(ctx)
        await ctx.wait([ctx.agent("sum", str(found)), ctx.step("send", sent.append, found, **options)])
        return found

    return flow


async def test_failed_jobs_and_what_follows_from_them_run_again_and_the_run_notifies_again(model, store, other):
    sent, told = [], []
    flow = sending(sent, once=False)
    async with Session(model, store=store, notify=told.append) as session:
        id = (await session.wait(await session.start(flow))).id
        assert (await session.wait(await session.resume(id, flow))).result == ["re: a", "re: b"]
        with pytest.raises(UsageError, match="no failed job"):
            await session.resume(id, flow)
    assert (model.paths[2:], len(sent)) == (["sum", "b", "sum"], 2)
    assert [(each.status, f"resume {id}" in each.text) for each in told] == [("completed", True), ("completed", False)]
    record = await other.inspect(id)
    assert (record.result, told[0].ended_at < told[1].ended_at == record.ended_at) == (["re: a", "re: b"], True)


async def test_a_session_sees_the_retry_that_another_has_made(session, other):
    await session.run(collect)
    await other.wait(await other.resume("workflow-1", collect))
    assert (await session.wait("workflow-1")).result == ["re: a", "re: b"]


@pytest.mark.parametrize("once", [None, True])
async def test_a_finished_step_runs_again_only_with_rerun(session, model, once):
    sent = []
    flow = sending(sent, once=once)
    await session.run(flow)
    for _ in range(2):
        record = await session.wait(await session.resume("workflow-1", flow))
        assert (record.status, len(sent)) == ("failed", 1)
        assert "step 'send' has finished" in record.error
    record = await session.wait(await session.resume("workflow-1", flow, rerun=["send"]))
    assert (record.status, sent) == ("completed", [["re: a"], ["re: a", "re: b"]])
    assert model.paths[2:] == ["sum", "b", "sum"]


async def test_a_step_that_was_served_from_another_run_has_finished_too(session):
    sent = []

    async def flow(ctx, is_first):
        await ctx.step("send", sent.append, ["re: a"] if is_first else await collect(ctx), once=True)

    await session.run(flow, True)
    await session.run(flow, False, reuse="latest")
    for _ in range(2):
        record = await session.wait(await session.resume("workflow-2", flow))
        assert (record.status, len(sent)) == ("failed", 1)


@pytest.mark.parametrize(("once", "ending"), [(True, ("failed", 1)), (None, ("completed", 2))])
async def test_a_finished_tool_job_is_held_to_the_same_if_its_tool_says_once(model, store, once, ending):
    sent = []

    def send(texts: list[str]) -> None:
        sent.append(texts)

    async def flow(ctx):
        await ctx.tool("send", "send", {"texts": await collect(ctx)})

    async with Session(model, store=store, tools=[subflows.tool(send, once=once)]) as session:
        await session.run(flow)
        record = await session.wait(await session.resume("workflow-1", flow))
    assert (record.status, len(sent)) == ending


async def test_a_graph_retries_the_failure_that_it_went_on_from(session, model):
    node = {"id": "b", "type": "agent", "config": {"prompt": "b"}, "failure": "continue"}
    await session.run(Graph({"nodes": [node], "edges": []}))
    record = await session.wait(await session.resume("workflow-1"))
    assert (record.jobs["b"].status, model.paths) == ("completed", ["b", "b"])


async def test_a_model_resumes_its_own_run_and_not_the_hosts(session):
    approved = []
    toolkit = Toolkit(session, lambda script: approved.append(script.source) is None)
    script = 'return (await ctx.agent("b", "b")).output'
    await toolkit.call("start_workflow", {"script": script})
    await session.wait("workflow-1")
    await toolkit.call("start_workflow", {"resume": "workflow-1"})
    report = json.loads(await toolkit.call("get_workflow", {"id": "workflow-1", "wait": 60}))
    assert (report["result"], approved) == ("re: b", [script, script])

    await session.wait(await session.start(subflows.Script("raise ValueError")))
    assert "only the host" in await toolkit.call("start_workflow", {"resume": "workflow-2"})

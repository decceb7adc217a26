"""What a graph makes of a failure that has no job, and of a person's cancel."""

import pytest

import subflows
from tests.graphs.shapes import chain, node
from tests.stage import cancel_job, statuses

pytestmark = pytest.mark.anyio

RETRY = {"max_attempts": 3, "backoff": 0}


@pytest.mark.parametrize(
    ("item", "failed"),
    [
        (node("a", prompt="Greet {{ item.name }}"), "each/a-1"),
        (node("a", "set", values={"name": "item.name"}), "each/a-1"),
        (node("a", "agent", {"transform": "item.name"}), "each/a-1#error"),
    ],
    ids=["template", "expression", "transform"],
)
async def test_an_item_whose_code_fails_is_a_failed_job(session, item, failed):
    each = node("each", "map", over="[{'name': 'a'}, {'title': 'b'}]", node=item | {"failure": "continue"})
    record = await session.wait(await session.start(subflows.Graph(chain(each))))
    assert [path for path, status in statuses(record).items() if status == "failed"] == [failed]
    assert "node 'a'" in record.jobs[failed].error
    assert [output is None for output in record.result["each"]] == [False, True]


async def test_a_failed_template_fails_again_in_each_run_that_reuses_another(model, tmp_path):
    graph = subflows.Graph(chain(node("a", "agent", {"failure": "continue"}, prompt="{{ input.name }}"), name="g"))
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        for _ in range(3):
            record = await session.wait(await session.start(graph, {}, reuse="latest"))
            assert (record.status, statuses(record)) == ("completed", {"a": "failed"})


async def test_a_node_whose_template_failed_runs_once_that_is_mended(model, tmp_path):
    def graph(over):
        each = node("each", "map", {"failure": "continue"}, over=over, node=node("a"))
        return subflows.Graph(chain(each, node("gate", "ask", prompt="Go on?")) | {"edges": []})

    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        record = await session.wait(await session.start(graph("input.rows"), {}), until="paused")
        assert statuses(record)["each"] == "failed"
        await session.cancel(record.id)
        await session.resume(record.id, graph("[1]"))
        assert statuses(await session.wait(record.id, until="paused"))["each"] == "completed"


@pytest.mark.parametrize(
    ("held", "path"),
    [
        (node("held"), "held"),
        (node("held", max_turns=2), "held/held"),
        (node("each", "map", over="[1]", node=node("held", "agent", {"retry": RETRY})), "each/held-0"),
        (node("code", "script", source="return (await ctx.agent('held', 'Go.')).unwrap()"), "code/held"),
    ],
    ids=["agent", "subflow", "item", "script"],
)
async def test_a_job_that_a_person_cancels_is_not_retried(session, model, held, path):
    id = await session.start(subflows.Graph(chain(held, retry=RETRY)))
    await model.called(path)
    cancel_job(session, id, path)
    assert ((await session.wait(id)).status, model.paths) == ("failed", [path])


async def test_cancelling_the_back_off_ends_the_tries(session, model):
    id = await session.start(subflows.Graph(chain(node("fail"), retry={"max_attempts": 3, "backoff": 600})))
    await session.wait(id, until="paused")
    cancel_job(session, id, "fail#backoff")
    assert ((await session.wait(id)).status, model.paths) == ("failed", ["fail"])


@pytest.mark.parametrize(("failure", "requests"), [("continue", 1), ("fail", 2)])
async def test_a_resume_keeps_a_cancel_that_the_graph_has_moved_on_from(model, tmp_path, failure, requests):
    nodes = [node("held", "agent", {"failure": failure}), node("gate", "ask", prompt="Go on?")]
    graph = {"nodes": nodes, "edges": [{"from": "held", "to": "gate", "when": "always"}], "retry": RETRY}
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        id = await session.start(subflows.Graph(graph))
        await model.called("held")
        cancel_job(session, id, "held")
        await session.wait(id, until="paused")
        await session.cancel(id)
        model.release("held")
        await session.resume(id)
        assert (await session.wait(id, until="paused")).status == "paused"
    assert len(model.paths) == requests

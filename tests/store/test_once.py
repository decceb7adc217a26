"""What `reuse` may serve is the user's word, and what a resume serves must fit the files."""

import functools
import json

import anyio
import pytest

import subflows
from subflows import Graph, Profile, ProviderError, Session, UsageError, command, tool
from subflows.testing import FakeModel, call
from tests.tools.checkouts import commit, edit, git, player, repo, scratch, session_in, write  # noqa: F401

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["memory", "stored"])
def place(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "stored" else None


def counter(name, calls, **options):
    def function() -> int:
        calls.append(name)
        return function.value

    function.__name__, function.value = name, 1
    return function, tool(function, **options)


@pytest.mark.parametrize(("said", "calls"), [({"once": True}, 1), ({"key": 1}, 1), ({"once": False, "key": 1}, 2)])
async def test_a_step_is_served_by_its_word(place, said, calls):
    made = []

    async def main(ctx):
        await ctx.step("step", made.append, 1, **said)

    async with Session(FakeModel(), store=place) as session:
        for _ in range(2):
            await session.run(main, reuse="latest")
    assert len(made) == calls


@pytest.mark.parametrize("once", [None, True, False])
async def test_a_graphs_function_gets_the_same_choice(place, once):
    made = []
    config = {"name": "note"} | ({} if once is None else {"once": once})
    nodes = [{"id": "node", "type": "function", "config": config}]
    graph = Graph({"name": "nightly", "nodes": nodes}, functions={"note": lambda input: made.append(1)})
    async with Session(FakeModel(), store=place) as session:
        records = [await session.wait(await session.start(graph, reuse="latest")) for _ in range(2)]
    assert len(made) == {None: 0, True: 1, False: 2}[once]
    assert all(word in (records[0].error or "") for word in ("once=True", "once=False")) == (once is None)


async def clerk(ctx, options):
    return (await ctx.agent("clerk", "go", **options)).unwrap()


async def test_an_agents_tool_needs_a_word_only_under_latest(place):
    calls, options = [], {"tools": ["stock"]}
    async with Session(player({"go": [call("stock")]}), store=place, tools=counter("stock", calls)[1:]) as session:
        with pytest.raises(UsageError, match=r"'stock'.*once=True.*once=False"):
            await session.run(clerk, options, reuse="latest")
        await session.run(clerk, options)
        await session.run(clerk, options, reuse="workflow-2")
        for _ in range(2):
            await session.run(clerk, options | {"key": "today"}, reuse="latest")
    assert calls == ["stock", "stock"]


async def test_an_agent_goes_on_from_the_first_turn_that_differs_and_repeats_no_effect_before_it(place):
    calls, model = [], player({"go": [call("mail"), call("stock"), call("order")]})
    stock, fresh = counter("stock", calls, once=False)
    tools = [counter("mail", calls, once=True)[1], fresh, counter("order", calls, once=True)[1]]

    async def night():
        calls.clear()
        model.requests.clear()
        record = await session.wait(await session.start(clerk, {"tools": ["mail", "stock", "order"]}, reuse="latest"))
        return record.result, calls, len(model.requests), record.jobs["clerk"].reused, record.jobs["clerk"].reason

    async with Session(model, store=place, tools=tools) as session:
        await night()
        assert await night() == ("1|1|1", ["stock"], 0, True, None)
        stock.value = 0
        assert await night() == ("1|0|1", ["stock", "order"], 2, False, "stock gave another result")
        assert await night() == ("1|0|1", ["stock"], 0, True, None)


async def test_a_resume_calls_no_tool_again_that_this_run_has_called(tmp_path):
    async def main(ctx):
        await ctx.tool("direct", "stock")
        await clerk(ctx, {"tools": ["stock"]})
        await ctx.ask("go", "Go on?")

    calls = []
    options = {"store": tmp_path / "runs.db", "tools": counter("stock", calls, once=False)[1:]}
    for id in (None, None, "workflow-2"):
        async with Session(player({"go": [call("stock")]}), **options) as session:
            await session.wait(
                await (session.resume(id, main) if id else session.start(main, reuse="latest")), "paused"
            )
    assert len(calls) == 4


@pytest.mark.parametrize(("once", "count"), [(None, 2), (True, 1)])
async def test_a_tool_job_repeats_unless_its_tool_says_once(place, once, count):
    async def main(ctx):
        return (await ctx.tool("job", "mail")).unwrap()

    calls = []
    async with Session(FakeModel(), store=place, tools=counter("mail", calls, once=once)[1:]) as session:
        assert [await session.run(main, reuse="latest") for _ in range(2)] == [1, 1]
    assert len(calls) == count


async def test_a_workflow_as_a_tool_is_entered_again_and_its_own_jobs_are_served(place):
    data = ["Monday"]

    async def look(ctx):
        return (await ctx.step("load", data.copy, once=False)).unwrap()[0]

    model = player({"go": [call("look")]})
    async with Session(model, store=place, tools=[subflows.as_tool(look)]) as session:
        for day in ("Monday", "Monday", "Tuesday"):
            data[0] = day
            assert await session.run(clerk, {"tools": ["look"]}, reuse="latest") == day
    assert len(model.requests) == 3


async def test_a_correction_is_given_again_when_the_agent_has_to_go_back(place):
    stock, fresh = counter("stock", [], once=False)

    async def reply(request):
        said = [message["content"] for message in request.messages if message["role"] != "assistant"]
        if said == ["go", "1"]:
            await session.send("workflow-1", "clerk", "In French.")
        return call("stock") if said == ["go"] else " ".join(said)

    async with Session(FakeModel(reply), store=place, tools=[fresh]) as session:
        for stock.value in (1, 1, 2, 3):
            assert await session.run(clerk, {"tools": ["stock"]}, reuse="latest") == f"go {stock.value} In French."


class Cheap:
    async def complete(self, request):
        return subflows.Reply(type(self).__name__)

    async def __call__(self, request):
        return type(self).__name__


class Strong(Cheap):
    pass


async def test_no_result_is_served_for_another_model_class_or_runner(tmp_path):
    run = functools.partial(subflows.run, clerk, store=tmp_path / "runs.db", reuse="latest")
    await run({}, model=FakeModel())
    for kind in (Cheap, Strong):
        assert await run({}, model=kind()) == kind.__name__
        assert await run({"profile": "own"}, model=Cheap(), profiles=[Profile("own", runner=kind())]) == kind.__name__


@pytest.mark.parametrize(("once", "count"), [(None, 1), (False, 2)])
async def test_a_runner_runs_again_if_its_profile_says_so(place, once, count):
    requests = []

    async def runner(request):
        requests.append(request)
        return "done"

    async with Session(FakeModel(), store=place, profiles=[Profile("own", runner=runner, once=once)]) as session:
        for _ in range(2):
            await session.run(clerk, {"profile": "own"}, reuse="latest")
    assert len(requests) == count


async def test_a_commands_arguments_count_and_its_key_does_not(repo, tmp_path):
    model = player({"go": [call("tests")]})
    for word, key in (("one", "first-key"), ("one", "second-key"), ("two", "second-key")):
        tests = command("tests", ["echo", word], env={"API_KEY": key})
        async with session_in(repo, model, [tests], store=tmp_path / "runs.db") as session:
            assert word in await session.run(clerk, {"tools": ["tests"]}, reuse="latest")
    assert len(model.requests) == 4


async def test_a_change_in_a_submodule_counts(repo, tmp_path):
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", commit(tmp_path / "lib", {"code": "old"}))
    tests = command("tests", ["cat", "lib/code"])
    async with session_in(repo, player({"go": [call("tests")]}), [tests]) as session:
        for text in ("old", "new"):
            write(repo, {"lib/code": text})
            assert text in await session.run(clerk, {"tools": ["tests"]}, reuse="latest")


# A resume, and the files


@pytest.mark.parametrize("worktree", [True, False])
async def test_a_resume_serves_no_tests_from_before_an_edit(repo, tmp_path, worktree):
    is_down = True

    def reply(request):
        if is_down:
            raise ProviderError("the key has expired", status=401)
        return "Done." if request.messages[1:] else call("edit_file", path="a.txt", old="one", new="1")

    async def change(ctx):
        await ctx.agent("edit", "go", tools=["edit_file"])
        await ctx.ask("first", "Go on?") if not is_down else None
        return (await ctx.tool("tests", "tests")).unwrap()["output"]

    async def main(ctx):
        seen = (await ctx.workflow("change", change, worktree=worktree)).unwrap()
        assert not is_down
        return seen

    options = {"tools": [command("tests", ["cat", "a.txt"])], "store": tmp_path / "runs.db"}
    async with session_in(repo, FakeModel(reply), **options) as session:
        await session.wait(id := await session.start(main))
        is_down = False
        await session.wait(await session.resume(id, main), "paused")
    async with session_in(repo, FakeModel(reply), **options) as session:
        await session.answer(id, "change/first", "yes")
        assert (await session.wait(await session.resume(id, main))).result == "1\ntwo\n"


async def test_jobs_that_worked_side_by_side_are_served_with_no_folder(repo, tmp_path, monkeypatch):
    names, ran = ("a.txt", "b.txt"), {name: anyio.Event() for name in ("a.txt", "b.txt")}

    async def reply(request):
        name, turn = request.prompt, len(request.messages) // 2
        if turn == 1:
            ran[name].set()
            for event in ran.values():
                await event.wait()
        edits = [call("edit_file", path=name, old="\n" if name == "b.txt" else "two", new="!\n"), call("tests")]
        return edits[turn] if turn < 2 else "Done."

    async def work(ctx):
        await ctx.wait([ctx.agent(name, name, tools=["edit_file", "tests"]) for name in names])
        await ctx.tool("last", *edit("a.txt", "one", "1"))

    async def main(ctx):
        diff = (await ctx.workflow("work", work, worktree=True)).diff
        return (await ctx.ask("go", diff)).output

    model, options = FakeModel(reply), {"tools": [command("tests", ["date", "+%N"])], "store": tmp_path / "runs.db"}
    async with session_in(repo, model, **options) as session:
        record = await session.wait(id := await session.start(main), "paused")
        assert all(line in record.questions["go"].text for line in ("+1\n", "+three!\n"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("SUBFLOWS_UNCONFINED", "1")
    async with session_in(repo, model, **options) as session:
        await session.answer(id, "go", "yes")
        record = await session.wait(await session.resume(id, main), "paused")
    assert (record.result, len(model.requests)) == ("yes", 6)


async def test_a_resumed_worktree_has_the_edits_of_served_jobs_and_no_others(repo, tmp_path):
    names = ["old", "kept", "by-tool"]

    def touch(context: subflows.ToolContext):
        (context.workspace / "by-tool").write_text("x")

    async def work(ctx):
        for name in names:
            await ctx.agent(name, name, tools=["write_file", "touch"])

    async def main(ctx):
        diff = (await ctx.workflow("work", work, worktree=True)).diff
        assert "old" not in names
        return [line[6:] for line in diff.splitlines() if line.startswith("+++")]

    scripts = {name: [call("write_file", path=name, content="x")] for name in ("old", "kept", "new")}
    model = player(scripts | {"by-tool": [call("touch")], "go": [None]})
    async with session_in(repo, model, [touch], store=tmp_path / "runs.db") as session:
        await session.wait(id := await session.start(main))
        names[0] = "new"
        assert (await session.wait(await session.resume(id, main))).result == ["by-tool", "kept", "new"]
        assert len(model.requests) == 8
        await session.run(clerk, {"resume": f"{id}:work/kept"})
    assert [message["content"] for message in model.requests[-1].messages][::2] == [
        "kept",
        "Wrote 1 characters to kept.",
        "go",
    ]


async def test_a_dry_run_with_reuse_calls_no_tool():
    calls = []
    async with Session(player({"go": [call("stock")]}), tools=counter("stock", calls, once=False)[1:]) as session:
        toolkit, start = (
            subflows.Toolkit(session),
            {"script": 'return (await ctx.agent("a", "go", tools=["stock"])).ok'},
        )
        await toolkit.call("start_workflow", start)
        await session.wait("workflow-1")
        report = await toolkit.call("start_workflow", start | {"reuse": "workflow-1", "dry_run": True})
    assert ("completed" in report, calls) == (True, ["stock"]), report


async def test_a_tool_that_may_have_changed_a_worktree_is_called_again_for_a_row_that_does_not_say(repo):
    def touch(context: subflows.ToolContext):
        (context.workspace / "by-tool").write_text("x")

    async def main(ctx):
        return (await ctx.workflow("work", clerk, {"tools": ["touch"]}, worktree=True)).diff

    async with session_in(repo, player({"go": [call("touch")]}), [touch]) as session:
        diff = await session.run(main)
        kept = subflows.session.parts_of(session).state.runs["workflow-1"].jobs["work/clerk"].conversation
        stored = json.loads(kept.footprint)
        kept.footprint = json.dumps({name: stored[name] for name in ("in_worktree", "needs_tree", "tree", "edits")})
        write(repo, {"b.txt": "changed"})
        assert await session.run(main, reuse="workflow-1") == diff != ""

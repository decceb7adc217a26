"""An agent's side of the tools that its provider runs. What goes over the wire is tested with the models."""

import contextlib
import csv
import json

import anyio
import pytest

import subflows
from subflows import Citation, Limits, ProviderCall, Reply, Session, ToolCall, Usage, UsageError, WebSearch
from subflows.exports import recordings, tables
from subflows.exports.jobs import matching
from subflows.store.store import Store
from subflows.testing import FakeModel, Replay

pytestmark = pytest.mark.anyio

TIDES = Citation("https://example.com/tides", "Tides", "High water is at six.")
MOON = Citation("https://example.com/moon")
SEARCH = ProviderCall("web_search", '{"query": "tides"}')


def searched(text, *citations, **fields):
    return Reply(text, usage=Usage(100, 10, 0.01), citations=citations, provider_calls=[SEARCH], **fields)


def with_a_pause(request):
    if request.messages[-1]["role"] == "assistant":
        return searched("at six.", MOON, TIDES)
    return searched("It is ", TIDES, finish="paused")


async def ask(ctx):
    result = await ctx.agent("tides", "When is high water?", tools=["web_search"])
    return [result.output, [each.url for each in result.citations]]


ANSWER = ["It is at six.", [TIDES.url, MOON.url]]


async def result_of(session, **options):
    async def main(ctx):
        return await ctx.agent("tides", "When is high water?", **{"tools": ["web_search"], **options})

    return await session.run(main)


def exported(path, id, write):
    with contextlib.closing(Store(path)) as store:
        store.open()
        run = store.run(None, id)
        return "".join(write(run, matching(run, None)))


async def test_the_search_goes_beside_the_agents_own_tools_and_is_never_run_here():
    def look() -> str:
        return "seen"

    def reply(request):
        if len(request.messages) > 1:
            return Reply('{"hour": 6}')
        return searched("", TIDES, tool_calls=[ToolCall("look", "{}"), ToolCall("web_search", "{}")])

    model, search, events = FakeModel(reply), WebSearch(2, "example.com"), []
    async with Session(model, tools=[look, search], on_event=events.append) as session:
        result = await result_of(session, tools=[look, search], output_schema=dict)
    assert (result.output, result.citations) == ({"hour": 6}, (TIDES,))
    assert [tool["function"]["name"] for tool in model.requests[0].tools] == ["look"]
    assert model.requests[0].web_search == WebSearch(2, ("example.com",))
    assert "there is no tool 'web_search'" in model.requests[1].messages[-1]["content"]
    (used,) = [event.data for event in events if event.type == "provider.tool"]
    assert used == {"tool": "web_search", "arguments": SEARCH.arguments, "error": None}


async def test_only_an_agent_that_names_it_can_search(model):
    async with Session(model, tools=WebSearch()) as session:
        await result_of(session, tools=[])
        with pytest.raises(UsageError, match="only an agent can use it"):
            await session.run(_use_as_a_tool)
    assert model.requests[0].web_search is None


async def _use_as_a_tool(ctx):
    return await ctx.tool("search", "web_search", {})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"max_uses": 0}, "1 or more"),
        ({"max_uses": True}, "whole number"),
        ({"allowed_domains": ["https://example.com"]}, "alone and bare"),
        ({"blocked_domains": "a.com, b.com"}, "alone and bare"),
        ({"allowed_domains": ["a.com"], "blocked_domains": ["b.com"]}, "not both"),
        ({"once": "yes"}, "once"),
    ],
)
def test_bad_options_are_refused(options, said):
    with pytest.raises(UsageError, match=said):
        WebSearch(**options)


class Plain:
    name = "plain"
    calls = 0

    async def complete(self, request):
        self.calls += 1
        return Reply("From memory.", usage=Usage(10, 2), provider_calls=[SEARCH] if request.web_search else ())


async def test_a_model_or_runner_that_cannot_search_fails_the_job_before_any_request():
    model = Plain()
    runner = subflows.Profile("own", tools=WebSearch(), runner=model.complete)
    async with Session(model, tools=[WebSearch()], profiles=[runner]) as session:
        results = [await result_of(session), await result_of(session, profile="own")]
    assert ["has no web search" in result.error for result in results] == [True, True]
    assert model.calls == 0


async def test_a_price_for_tokens_alone_leaves_the_cost_of_a_search_unknown_and_no_budget_goes_on():
    model = Plain()
    model.web_search, model.price = True, (1e-6, 1e-6)

    async def twice(ctx):
        for name in ("first", "second"):
            await ctx.agent(name, "When?", tools=["web_search"])

    async with Session(model, tools=[WebSearch()]) as session:
        assert not (await result_of(session)).usage.cost_known
        with pytest.raises(UsageError, match="whose price is unknown"):
            await session.run(twice, limits=Limits(cost_budget=5))
    assert model.calls == 2


async def test_a_paused_turn_goes_on_and_its_text_is_whole():
    async with Session(FakeModel(with_a_pause), tools=[WebSearch()]) as session:
        result = await result_of(session)
    assert (result.output, result.text, result.citations) == ("It is at six.", "It is at six.", (TIDES, MOON))
    assert result.usage == Usage(200, 20, 0.02)


async def test_endless_pauses_end_at_max_turns_and_the_conversation_can_be_continued():
    model = FakeModel(lambda request: searched("Hm. ", finish="paused") if request.name == "a" else "Six.")

    async def main(ctx):
        stuck = await ctx.agent("a", "When?", tools=["web_search"], max_turns=3)
        return stuck.error_kind, (await ctx.agent("b", "Guess.", resume=stuck.id)).output

    assert await subflows.run(main, model=model, tools=[WebSearch()]) == ("turns", "Six.")
    assert [message["role"] for message in model.requests[3].messages] == ["user", "user"]


async def test_a_message_waits_for_the_end_of_a_paused_turn():
    async def reply(request):
        if len(request.messages) == 1:
            await session.send(id, "tides", "In Oslo.")
        return with_a_pause(request) if len(request.messages) < 3 else "In Oslo, at seven."

    model = FakeModel(reply)
    async with Session(model, tools=[WebSearch()]) as session:
        id = await session.start(ask)
        assert (await session.wait(id)).result[0] == "In Oslo, at seven."
    assert [request.messages[-1]["role"] for request in model.requests] == ["user", "assistant", "user"]


async def test_a_resume_does_not_pay_for_a_paused_turn_again(tmp_path):
    is_paused = anyio.Event()

    async def hang_after_the_pause(request):
        if len(request.messages) > 1:
            is_paused.set()
            await anyio.sleep_forever()
        return with_a_pause(request)

    async with Session(FakeModel(hang_after_the_pause), tools=[WebSearch()], store=tmp_path / "runs.db") as session:
        id = await session.start(ask)
        await is_paused.wait()
        await session.cancel(id)
    model = FakeModel(with_a_pause)
    async with Session(model, tools=[WebSearch()], store=tmp_path / "runs.db") as session:
        await session.resume(id, ask)
        assert (await session.wait(id)).result == ANSWER
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("later", "requests"), [(WebSearch(once=True), 0), (WebSearch(once=False), 2), (WebSearch(2, once=True), 2)]
)
async def test_reuse_follows_once_and_the_options_and_serves_the_citations(tmp_path, later, requests):
    async with Session(FakeModel(with_a_pause), tools=[WebSearch()], store=tmp_path / "runs.db") as session:
        await session.run(ask)
        with pytest.raises(UsageError, match="WebSearch take once="):
            await session.run(ask, reuse="latest")
    model = FakeModel(with_a_pause)
    async with Session(model, tools=[later], store=tmp_path / "runs.db") as session:
        id = await session.start(ask, reuse="latest")
        assert (await session.wait(id)).result == ANSWER
    async with Session(model, store=tmp_path / "runs.db") as session:
        assert (await session.inspect(id)).agents["tides"].citations == (TIDES, MOON)
    assert len(model.requests) == requests


async def test_an_agent_that_goes_on_from_a_changed_tool_keeps_only_the_citations_before_it(tmp_path):
    heights = ["high", "low"]

    @subflows.tool(once=False)
    def gauge() -> str:
        return heights.pop(0)

    def reply(request):
        if len(request.messages) == 1:
            return searched("", TIDES, tool_calls=[ToolCall("gauge", "{}")])
        return searched("High.", MOON) if request.messages[-1]["content"] == "high" else "Low."

    async def main(ctx):
        return len((await ctx.agent("tides", "How high?", tools=["web_search", gauge])).citations)

    async with Session(FakeModel(reply), tools=[WebSearch(once=True), gauge], store=tmp_path / "runs.db") as session:
        assert [await session.run(main, reuse="latest") for _ in range(2)] == [2, 1]


async def test_scripts_search_and_read_citations():
    script = subflows.Script("""
async def main(ctx):
    result = await ctx.agent("tides", "When is high water?", tools=["web_search"])
    return [result.output, [each.url for each in result.citations]]
""")
    assert await subflows.run(script, model=FakeModel(with_a_pause), tools=[WebSearch()]) == ANSWER


async def test_exports_have_the_citations_and_a_recording_plays_them_back(tmp_path):
    path = tmp_path / "runs.db"
    async with Session(FakeModel(with_a_pause), tools=[WebSearch()], store=path) as session:
        id = (await session.wait(await session.start(ask))).id
    cited = [{"url": TIDES.url, "title": "Tides", "text": TIDES.text}, {"url": MOON.url, "title": "", "text": ""}]
    assert json.loads(exported(path, id, tables.as_jsonl))["citations"] == cited
    (row,) = csv.DictReader(exported(path, id, tables.as_csv).splitlines())
    assert json.loads(row["citations"]) == cited

    (tmp_path / "tides.yaml").write_text(exported(path, id, recordings.as_recording))
    events = []
    assert (
        await subflows.run(ask, model=Replay(tmp_path / "tides.yaml"), tools=[WebSearch()], on_event=events.append)
        == ANSWER
    )
    assert [event.data["error"] for event in events if event.type == "provider.tool"] == [None, None]


def test_a_profile_file_may_use_another_programs_name_for_it(tmp_path):
    (tmp_path / "researcher.md").write_text("---\ntools: WebSearch\n---\nYou research.")
    (profile,) = subflows.load_profiles(tmp_path, [WebSearch()])
    assert profile.tools == ("web_search",)

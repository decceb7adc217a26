"""Searching agents under budgets, on servers that bill as the recorded traffic shows."""

import json

import pytest

import subflows
from subflows import Limits, Session, WebSearch
from subflows.agents.batches import batches
from subflows.core.records import run_of
from tests.models import batch_server
from tests.models.clients import model_on
from tests.models.servers import Messages, Raw, Received, Responses

pytestmark = pytest.mark.anyio

URL = "https://example.com/tides"
RESULTS = 7300  # tokens for each search


def whole(reply):
    return Raw([json.dumps(reply).encode()], "application/json")


def claude(received):
    """It uses every search that it is allowed, and pauses once."""
    uses, is_paused = received.body["tools"][-1]["max_uses"], len(received.body["messages"]) == 1
    search = {"type": "server_tool_use", "name": "web_search", "input": {"query": "tides"}}
    found = {"type": "web_search_tool_result", "content": []}
    blocks = [each for n in range(uses) for each in ({**search, "id": f"s{n}"}, {**found, "tool_use_id": f"s{n}"})]
    if not is_paused:
        cited = {
            "type": "web_search_result_location",
            "url": URL,
            "title": "T",
            "cited_text": "6",
            "encrypted_index": "e",
        }
        blocks = [{"type": "text", "text": "At six.", "citations": [cited]}]
    tokens = sum(2200 + done * RESULTS for done in range(uses + 1)) if is_paused else 2200
    usage = {"input_tokens": tokens, "output_tokens": 50, "server_tool_use": {"web_search_requests": uses * is_paused}}
    reason = "pause_turn" if is_paused else "end_turn"
    return whole({"type": "message", "content": blocks, "stop_reason": reason, "usage": usage})


def gpt(received):
    uses = received.body.get("max_tool_calls", 10)
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "tides"}}
    cited = {"type": "url_citation", "url": URL, "title": "T", "start_index": 0, "end_index": 2}
    said = {"type": "message", "content": [{"type": "output_text", "text": "At six.", "annotations": [cited]}]}
    usage = {"input_tokens": 4400 + uses * RESULTS, "output_tokens": 50}
    return whole({"object": "response", "status": "completed", "output": [*[search] * uses, said], "usage": usage})


SERVERS = [(Messages, claude, "claude-haiku-5-5"), (Responses, gpt, "gpt-6-luna")]


async def research(ctx, tools):
    results = await ctx.wait([ctx.agent(f"ask-{n}", f"When? {n}", tools=tools) for n in range(20)])
    return results, ctx.usage


@pytest.mark.parametrize(("provider", "answer", "name"), SERVERS)
async def test_twenty_searchers_keep_to_a_budget_with_their_fees(provider, answer, name):
    with provider(answer) as server:
        async with Session(model_on(server, name), tools=[WebSearch(3)]) as session:
            results, usage = await session.run(research, ["web_search"], limits=Limits(cost_budget=1))
            assert [(each.output, each.citations[0].url) for each in results] == [("At six.", URL)] * 20
            assert usage.cost_known
            assert usage.cost > 20 * 3 * 0.01

            results, usage = await session.run(research, ["web_search"], limits=Limits(cost_budget=0.1))
    assert 0.03 < usage.cost <= 0.1
    assert "with room for 3 web searches" in results[-1].error


async def test_a_search_among_the_models_options_is_reserved_for_too():
    with Responses(gpt) as server:
        model = model_on(server, "gpt-6-luna", extra_body={"tools": [{"type": "web_search"}]})
        results, usage = await subflows.run(research, [], model=model, limits=Limits(cost_budget=0.3))
    assert sum(each.ok for each in results) == 2
    assert 0.2 < usage.cost <= 0.3


async def test_the_cost_is_confirmed_before_the_first_search():
    with Responses(gpt) as server:
        async with Session(model_on(server, "gpt-6-luna"), tools=[WebSearch()]) as session:
            id = await session.start(research, ["web_search"], limits=Limits(confirm_cost=0.15))
            assert (await session.wait(id, "paused")).questions
            await session.cancel(id)
    assert not server.requests


async def test_a_paused_search_goes_on_in_the_next_batch_and_its_fees_are_not_halved(monkeypatch):
    replies = (json.loads(claude(asked).pieces[0]) for asked in map(turn_of, (1, 2)))
    first, second = ({"result": {"type": "succeeded", "message": reply}} for reply in replies)
    monkeypatch.setattr(batch_server, "_anthropic_line", lambda line: line)
    monkeypatch.setattr(batches, "GATHER_SECONDS", 0.01)
    monkeypatch.setattr(batches, "POLL_SECONDS", (0.02, 0.02))
    lines = [first, second]

    async def ask(ctx):
        return await ctx.agent("ask", "When?", tools=["web_search"])

    with batch_server.BatchServer("anthropic", lambda texts: lines.pop(0)) as server:
        async with Session(server.model(), tools=[WebSearch(1)], limits=Limits(cost_budget=1)) as session:
            record = await session.wait(await session.start(ask))
    result = record.result
    assert (result.output, result.citations[0].url, server.sizes) == ("At six.", URL, [1, 1])
    for_tokens = (result.usage.input_tokens * batch_server.PRICE[0] + 100 * batch_server.PRICE[1]) / 2
    assert (result.usage.cost, run_of(record).savings.batches) == pytest.approx((for_tokens + 0.01, for_tokens))


def turn_of(messages):
    return Received("", {}, {"tools": [{"max_uses": 1}], "messages": [{}] * messages}, 0)

"""A reply is charged as its provider bills it. The dollars are worked out by hand from the providers' prices."""

import json
from contextlib import aclosing

import pytest

import subflows
from subflows.models.pricing.counts import Counts
from subflows.models.pricing.prices import Price, Prices
from subflows.models.protocol import Resources
from subflows.models.providers.litellm import runtime
from subflows.models.providers.litellm.routes import find_route, list_price_in
from tests.models.clients import KEY
from tests.models.servers import Raw
from tests.models.test_chat_replies import answer_to, delta, used, whole
from tests.models.test_litellm_formats import named
from tests.models.test_sdk_models import events, message, response, text

pytestmark = pytest.mark.anyio

M = 1_000_000
OK = {"type": "message", "content": [{"type": "output_text", "text": "ok"}]}
SEARCH = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "news"}}
TOKENS = {"input_tokens": 100_000, "output_tokens": 0}


def claude(name="claude-sonnet-5-5", **options):
    return lambda server: subflows.Anthropic(name, base_url=server.url, api_key=KEY, **options)


def gpt(name="gpt-6.2-sol", **options):
    return lambda server: subflows.OpenAI(name, base_url=server.url, api_key=KEY, **options)


def direct(server):
    return subflows.OpenAICompatible("m", base_url=server.url)


async def charge(model, answer):
    usage = (await answer_to(model, answer)).usage
    return round(usage.cost, 6), usage.cost_known


def passes(*iterations, blocks=()):
    usage = {"input_tokens": 1000, "output_tokens": 100, "iterations": iterations}
    return message(*blocks, text("ok"), usage=usage)


def one_pass(kind, read=1000, written=100, **fields):
    return {"type": kind, "input_tokens": read, "output_tokens": written, **fields}


@pytest.mark.parametrize(
    ("other", "options", "cost"),
    [
        (one_pass("compaction", M, 1000), {}, (2.01 + 0.003, True)),
        (one_pass("advisor_message", M, 1000, model="claude-opus-4-8"), {}, (5.025 + 0.003, True)),
        (one_pass("advisor_message", M, 1000, model="claude-opus-4-8"), {"price": (0, 0)}, (5.025, True)),
        (one_pass("advisor_message", M, 1000, model="of-tomorrow"), {}, (0.003, False)),
    ],
)
async def test_each_pass_is_counted_at_its_own_models_price(other, options, cost):
    usage = (await answer_to(claude(**options), passes(other, one_pass("message")))).usage
    assert (usage.input_tokens, usage.output_tokens) == (M + 1000, 1100)
    assert (usage.cost, usage.cost_known) == (pytest.approx(cost[0]), cost[1])


@pytest.mark.parametrize(("written", "category", "cost"), [(0, "cyber", 0), (0, "bio", 0.002), (50, "cyber", 0.0025)])
async def test_a_declined_attempt_is_charged_only_if_anthropic_bills_it(written, category, cost):
    hop = {"type": "fallback", "from": {"model": "claude-sonnet-5-5"}, "trigger": {"category": category}}
    declined = one_pass("message", written=written, model="claude-sonnet-5-5")
    answer = passes(declined, one_pass("fallback_message", model="claude-opus-4-8"), blocks=[hop])
    assert await charge(claude(), answer) == (pytest.approx(cost + 0.0075), True)

    usage = {"input_tokens": 1000, "output_tokens": written}
    refusal = message(reason="refusal", stop_details={"category": category}, usage=usage)
    assert await charge(claude(), refusal) == (cost, True)


async def test_a_streamed_compaction_is_counted_once_and_keeps_its_summary():
    cached = {"input_tokens": 100, "cache_read_input_tokens": 50_000}
    last = {**one_pass("message"), "cache_read_input_tokens": 0}
    usage = {**last, "iterations": [one_pass("compaction") | cached, last]}
    answer = events(
        {"type": "message_start", "message": {"usage": cached}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "compaction", "content": None}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "compaction_delta", "content": "So far."}},
        {"type": "message_delta", "delta": {"stop_reason": "compaction"}, "usage": usage},
        {"type": "message_stop"},
    )
    reply = await answer_to(claude(), answer)
    assert (reply.finish, reply.usage.input_tokens, reply.usage.cache_read_tokens) == ("paused", 51_100, 50_000)
    assert reply.extra["as_received"] == [{"type": "compaction", "content": "So far."}]


def use(name, **fields):
    return {"type": "server_tool_use", "id": name, "name": name, "input": {}, **fields}


@pytest.mark.parametrize(
    ("blocks", "searches", "options", "cost"),
    [
        ([], 5, {}, (0.25, True)),
        ([], 5, {"price": (1e-6, 0)}, (0.15, True)),
        ([use("web_search")], 0, {}, (0.2, True)),  # it has yet to run
        ([use("web_fetch"), use("web_search", type="mcp_tool_use")], 0, {}, (0.2, True)),
        ([use("bash_code_execution")], 0, {}, (0.2, False)),
        ([use("code_execution"), use("web_search", caller={"type": "code_execution_20260120"})], 1, {}, (0.21, True)),
        ([use("of_tomorrow")], 1, {}, (0.21, False)),
    ],
)
async def test_claudes_tools_add_their_fees_or_make_the_cost_unknown(blocks, searches, options, cost):
    answer = message(*blocks, text("ok"), usage={**TOKENS, "server_tool_use": {"web_search_requests": searches}})
    assert await charge(claude(**options), answer) == cost


@pytest.mark.parametrize(
    ("items", "fields", "cost"),
    [
        ([SEARCH, SEARCH], {}, (0.22, True)),
        ([SEARCH], {"tool_usage": {"web_search": {"num_requests": 3}}}, (0.23, True)),
        ([SEARCH | {"status": "failed"}, SEARCH | {"action": {"type": "open_page"}}], {}, (0.2, True)),
        ([{"type": "file_search_call"}, {"type": "mcp_call", "name": "web_search"}], {}, (0.2025, True)),
        ([SEARCH, {"type": "image_generation_call"}], {}, (0.21, False)),
        ([], {"service_tier": "ultrafast"}, (0.6, True)),
        ([], {"service_tier": "scale"}, (0.2, False)),
    ],
)
async def test_openais_tools_and_tiers_are_priced_or_make_the_cost_unknown(items, fields, cost):
    assert await charge(gpt(), response(*items, OK, usage=TOKENS, **fields)) == cost


@pytest.mark.parametrize(
    ("kept", "ttl", "cost"),
    [
        ({"ttl_12h_tokens": 50_000, "ttl_30m_tokens": 50_000}, "12h", (0.375, True)),
        (None, "12h", (0.5, True)),
        (None, "30m", (0.25, True)),
        ({"ttl_48h_tokens": 100_000}, "30m", (0.25, False)),
    ],
)
async def test_a_cache_write_is_priced_by_its_lifetime(kept, ttl, cost):
    usage = {**TOKENS, "input_tokens_details": {"cache_write_tokens": 100_000, "cache_write_tokens_details": kept}}
    assert await charge(gpt(prompt_cache_options={"ttl": ttl}), response(OK, usage=usage)) == cost


async def test_a_budgets_rates_cover_what_the_options_ask_for_or_there_are_none():
    async def highest(model="gpt-6.2-sol", **options):
        return await Prices(model, provider="openai", options=options).highest()

    assert await highest() == (5e-6, 15e-6)
    assert await highest(service_tier="ultrafast") == (15e-6, 45e-6)
    assert await highest(prompt_cache_options={"ttl": "12h"}) == (10e-6, 15e-6)
    assert await highest(service_tier="of-tomorrow") is None
    assert await highest(prompt_cache_options={"ttl": "48h"}) is None


async def test_litellms_table_prices_what_the_first_list_lacks():
    row = {"litellm_provider": "openai", "input_cost_per_token": 1e-6, "output_cost_per_token": 0}
    row |= {"input_cost_per_token_dear": 6e-6, "input_cost_per_token_flex": 5e-7}
    for model, flex in (("gpt-6.2-sol", 0.002), ("of-tomorrow", 0.0005)):
        prices = Prices(model, provider="openai", otherwise=list_price_in(row))
        usages = [await prices.usage(Counts(1000, service_tier=tier)) for tier in ("dear", "flex", "other")]
        assert [usage.cost for usage in usages[:2]] == pytest.approx([0.006, flex])
        assert [usage.cost_known for usage in usages] == [True, True, False]


@pytest.mark.parametrize(("location", "share"), [("global", 1), ("europe-west1", 1.1)])
def test_a_region_of_vertex_is_dearer(location, share):
    rates = {"input_cost_per_token": 1, "output_cost_per_token": 1, "regional_endpoint_uplift_multiplier": 1.1}
    options = {"vertex_location": location, "model_info": rates}
    route = find_route(runtime._import(), "vertex_ai/gemini-3-flash-preview", options)
    assert list_price_in(route.row).cost_of(Counts(10)) == pytest.approx(10 * share)


async def test_a_batch_halves_each_pass_and_no_fee():
    counts = Counts(2 * M, batch=True, uses={"web_search": 10}, billed=(Counts(M), Counts(M, model="claude-opus-4-8")))
    assert (await Prices("claude-sonnet-5-5", provider="anthropic").usage(counts)).cost == pytest.approx(1 + 2.5 + 0.1)


async def test_a_given_price_says_nothing_of_a_search_that_is_not_listed():
    usage = await Prices("mine", given=Price.of((1, 1))).usage(Counts(3, uses={"web_search": 1}))
    assert (usage.cost, usage.cost_known) == (3, False)


@pytest.mark.parametrize(
    "stated",
    [
        {"cost": 0.025},
        {"cost": {"total_cost": 0.025}},
        {"cost_in_usd_ticks": 250_000_000},
        {"cost": 0.005, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}},
    ],
)
@pytest.mark.parametrize("read", [10, 0])
async def test_a_stated_cost_is_the_whole_cost(stated, read):
    assert await charge(direct, whole(delta(content="ok"), usage=used(read, **stated))) == (0.025, True)
    answer = response(SEARCH, {"type": "x_search_call"}, OK, usage={"input_tokens": read, **stated})
    assert await charge(gpt("grok-4.3"), answer) == (0.025, True)


async def test_mistrals_cached_tokens_are_cache_reads():
    reply = await answer_to(direct, whole(delta(content="ok"), usage=used(64, num_cached_tokens=32)))
    assert reply.usage.cache_read_tokens == 32


async def test_cohere_counts_its_tokens_and_charges_those_that_it_bills():
    usage = {
        "billed_units": {"input_tokens": 900, "output_tokens": 340},
        "tokens": {"input_tokens": 1500, "output_tokens": 346},
    }
    lines = (
        {"type": "message-start", "id": "1", "delta": {"message": {"role": "assistant"}}},
        {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": "ok"}}}},
        {"type": "message-end", "delta": {"finish_reason": "COMPLETE", "usage": usage}},
    )
    answer = Raw([f"{json.dumps(line)}\n".encode() for line in lines], "application/stream+json")
    reply = await answer_to(named("cohere_chat/command-a-03-2025"), answer)
    assert reply.usage == subflows.Usage(1500, 346, pytest.approx(900 * 2.5e-6 + 340 * 10e-6))


@pytest.mark.parametrize(("name", "cost"), [("gemini-2.5-flash", 0.03 + 0.035), ("gemini-3-flash-preview", 0.078)])
async def test_gemini_bills_a_prompt_or_each_query(name, cost):
    candidate = {"content": {"parts": [{"text": "ok"}]}, "finishReason": "STOP"}
    candidate["groundingMetadata"] = {"webSearchQueries": ["a", "b", ""]}
    body = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100_000, "totalTokenCount": 100_000}}
    assert await charge(named(f"gemini/{name}"), Raw([f"data: {json.dumps(body)}\n\n".encode()])) == (cost, True)


@pytest.mark.parametrize(
    ("kind", "name", "fields", "expected"),
    [
        ("Anthropic", "claude-sonnet-5-5", {}, (0, 0.01, 0)),
        ("Anthropic", "claude-sonnet-5-5", {"tools": [{"type": "web_search_20250305", "max_uses": 3}]}, (0, 0.01, 3)),
        ("Anthropic", "of-tomorrow", {"tools": [{"type": "web_search_20250305"}]}, (0, None, 10)),
        ("OpenAI", "gpt-6.2-sol", {"tools": [{"type": "web_search"}], "max_tool_calls": 20}, (0, 0.01, 20)),
        ("OpenAI", "gpt-6.2-sol", {"tools": [{"type": "file_search"}], "max_tool_calls": 20}, (0, 0.01, 0)),
        ("OpenAI", "gpt-4.1", {"tools": [{"type": "web_search_preview"}]}, (0, 0.025, 10)),
        ("LiteLLM", "openai/gpt-5-search-api", {"web_search_options": {}}, (0.01, 0, 0)),
        ("LiteLLM", "gemini/gemini-2.5-flash", {"tools": [{"googleSearch": {}}]}, (0, 0.035, 1)),
        ("LiteLLM", "gemini/gemini-3-flash-preview", {"tools": [{"google_search": {}}]}, (0, 0.014, 10)),
    ],
)
@pytest.mark.parametrize("price", [None, (1, 1)])
async def test_a_budget_is_told_of_the_searches_that_a_models_options_allow(kind, name, fields, expected, price):
    model = getattr(subflows, kind)(name, api_key=KEY, extra_body=fields, price=price)
    async with aclosing(Resources()) as resources:
        billing = (await model.info(resources)).billing
    billed = min(billing.own_searches, 1) if billing.bills_one_search else billing.own_searches
    assert (billing.fee, billing.search_fee, billed) == expected
    assert billing.fees_for(billing.own_searches) == billed * (billing.search_fee or 0)

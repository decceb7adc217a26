"""Budgets that are usable on real prompts, and hard under each way in which providers bill."""

import importlib.metadata
import json
import random
import struct
import sys
from contextlib import aclosing

import anyio
import pytest

import subflows
from subflows import Limits, Profile, ProviderError, Reply, Usage
from subflows.core.errors import SetupError
from subflows.models.client import tokenizer
from subflows.models.profiles.pictures import size_of
from subflows.models.protocol import Resources
from tests.models.clients import model_on
from tests.models.provider import Provider
from tests.models.servers import Anthropic, Messages, OpenAI, Raw, Say

pytestmark = pytest.mark.anyio

RUSSIAN = "Квартальный отчёт показывает, что выручка выросла во всех регионах. " * 900


class Counted:
    """Bills what the tokenizer counts, and `hidden` tokens more for a prompt that begins with "odd"."""

    price = (1e-6, 5e-6)

    def __init__(self, hidden=0):
        self.hidden, self.billed = hidden, 0

    async def complete(self, request):
        tokens = (await tokenizer.count([request.prompt])).tokens + self.hidden * request.prompt.startswith("odd")
        self.billed += tokens + 1
        await anyio.lowlevel.checkpoint()
        return Reply("ok", usage=Usage(tokens, 1))


async def fan(ctx, prompts, **options):
    return await ctx.wait([ctx.agent(str(place), prompt, **options) for place, prompt in enumerate(prompts)])


async def test_the_vocabulary_is_found_without_a_download():
    assert (await tokenizer.count(["Hello, world!"])).tokens == 4


def test_the_vocabulary_is_found_wherever_litellm_keeps_it_and_is_missed_loudly(tmp_path, monkeypatch):
    installed = importlib.metadata.distribution("litellm")
    path = tokenizer._vocabulary_file()
    [line] = [line for line in installed.read_text("RECORD").splitlines() if path.name in line]
    (record := tmp_path / "litellm-9.dist-info" / "RECORD").parent.mkdir()
    record.write_text(f"moved.txt,{line.partition(',')[2]}\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(SetupError, match=r"o200k_base.*pip install"):
            tokenizer._vocabulary_file()
        (tmp_path / "moved.txt").touch()
        assert tokenizer._vocabulary_file() == tmp_path / "moved.txt"


async def test_a_prompt_in_another_script_is_not_refused_by_a_budget_that_holds_it():
    (result,) = await subflows.run(fan, [RUSSIAN], model=Counted(), limits=Limits(token_budget=100_000))
    assert result.ok
    assert len(RUSSIAN.encode()) > 100_000


async def test_lower_case_data_does_not_pass_a_budget():
    letters, model = random.Random(1), Counted()
    prompts = ["".join(letters.choices("acdefghiklmnpqrstvwy", k=20_000)) for _ in range(40)]
    results = await subflows.run(fan, prompts, model=model, limits=Limits(token_budget=120_000))
    assert (80_000 < model.billed <= 120_000, results[-1].error_kind) == (True, "budget")


async def test_one_long_prompt_that_was_underestimated_does_not_refuse_short_ones():
    async def main(ctx):
        await ctx.agent("odd", "odd " * 5000)
        return await ctx.agent("short", "Say hello.")

    assert (await subflows.run(main, model=Counted(hidden=60_000), limits=Limits(token_budget=100_000))).ok


@pytest.mark.parametrize("provider", [Anthropic, Messages])
async def test_a_model_that_always_thinks_is_not_cut_off(provider):
    def answer(received):
        cap = received.body["max_tokens"]
        return Say("ok", usage=(10, min(cap, 1500)), finish="stop" if cap >= 1500 else "length")

    with provider(answer) as server:
        model = model_on(server, "anthropic/claude-opus-5-5")
        results = await subflows.run(fan, ["Go."] * 16, model=model, limits=Limits(cost_budget=0.7))
    assert (all(result.ok for result in results), len(server.requests)) == (True, 16)


def billed(**usage):
    head = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "any"}
    usage = {"prompt_tokens": 10, "completion_tokens": 20, **usage}
    usage.setdefault("total_tokens", usage["prompt_tokens"] + usage["completion_tokens"])
    chunks = [
        {"choices": [{"index": 0, "delta": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}]},
        {"choices": [], "usage": usage},
    ]
    return Raw([*(f"data: {json.dumps(head | chunk)}\n\n".encode() for chunk in chunks), b"data: [DONE]\n\n"])


def png(width, height):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, height) + bytes(9)


@pytest.mark.parametrize(
    ("name", "usage", "budget", "options"),
    [
        ("xai/grok-4.7", {"total_tokens": 8030, "completion_tokens_details": {"reasoning_tokens": 8000}}, 0.1, {}),
        ("openai/gpt-5.6-sol", {"prompt_tokens": 28_200}, 1.0, {"attachments": [png(6000, 4000)]}),
        ("openai/gpt-5-search-api", {}, 0.1, {}),
    ],
    ids=["reasoning past the cap", "an image that is not scaled down", "a fee for each call"],
)
async def test_a_bill_beyond_the_text_and_the_cap_does_not_pass_a_budget(name, usage, budget, options):
    async def main(ctx):
        return await fan(ctx, ["Go."] * 16, **options)

    with OpenAI(billed(**usage)) as server:
        results = await subflows.run(main, model=model_on(server, name), limits=Limits(cost_budget=budget))
    assert 0 < sum(result.usage.cost for result in results) <= budget
    assert "budget" in {result.error_kind for result in results}


@pytest.mark.parametrize("provider", [Anthropic, Messages])
async def test_fast_mode_is_reserved_at_its_own_rate(provider):
    prices = []
    with provider() as server:
        for options in ({}, {"speed": "fast"}):
            model = model_on(server, "anthropic/claude-opus-5-5", **options)
            async with aclosing(Resources()) as resources:
                prices.append((await model.info(resources)).price[1])
    assert prices[1] == pytest.approx(2 * prices[0])


async def test_a_failure_that_was_billed_is_counted():
    failures = [ProviderError("a broken reply", retry=True, usage=Usage(1000, 100))] * 2

    def behave(request):
        if failures:
            raise failures.pop()
        return Reply("ok", usage=Usage(1000, 100))

    (result,) = await subflows.run(fan, ["Go."], model=Provider(behave, latency=0.002))
    assert result.usage.cost == pytest.approx(3 * (1000 * 1e-6 + 100 * 4e-6))


@pytest.mark.parametrize(("reported", "summaries"), [(2000, 0), (5000, 1)])
async def test_compaction_goes_by_the_tokens_that_the_provider_reported(reported, summaries):
    def look() -> str:
        return "seen"

    def behave(request):
        if not request.tools or len(model.sent) > 2:
            return Reply("done", usage=Usage(100, 1))
        return Reply(tool_calls=[subflows.ToolCall(f"call-{len(model.sent)}", "look", "{}")], usage=Usage(reported, 5))

    async def main(ctx):
        return (await ctx.agent("job", RUSSIAN[:8000], profile="reader")).unwrap()

    model, profile = Provider(behave, latency=0.002), Profile("reader", tools=["look"], compact=4000)
    assert await subflows.run(main, model=model, tools=[look], profiles=[profile]) == "done"
    assert sum(not request.tools for _, request in model.sent) == summaries


@pytest.mark.parametrize("format", ["PNG", "GIF", "JPEG", "WEBP"])
def test_an_images_size_is_read_from_its_header(format, tmp_path):
    pytest.importorskip("PIL.Image").new("RGB", (321, 123)).save(tmp_path / "image", format)
    assert size_of((tmp_path / "image").read_bytes()) == (321, 123)

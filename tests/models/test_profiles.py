"""A model is the same model through every class."""

import json
from contextlib import aclosing
from dataclasses import replace

import pytest

import subflows
from subflows.agents.conversation import conversations
from subflows.models.profiles.table import profile_of
from subflows.models.protocol import Resources
from tests.models.clients import KEY, QUESTION, ask, model_on
from tests.models.servers import Anthropic, Messages, Say

pytestmark = pytest.mark.anyio

NOWHERE = "http://127.0.0.1:1"
UNBOUND = [
    "3-7-sonnet-20250219",
    "haiku-4-5",
    "sonnet-4-6",
    "opus-4-8",
    "opus-5",
    "sonnet-5",
    "fable-5",
    "mythos-preview",
]
BOUND = ["fable-5-1", "haiku-5-5", "opus-5-5", "sonnet-5-6", "opus-9"]


@pytest.mark.parametrize("model", UNBOUND + BOUND)
def test_a_claude_has_one_profile_through_every_class_and_cloud(model):
    name = f"claude-{model}"
    models = [
        subflows.Anthropic(name),
        subflows.OpenAI(name, base_url=NOWHERE),
        subflows.OpenAICompatible(f"anthropic/{name}", base_url=NOWHERE),
        subflows.LiteLLM(f"anthropic/{name}"),
        subflows.LiteLLM(f"bedrock/us.anthropic.{name}-v1:0"),
        subflows.LiteLLM(f"vertex_ai/{name}@20260101"),
        subflows.LiteLLM("azure_ai/our-deployment", base_model=name),
    ]
    assert [each.profile for each in models] == [profile_of(name)] * len(models)
    assert profile_of(name).binds_thinking == (model in BOUND)


@pytest.mark.parametrize("name", ["anthropic/claude-sonnet-4-5", "anthropic/claude-opus-5-5"])
async def test_a_claude_has_the_same_limits_and_prices_through_litellm(name):
    async with aclosing(Resources()) as resources:
        own = await subflows.Anthropic(name).info(resources)
        assert await subflows.LiteLLM(name).info(resources) == replace(own, web_search=False)


@pytest.mark.parametrize("provider", [Anthropic, Messages])
async def test_thinking_that_is_not_bound_outlives_a_new_system_prompt(provider):
    with provider(Say("Hi.", thinking=["Hm."])) as server:
        model = model_on(server, "anthropic/claude-opus-5", api_key=KEY)
        reply = await ask(model, system="A")
        await ask(model, system="B", messages=[QUESTION, conversations.assistant(reply.text, [], reply, []), QUESTION])
    assert Anthropic.SIGNATURE in json.dumps(server.requests[1].body)


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "on request"),
        ("Qwen/Qwen3-8B", "by default"),
        ("grok-4-fast-non-reasoning", "never"),
        ("ft:o4-mini:team", "by default"),
        ("gpt-4o", "never"),
    ],
)
def test_only_a_model_that_reasons_unasked_is_taken_to(name, reasoning):
    assert profile_of(name).reasoning == reasoning

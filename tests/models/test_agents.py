"""Whole agents, from `ctx.agent` to a provider's wire and back."""

import json

import pydantic
import pytest

import subflows
from tests.models.clients import KEY, model_on
from tests.models.servers import Anthropic, Direct, Fail, Gemini, Ollama, OpenAI, Say, Silence

pytestmark = pytest.mark.anyio


class Forecast(pydantic.BaseModel):
    city: str
    degrees: int


def weather(city: str) -> str:
    """Look up the weather."""
    return f"7 degrees in {city}"


async def forecast(ctx):
    return await ctx.agent("forecast", "How warm is Oslo?", list[Forecast], tools=["weather"])


def session_on(server, name):
    return subflows.Session(model_on(server, name), tools=[weather])


@pytest.mark.parametrize(
    ("provider", "name", "native"),
    [
        (OpenAI, "openai/gpt-4o-mini", True),
        (OpenAI, "openai/home-made", False),
        (Anthropic, "anthropic/claude-sonnet-4-5", True),
        (Anthropic, "anthropic/new", False),
        (Gemini, "gemini/gemini-2.5-flash", False),
        (Ollama, "ollama/tiny:1b", False),
        (Direct, "served", False),
    ],
)
async def test_an_agent_uses_a_tool_and_repairs_its_answer(provider, name, native, monkeypatch):
    def answer(degrees):
        value = {"result": [{"city": "Oslo", "degrees": degrees}]}
        return Say(json.dumps(value)) if native else Say(calls=[("emit_result", value)])

    with provider(Say(calls=[("weather", {"city": "Oslo"})]), answer("mild"), answer(7)) as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        async with session_on(server, name) as session:
            result = await session.run(forecast)
        await server.until_disconnected()
    assert result.unwrap() == [Forecast(city="Oslo", degrees=7)]
    assert (result.usage.input_tokens, result.usage.output_tokens) == (30, 15)
    assert "7 degrees in Oslo" in json.dumps(server.requests[1].body)
    assert "output[0].degrees" in json.dumps(server.requests[2].body)


async def test_a_rejected_call_fails_its_job_without_the_key():
    with OpenAI(Fail(401, f"{KEY} is wrong")) as server:
        async with session_on(server, "openai/gpt-4o-mini") as session:
            result = await session.run(forecast)
    assert result.error_kind == "provider"
    assert result.error == "openai answered 401 for gpt-4o-mini: [hidden] is wrong. Check the API key."


async def test_cancelling_a_run_closes_its_connection():
    with OpenAI(Silence()) as server:
        async with session_on(server, "openai/gpt-4o-mini") as session:
            run_id = await session.start(forecast)
            await server.until_requests(1)
            await session.cancel(run_id)
            await server.until_disconnected()
            assert session.workflows[run_id].status == "cancelled"

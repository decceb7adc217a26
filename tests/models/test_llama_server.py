"""The agent loop against a server that we did not write: `llama-server`, on the PATH or named by LLAMA_SERVER."""

import os
import shutil
from pathlib import Path
from typing import Literal

import pydantic
import pytest

import subflows
from subflows.models.providers.local.model import DEFAULT_SOURCE
from tests.models import llama
from tests.models.clients import KEY, ask

PROGRAM = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not PROGRAM, reason="needs llama.cpp's llama-server, on the PATH or named by LLAMA_SERVER"),
    pytest.mark.parametrize("client", ["direct", "litellm", "messages", "responses"]),
]


class Forecast(pydantic.BaseModel):
    city: Literal["Oslo", "Lima", "Rome"]
    degrees: int = pydantic.Field(ge=-50, le=50)
    note: str | None = pydantic.Field(default=None, pattern=r"\w+")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    pytest.importorskip("gguf")
    hub = pytest.importorskip("huggingface_hub")
    folder = hub.snapshot_download(
        DEFAULT_SOURCE, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]
    )
    file = tmp_path_factory.mktemp("llama") / "model.gguf"
    llama.convert(Path(folder), file)
    with llama.serving(PROGRAM, file, KEY) as url:
        yield url
    file.unlink()


def model_at(url, client, key=KEY):
    options = {"api_key": key, "temperature": 0, "max_tokens": 80}
    if client == "messages":
        return subflows.Anthropic("small", base_url=url, **options)
    if client == "responses":
        return subflows.OpenAI("small", base_url=url, **options)
    options["model_info"] = {"supports_response_schema": True}  # it has that mode only in the chat format
    if client == "direct":
        return subflows.OpenAICompatible("small", base_url=url, **options)
    return subflows.LiteLLM("openai/small", api_base=url, **options)


async def test_an_agent_calls_a_tool_and_answers_to_a_schema(url, client):
    asked = []

    def weather(city: str) -> str:
        """Look up the weather."""
        asked.append(city)
        return f"It is 7 degrees in {city}."

    async def main(ctx):
        return await ctx.agent("forecast", "How warm is Oslo?", Forecast, tools=["weather"])

    result = await subflows.run(main, model=model_at(url, client), tools=[weather])
    assert (result.unwrap(), asked) == (Forecast(city="Oslo", degrees=7), ["Oslo"])
    assert result.usage.input_tokens > result.usage.output_tokens > 0


async def test_its_schema_mode_cap_and_errors_are_understood(url, client):
    model = model_at(url, client)
    if client in ("direct", "litellm"):
        assert (await ask(model, output_schema={"enum": ["yes", "no"]})).text in ('"yes"', '"no"')
    cut = await ask(model, max_output_tokens=2)
    assert (cut.finish, cut.usage.output_tokens) == ("length", 2)
    with pytest.raises(subflows.ProviderError, match="Shorten the prompt") as too_long:
        await ask(model, system="Be brief. " * 1000)
    with pytest.raises(subflows.ProviderError, match="Check the API key") as wrong_key:
        await ask(model_at(url, client, "another-key"))
    assert (too_long.value.retry, too_long.value.lasting, wrong_key.value.lasting) == (False, False, True)

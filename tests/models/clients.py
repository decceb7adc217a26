"""A model for each of the loopback servers, and one request to it."""

import json
import re
from contextlib import aclosing

import subflows
from subflows.models.protocol import Request, Resources
from tests.models.servers import Anthropic, Direct, Gemini, Messages, Ollama, OpenAI, Responses

KEY = "planted-4f9c2e71d8"
NAMES = {
    OpenAI: "openai/gpt-4o-mini",
    Anthropic: "anthropic/claude-sonnet-4-5",
    Gemini: "gemini/gemini-2.5-flash",
    Ollama: "ollama/tiny:1b",
    Direct: "served",
    Messages: "claude-sonnet-5-5",
    Responses: "gpt-6.2-sol",
}
HOSTED = [OpenAI, Anthropic, Gemini, Direct, Messages, Responses]
CLASSES = {Direct: "OpenAICompatible", Messages: "Anthropic", Responses: "OpenAI"}
QUESTION = {"role": "user", "content": "Hello?"}


def model_on(server, name=None, **options):
    name, options = name or NAMES[type(server)], {"api_key": KEY, **options}
    if type(server) in CLASSES:
        return getattr(subflows, CLASSES[type(server)])(name, base_url=server.url, **options)
    return subflows.LiteLLM(name, api_base=server.url, **options)


def maker_of(provider):
    return provider.__name__ if provider is Direct else CLASSES.get(provider, provider.__name__)


def number_in(received):
    """The "#12" of a job's prompt."""
    return int(re.search(r"#(\d+)", json.dumps(received.body))[1])


def request(resources, messages=(QUESTION,), **fields):
    return Request("job", "job", "Hello?", messages, resources=resources, **fields)


async def ask(model, **fields):
    async with aclosing(Resources()) as resources:
        return await model.complete(request(resources, **fields))

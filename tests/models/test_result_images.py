"""An image in a tool's result reaches the model in every format."""

import json

import pytest

import subflows
from subflows.models.profiles.cache_marks import CachePlan, Mark
from subflows.models.wire.turns import with_images_after_results
from tests.models.clients import QUESTION, ask
from tests.models.servers import Anthropic, Direct, Gemini, Messages, Ollama, OpenAI, Provider, Raw, Responses
from tests.models.test_litellm_formats import AWS, PICTURE, PNG, bedrock
from tests.models.test_offered_tools import LOOK, sent

pytestmark = pytest.mark.anyio

CALLS = [{"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}} for id in "ab"]
MESSAGES = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": ""}, *PICTURE]},
    {"role": "tool", "tool_call_id": "b", "content": "Nothing."},
]


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        (Messages, ["messages", 2, "content", 0, "content", 1, "source", "data"]),
        (Anthropic, ["messages", 2, "content", 3, "source", "data"]),
        (Responses, ["input", 3, "output", 2, "image_url"]),
        (Direct, ["messages", 4, "content", 1, "image_url", "url"]),
        (OpenAI, ["messages", 4, "content", 1, "image_url", "url"]),
        (Gemini, ["contents", 3, "parts", 1, "inline_data", "data"]),
        (Ollama, ["messages", 4, "images", 0]),
    ],
)
async def test_it_is_sent_once_and_as_an_image(provider, path):
    before = json.dumps(MESSAGES)
    found = body = await sent(provider, messages=MESSAGES, tools=[LOOK])
    for step in path:
        found = found[step]
    assert found.endswith(PNG)
    assert [json.dumps(body).count(text) for text in (PNG, "Look.", "Nothing.")] == [1, 1, 1]
    assert json.dumps(MESSAGES) == before


async def test_it_reaches_bedrock_in_the_turn_of_the_results():
    with Provider(Raw(list(bedrock("end_turn")), "application/vnd.amazon.eventstream")) as server:
        model = subflows.LiteLLM("bedrock/converse/us.amazon.nova-pro-v1:0", api_base=server.url, **AWS)
        await ask(model, messages=MESSAGES, tools=[LOOK])
    *_, last = server.requests[0].body["messages"]
    assert [next(iter(block)) for block in last["content"]] == ["toolResult", "toolResult", "text", "image"]


@pytest.mark.parametrize("provider", [Messages, Anthropic])
@pytest.mark.parametrize("order", [(2, 3), (3, 2)])
async def test_the_mark_for_the_cache_is_on_the_last_block(provider, order):
    messages = [*MESSAGES[:2], *(MESSAGES[place] for place in order)]
    body = await sent(provider, messages=messages, tools=[LOOK], cache=CachePlan([Mark(3)], [], {}, "k", lambda: None))
    assert "cache_control" in body["messages"][-1]["content"][-1]
    assert json.dumps(body).count("cache_control") == 1


def test_a_server_that_wants_a_reply_to_results_gets_one_before_the_images():
    roles = [message["role"] for message in with_images_after_results(MESSAGES, needs_reply=True)]
    assert roles[2:] == ["tool", "tool", "assistant", "user"]

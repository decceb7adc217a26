"""What is sent for the tools that a provider runs, and for a turn that it paused."""

import json
from contextlib import aclosing

import anthropic
import pytest

import subflows
from subflows import ProviderError, UsageError
from subflows.agents.conversation import conversations
from subflows.models.profiles.cache_marks import CachePlan, Mark
from subflows.models.protocol import EMIT_RESULT, Resources
from subflows.models.providers.litellm import gemini
from subflows.models.providers.litellm.routes import find_route
from subflows.models.search import WebSearch
from tests.models.clients import KEY, QUESTION, ask, model_on, request
from tests.models.servers import Anthropic, Direct, Gemini, Messages, OpenAI, Raw, Responses, Say

pytestmark = pytest.mark.anyio

LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CLAUDE_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
GEMINI_3 = "gemini/gemini-3.5-flash"
USE = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
SO_FAR = {"type": "text", "text": "So far."}


async def sent(provider, name=None, options=None, **fields):
    with provider(Say("Done.")) as server:
        await ask(model_on(server, name, **(options or {})), **fields)
    return server.requests[0].body


def claudes(*blocks, **fields):
    author = "anthropic/claude-sonnet-5-5"
    return {"role": "assistant", "content": "So far.", "as_received": list(blocks), "written_by": author, **fields}


def kinds(body):
    return [[block["type"] for block in turn["content"]] for turn in body["messages"]]


async def test_claude_searches_beside_a_schema_and_is_not_forced_to_answer():
    search = WebSearch(3, blocked_domains=["a.org/b"])
    body = await sent(Messages, "claude-haiku-4-5", web_search=search, output_schema=SCHEMA)
    assert body["tools"][0]["name"] == EMIT_RESULT
    assert body["tools"][1:] == [{**CLAUDE_SEARCH, "max_uses": 3, "blocked_domains": ["a.org/b"]}]
    assert not body.keys() & {"tool_choice", "output_config"}


@pytest.mark.parametrize("has_mode", [True, False])
async def test_gpt_searches_beside_a_schema_and_is_not_forced_to_answer(has_mode):
    options = {"model_info": {"supports_response_schema": has_mode}}
    body = await sent(Responses, None, options, web_search=WebSearch(3, ["a.org"]), output_schema=SCHEMA)
    assert body["tools"][-1] == {"type": "web_search", "filters": {"allowed_domains": ["a.org"]}}
    assert (body["max_tool_calls"], "text" in body, "tool_choice" in body) == (3, has_mode, False)


async def test_gemini_3_searches_beside_functions_and_a_schema():
    body = await sent(Gemini, GEMINI_3, web_search=WebSearch(), output_schema=SCHEMA, tools=[LOOK])
    assert [each["name"] for each in body["tools"][0]["function_declarations"]] == ["look", EMIT_RESULT]
    assert body["tools"][1:] == [{"googleSearch": {}}]
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


@pytest.mark.parametrize(("name", "has_mode"), [(GEMINI_3, True), ("gemini/gemini-2.5-flash", False)])
async def test_gemini_is_asked_for_its_answer_in_a_way_that_leaves_it_the_search(name, has_mode):
    body = await sent(Gemini, name, web_search=WebSearch(), output_schema=SCHEMA)
    assert body["tools"] == [{"googleSearch": {}}]
    assert ("response_json_schema" in body.get("generationConfig", {})) == has_mode
    assert ("JSON Schema" in json.dumps(body.get("system_instruction"))) != has_mode


@pytest.mark.parametrize("search", [WebSearch(), None])
async def test_what_gemini_found_goes_back_with_a_functions_result_while_it_can_search(search):
    use = {"toolType": "GOOGLE_SEARCH_WEB", "id": "u1"}
    found = [
        {"toolCall": {**use, "args": {"queries": ["q"]}}, "thoughtSignature": "b25l"},
        {"toolResponse": {**use, "response": {"search_suggestions": "s"}}, "thoughtSignature": "dHdv"},
    ]
    chunks = [Gemini._chunk(None, part) for part in found]
    chunks.append(Gemini._chunk(None, {"functionCall": {"name": "look", "args": {}}}, (9, 9), finishReason="STOP"))
    with Gemini(Raw([chunk.encode() for chunk in chunks]), Say("Done.")) as server:
        model = model_on(server, GEMINI_3)
        reply = await ask(model, tools=[LOOK], web_search=WebSearch())
        called = conversations.assistant("", reply.tool_calls, reply, [])
        result = conversations.tool_result(called["tool_calls"][0], "Seen.")
        await ask(model, tools=[LOOK], web_search=search, messages=[QUESTION, called, result])
    parts = server.requests[1].body["contents"][1]["parts"]
    assert [part for part in parts if part.keys() & {"toolCall", "toolResponse"}] == (found if search else [])


def test_vertex_blocks_domains_and_is_not_sent_the_field_that_it_lacks():
    import litellm

    route, arguments = (
        find_route(litellm, "vertex_ai/gemini-3.5-flash", {}),
        {"messages": [], "tools": json.loads(json.dumps([LOOK]))},
    )
    tools = gemini.provider_tools_of(route, {}, request(None, web_search=WebSearch(blocked_domains=["a.org"])))
    gemini.set_tools(arguments, tools, route)
    assert arguments["extra_body"]["tools"][1:] == [{"googleSearch": {"excludeDomains": ["a.org"]}}]
    assert arguments.keys() == {"messages", "tools", "extra_body"}


@pytest.mark.parametrize(
    ("provider", "name", "options", "fields", "fix"),
    [
        (Gemini, GEMINI_3, {}, {"web_search": WebSearch(5, ["a.org"])}, "allowed_domains"),
        (Gemini, GEMINI_3, {}, {"web_search": WebSearch(5, (), ["a.org"])}, "only on Vertex"),
        (Gemini, None, {}, {"web_search": WebSearch(), "tools": [LOOK]}, "Gemini 3"),
        (Gemini, None, {"web_search_options": {}}, {"tools": [LOOK]}, "Gemini 3"),
        (Responses, None, {}, {"web_search": WebSearch(5, ["a.org/b"])}, "no paths"),
        (Responses, "gpt-5", {}, {"web_search": WebSearch(), "reasoning": "minimal"}, "reasoning='low'"),
        (Direct, None, {}, {"web_search": WebSearch()}, "Use Anthropic"),
        (Anthropic, None, {}, {"web_search": WebSearch()}, "Use Anthropic"),
        (
            Messages,
            None,
            {"extra_body": {"tools": [{**CLAUDE_SEARCH, "allowed_domains": ["a.org"]}]}},
            {"web_search": WebSearch(5, ["b.org"])},
            "Keep one filter",
        ),
    ],
)
async def test_a_search_that_cannot_be_honoured_is_not_sent(provider, name, options, fields, fix):
    with provider(Say("Done.")) as server, pytest.raises(ProviderError, match=fix) as raised:
        await ask(model_on(server, name, **options), **fields)
    assert (server.requests, raised.value.retry, raised.value.billed) == ([], False, False)


async def test_only_a_model_that_can_search_says_so():
    nowhere, can = "http://127.0.0.1:1", {"supports_web_search": True}
    aws = {"aws_access_key": "id", "aws_secret_key": KEY, "aws_region": "us-east-1", "base_url": nowhere}
    able = [
        subflows.Anthropic("claude-haiku-4-5"),
        subflows.OpenAI("gpt-6-luna"),
        subflows.OpenAI("grok-4.3", base_url=nowhere, model_info=can),
        subflows.LiteLLM("gemini/gemini-2.5-flash"),
        subflows.LiteLLM("vertex_ai/gemini-9-pro"),
    ]
    async with aclosing(Resources()) as resources, anthropic.AsyncAnthropicBedrock(**aws) as bedrock:
        unable = [
            subflows.Anthropic("claude-haiku-4-5", client=bedrock),
            subflows.Anthropic("small", base_url=nowhere),
            subflows.OpenAI("gpt-4.1-nano"),
            subflows.OpenAICompatible("gpt-6-luna", base_url=nowhere, model_info=can),
            subflows.LiteLLM("openai/gpt-6-luna"),
            subflows.LiteLLM("gemini/gemini-2.5-flash", model_info={"supports_web_search": False}),
        ]
        assert [model for model in able + unable if (await model.info(resources)).web_search] == able


@pytest.mark.parametrize(
    ("provider", "name", "tool"),
    [
        (Messages, None, CLAUDE_SEARCH),
        (Anthropic, None, CLAUDE_SEARCH),
        (Responses, None, {"type": "web_search"}),
        (Direct, None, {"type": "openrouter:web_search"}),
        (OpenAI, "openrouter/openai/gpt-4o", {"type": "openrouter:web_search"}),
        (OpenAI, "groq/openai/gpt-oss-20b", {"type": "browser_search"}),
        (Gemini, GEMINI_3, {"urlContext": {}}),
    ],
)
@pytest.mark.parametrize("own", [[], [LOOK]])
async def test_a_models_tools_are_sent_beside_the_agents_own(provider, name, tool, own):
    body = await sent(provider, name, {"extra_body": {"tools": [tool]}}, tools=own)
    assert body["tools"][len(own) :] == [tool]
    assert ('"look"' in json.dumps(body["tools"])) == bool(own)


@pytest.mark.parametrize(
    ("provider", "name", "tool", "more"),
    [
        (Messages, None, {**CLAUDE_SEARCH, "max_uses": 2, "allowed_domains": ["a.org"]}, {}),
        (Responses, None, {"type": "web_search_preview", "search_context_size": "low"}, {"type": "web_search"}),
        (Gemini, GEMINI_3, {"googleSearch": {}}, {}),
    ],
)
async def test_a_models_own_search_keeps_its_settings_and_is_sent_once(provider, name, tool, more):
    body = await sent(provider, name, {"extra_body": {"tools": [tool]}}, web_search=WebSearch())
    assert body["tools"] == [tool | more]


@pytest.mark.parametrize("options", [{"tools": [CLAUDE_SEARCH]}, {"extra_body": {"tools": CLAUDE_SEARCH}}])
def test_tools_in_the_wrong_place_or_shape_are_refused(options):
    with pytest.raises(UsageError, match="extra_body"):
        subflows.Anthropic("claude-haiku-4-5", **options)


async def test_a_paused_turn_goes_back_as_it_came():
    paused = claudes(SO_FAR, USE, paused=True, citations=[{"url": "u"}], provider_calls=[{"name": "web_search"}])
    cache = CachePlan([Mark(1)], [], {}, "key", lambda: None)
    body = await sent(Messages, messages=[QUESTION, paused], web_search=WebSearch(), cache=cache)
    assert body["messages"][1:] == [{"role": "assistant", "content": [SO_FAR, USE]}]


@pytest.mark.parametrize("provider", [Messages, Anthropic, Responses, Direct, Gemini])
async def test_another_models_paused_turn_is_followed_by_the_users(provider):
    paused = claudes(SO_FAR, USE, paused=True, citations=[{"url": "u"}], written_by="another")
    body = await sent(provider, messages=[QUESTION, paused])
    turns = body.get("messages") or body.get("input") or body["contents"]
    assert (len(turns), turns[-1]["role"]) == (3, "user")
    assert not any(word in json.dumps(body) for word in ("paused", "citations", "srvtoolu"))


CALL = {"type": "tool_use", "id": "c1", "name": "look", "input": "{}"}
MIXED = [
    claudes(USE, CALL, tool_calls=[{"id": "c1", "function": {"name": "look", "arguments": "{}"}}]),
    {"role": "tool", "tool_call_id": "c1", "content": "Seen."},
]


@pytest.mark.parametrize(
    ("later", "search", "expected"),
    [
        (MIXED, WebSearch(), [["server_tool_use", "tool_use"], ["tool_result"]]),
        (MIXED, None, [["tool_use"], ["tool_result"]]),
        ([*MIXED, QUESTION], WebSearch(), [["tool_use"], ["tool_result", "text"]]),
        ([claudes(SO_FAR, USE)], None, [["text"], ["text"]]),
        ([claudes(FOUND, SO_FAR), QUESTION], None, [["text"], ["text"]]),
        ([claudes(USE), claudes(FOUND, SO_FAR), QUESTION], None, [[USE["type"], FOUND["type"], "text"], ["text"]]),
    ],
)
async def test_a_past_search_is_left_out_only_where_claude_would_refuse_it(later, search, expected):
    body = await sent(Messages, messages=[QUESTION, *later], web_search=search, tools=[LOOK])
    assert kinds(body)[1:] == expected


@pytest.mark.parametrize("provider", [Messages, Responses, Direct])
async def test_replies_that_merely_follow_each_other_get_no_turn_between_them(provider):
    replies = [{"role": "assistant", "content": text} for text in ("One.", "Two.")]
    body = json.dumps(await sent(provider, messages=[QUESTION, *replies, QUESTION]))
    assert ("One." in body, "Two." in body, "Go on." in body) == (True, True, False)

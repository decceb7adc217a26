"""What litellm would hide in the providers' own formats."""

import base64
import binascii
import json
import struct
import threading
from contextlib import aclosing

import anyio
import httpx
import httpx2
import pytest

import subflows
from subflows import ProviderError, UsageError
from subflows.agents.conversation import conversations
from subflows.models.protocol import Resources
from subflows.models.wire import streams
from tests.models.clients import QUESTION, ask, request
from tests.models.servers import Anthropic, Fail, Provider, Raw, Say
from tests.models.test_chat_replies import STOCK, answer_to, delta, failure_of, lite, used, whole

pytestmark = pytest.mark.anyio

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(60))).decode()
PICTURE = [
    {"type": "text", "text": "Look."},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
]
AWS = {"aws_access_key_id": "test-id", "aws_secret_access_key": "test-secret", "aws_region_name": "us-east-1"}


def named(name, **options):
    return lambda server: lite(server, name, **options)


def sse(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def claude(reason, pieces=("Hi.",)):
    yield sse("message_start", message={"id": "m", "model": "m", "content": [], "usage": {"input_tokens": 10}})
    yield sse("content_block_start", index=0, content_block={"type": "text", "text": ""})
    for piece in pieces:
        yield sse("content_block_delta", index=0, delta={"type": "text_delta", "text": piece})
    yield sse("message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 5})


def gemini(reason):
    candidate = {"index": 0, "content": {"role": "model", "parts": [{"text": "Hi."}]}, "finishReason": reason}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
    return [f"data: {json.dumps({'candidates': [candidate], 'usageMetadata': usage})}\n\n".encode()]


def frame(kind, **payload):
    headers = b""
    for name, value in {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}.items():
        headers += bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
    body = headers + json.dumps(payload).encode()
    message = struct.pack(">II", len(body) + 16, len(headers))
    message += struct.pack(">I", binascii.crc32(message)) + body
    return message + struct.pack(">I", binascii.crc32(message))


def bedrock(reason):
    yield frame("messageStart", role="assistant")
    yield frame("contentBlockDelta", contentBlockIndex=0, delta={"text": "Hi."})
    if reason:
        yield frame("messageStop", stopReason=reason)
        yield frame("metadata", usage={"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}, metrics={})


def responses(*messages):
    response = {"id": "r", "object": "response", "created_at": 1, "model": "m", "output": []}
    yield sse("response.created", response=response)
    items = []
    for at, (phase, field, text) in enumerate(messages):
        kind = "refusal" if field == "refusal" else "output_text"
        item = {"type": "message", "id": f"m{at}", "role": "assistant", "phase": phase, "status": "completed"}
        items.append({**item, "content": [{"type": kind, field: text}]})
        yield sse("response.output_item.added", output_index=at, item={**item, "content": []})
        yield sse(f"response.{kind}.delta", output_index=at, content_index=0, item_id=item["id"], delta=text)
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    yield sse("response.completed", response={**response, "status": "completed", "output": items, "usage": usage})


CLAUDE = named("anthropic/claude-sonnet-5-5")
FORMATS = {
    "claude": (CLAUDE, lambda reason: Raw(list(claude(reason)))),
    "gemini": (named("gemini/gemini-2.5-flash"), lambda reason: Raw(gemini(reason))),
    "bedrock": (
        named("bedrock/amazon.nova-lite-v1:0", **AWS),
        lambda reason: Raw(list(bedrock(reason)), "application/vnd.amazon.eventstream"),
    ),
}


@pytest.mark.parametrize(
    ("format", "reason", "finish"),
    [
        ("claude", "model_context_window_exceeded", "length"),
        ("gemini", "RECITATION", "refusal"),
        ("bedrock", "end_turn", "stop"),
        ("bedrock", "guardrail_intervened", "refusal"),
    ],
)
async def test_the_providers_own_finish_reason_counts(format, reason, finish):
    model, answer = FORMATS[format]
    reply = await answer_to(model, answer(reason))
    assert (reply.finish, reply.usage.input_tokens, reply.usage.output_tokens) == (finish, 10, 5)


@pytest.mark.parametrize("format", FORMATS)
async def test_an_unknown_or_missing_finish_reason_is_no_answer(format):
    model, answer = FORMATS[format]
    assert (await failure_of(model, answer("SOMETHING_NEW"), "stopped with SOMETHING_NEW")).usage.output_tokens == 5
    await failure_of(model, answer(None), "ended before")


async def test_commentary_is_never_the_answer_and_a_refusal_is_one():
    model, pieces = named("openai/responses/gpt-4o-mini"), []
    comment, final = ("commentary", "text", "Let me check."), ("final_answer", "text", "42")
    reply = await answer_to(model, Raw(list(responses(comment, final))), stream=lambda *piece: pieces.append(piece))
    assert (reply.text, pieces) == ("42", [("reasoning", "Let me check."), ("text", "42")])
    assert (await answer_to(model, Raw(list(responses(comment))))).finish == "empty"
    refused = await answer_to(model, Raw(list(responses((None, "refusal", "No.")))))
    assert (refused.text, refused.finish) == ("No.", "refusal")


async def test_a_reply_that_litellm_does_not_stream_is_checked_too():
    *_, last = responses(("commentary", "text", "Let me check."), ("final_answer", "text", "42"))
    response = json.loads(last.partition(b"data:")[2])["response"]
    reply = await answer_to(named("openai/responses/m"), Raw([json.dumps(response).encode()], "application/json"))
    assert (reply.text, reply.usage.output_tokens) == ("42", 5)


async def test_reasoning_items_go_only_to_the_responses_format():
    name, items = "openai/gpt-4o-mini", [{"type": "reasoning", "id": "r", "encrypted_content": "signed", "summary": []}]
    past = {"role": "assistant", "content": "Hi.", "reasoning_items": items, "as_received": items, "written_by": name}
    with Provider(whole(delta(content="Hi."))) as server:
        await ask(lite(server, name), messages=[QUESTION, past, QUESTION])
    assert "signed" not in json.dumps(server.requests[0].body)


async def test_a_drip_is_a_stall_and_the_size_cap_holds(monkeypatch, stalls_once_sent):
    def drip():
        while True:
            yield ""

    await failure_of(named("anthropic/m", stall_timeout=0.2), Raw(claude("end_turn", drip())), "went silent")
    monkeypatch.setattr(streams, "MAX_REPLY", 1000)
    await failure_of(CLAUDE, Raw(list(claude("end_turn", ["x" * 600] * 3))), "size cap")


async def test_thinking_that_is_bound_to_another_system_prompt_is_dropped():
    class Lenient(Anthropic):
        def objections(self, body):
            yield from ()

    with Lenient(Say("Hi.", thinking=["Hm."])) as server:
        reply = await ask(CLAUDE(server), system="A", tools=[STOCK])
        history = [QUESTION, conversations.assistant(reply.text, [], reply, []), QUESTION]
        for system in "AB":
            await ask(CLAUDE(server), system=system, tools=[STOCK], messages=history)
    assert [Anthropic.SIGNATURE in json.dumps(each.body) for each in server.requests[1:]] == [True, False]


async def test_ollama_is_told_not_to_cut_the_prompt(monkeypatch):
    line = {"model": "m", "message": {"role": "assistant", "content": "Hi."}, "done": True, "prompt_eval_count": 3000}
    with Provider(Raw([json.dumps({**line, "eval_count": 1}).encode()], "application/x-ndjson")) as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        with pytest.raises(ProviderError, match="num_ctx"):  # an older Ollama cuts it anyway
            await ask(lite(server, "ollama/m"), messages=[{"role": "user", "content": "word " * 9000}])
    assert server.requests[-1].body["truncate"] is False


@pytest.mark.parametrize("name", ["deepseek/m", "mistral/m", "groq/m", "sambanova/m", "openrouter/a/m"])
async def test_an_image_arrives_or_the_call_fails(name):
    with Provider(whole(delta(content="Hi."))) as server:
        try:
            await ask(lite(server, name), messages=[{"role": "user", "content": PICTURE}])
        except ProviderError as error:
            outcome = ("leaves images out" in str(error), server.requests)
        else:
            outcome = (PNG in json.dumps(server.requests[0].body), [])
    assert outcome == (True, [])


async def test_a_deployment_has_the_price_of_its_base_model():
    model = named("azure/prod", base_model="azure/gpt-4o-mini", api_version="2025-04-01-preview")
    assert (await answer_to(model, whole(delta(content="Hi.")))).usage.cost > 0


async def test_a_search_model_pays_its_fee():
    reply = await answer_to(named("openai/gpt-5-search-api"), whole(delta(content="Hi."), usage=used(1000, 100)))
    assert reply.usage.cost == pytest.approx(0.01 + 1000 * 1.25e-6 + 100 * 1e-5)


async def test_the_hosts_own_http_client_is_left_alone():
    await answer_to(named("hosted_vllm/m"), whole(delta(content="Hi.")))
    for client in (httpx.AsyncClient, httpx2.AsyncClient):
        assert not hasattr(client.send, "__wrapped__")
        assert client.send.__code__.co_filename == client.get.__code__.co_filename


ROUTES = {
    "gemini/gemini-2.5-flash": {},
    "bedrock/amazon.nova-lite-v1:0": AWS,
    "azure/m": {"api_version": "2025-04-01-preview"},
    "azure_ai/claude-sonnet-4-5": {},
    "anthropic/m": {},
    "cohere_chat/m": {},
    "groq/m": {},
    "mistral/m": {},
    "ollama/m": {},
    "openai/m": {},
    "openai/responses/m": {},
}


@pytest.mark.parametrize("name", ROUTES)
async def test_each_session_keeps_a_connection_of_its_own(name):
    async def call(resources):
        with pytest.raises(ProviderError, match="answered 418"):
            await lite(server, name, **ROUTES[name]).complete(request(resources))

    with Provider(Fail(418)) as server:
        async with aclosing(Resources()) as first:
            await call(first)
            async with aclosing(Resources()) as second:
                await call(second)
            await call(first)
    before, other, after = (received.port for received in server.requests)
    assert before == after != other


async def test_a_session_that_ends_leaves_anothers_call_to_gemini_alone():
    model, answer = FORMATS["gemini"]
    has_ended, texts = threading.Event(), []

    def slowly():
        has_ended.wait(60)
        yield from gemini("STOP")

    async def call():
        texts.append((await ask(model(server))).text)

    with Provider(Raw(slowly()), answer("STOP")) as server:
        async with anyio.create_task_group() as group:
            group.start_soon(call)
            await server.until_requests(1)
            await call()
            has_ended.set()
    assert (texts, len(server.requests)) == (["Hi.", "Hi."], 2)


async def test_litellms_callbacks_get_the_reply_and_may_send_requests_of_their_own(monkeypatch):
    await answer_to(named("hosted_vllm/m"), whole(delta(content="Hi.")))
    import litellm
    from litellm.integrations.custom_logger import CustomLogger

    class Webhook(CustomLogger):
        async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
            response = await litellm.module_level_aclient.post(server.url, json={})
            heard.append((response_obj.choices[0].message.content, response.text))

    heard = []
    for hooks in ("callbacks", "input_callback", "success_callback", "failure_callback"):
        monkeypatch.setattr(litellm, hooks, [])
    monkeypatch.setattr(litellm, "_async_failure_callback", [])
    monkeypatch.setattr(litellm, "_async_success_callback", [Webhook()])
    with Provider(whole(delta(content="Hi.")), Raw([b"noted"])) as server:
        assert (await ask(lite(server, "hosted_vllm/m"))).text == "Hi."
    assert heard == [("Hi.", "noted")]


async def test_what_would_replace_the_sessions_client_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="Leave 'client' out"):
        subflows.LiteLLM("openai/m", client=object())
    monkeypatch.setenv("DISABLE_AIOHTTP_TRANSPORT", "True")
    await failure_of(named("openai/m"), whole(delta(content="Hi.")), "Unset .*DISABLE_AIOHTTP_TRANSPORT")


@pytest.mark.parametrize("route", ["aiohttp_openai", "text-completion-openai"])
async def test_a_route_on_which_a_reply_s_ending_is_unseen_is_refused(route):
    model = subflows.LiteLLM(f"{route}/any", api_base="http://127.0.0.1:9", api_key="test-key")
    result = await subflows.run(lambda ctx: ctx.agent("a", "x"), model=model)
    assert "could pass for a whole one" in result.error

"""The contract of every remote model class: one request at a time, to a server in each wire format."""

import asyncio
import copy
import gc
import json
import logging
import os
import threading
import traceback
from contextlib import aclosing
from dataclasses import astuple

import anyio
import pytest

from subflows.agents.conversation import conversations
from subflows.core.errors import ProviderError, SetupError, UsageError
from subflows.core.usage import Usage
from subflows.models.protocol import EMIT_RESULT, ModelInfo, Resources
from subflows.models.providers.litellm.model import LiteLLM
from tests.models.clients import HOSTED, KEY, NAMES, QUESTION, ask, maker_of, model_on, request
from tests.models.servers import (
    Anthropic,
    Direct,
    Fail,
    Gemini,
    Messages,
    Ollama,
    OpenAI,
    Provider,
    Raw,
    Responses,
    Say,
    Silence,
)

pytestmark = pytest.mark.anyio

AWS_KEYS = {"aws_access_key_id": "test-id", "aws_secret_access_key": KEY}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": CITY}}

every_provider = pytest.mark.parametrize("provider", NAMES)


@pytest.fixture(autouse=True)
def stray(monkeypatch):
    """Stands in for Ollama's default address, which no test may reach."""
    with Ollama(Fail(404)) as server:
        monkeypatch.setenv("OLLAMA_API_BASE", server.url)
        yield
    assert server.requests == []


def after_a_call(name, arguments, id="call_0"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        QUESTION,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": "Rain."},
    ]


def tool_names(body):
    return [tool.get("function", tool)["name"] for tool in body.get("tools", ())]


@every_provider
async def test_pieces_arrive_in_order_on_the_hosts_thread(provider):
    pieces = []
    with provider(Say(["Grü", "ße ", "🌍"], thinking=["Hm", "m."])) as server:
        reply = await ask(
            model_on(server), system="Be brief.", stream=lambda *piece: pieces.append((*piece, threading.get_ident()))
        )
    expected = [("reasoning", "Hm"), ("reasoning", "m."), ("text", "Grü"), ("text", "ße "), ("text", "🌍")]
    assert pieces == [(*piece, threading.get_ident()) for piece in expected]
    assert (reply.text, reply.finish) == ("Grüße 🌍", "stop")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (10, 5)
    assert "Be brief." in json.dumps(server.requests[0].body)


@pytest.mark.parametrize("prefix", ["azure", "deepseek", "groq", "hosted_vllm", "mistral", "openrouter"])
async def test_providers_that_speak_openais_format_answer_and_fail_alike(prefix):
    with OpenAI(Say("Hi."), Say("Half", cut="eof"), Fail(429)) as server:
        model = model_on(server, f"{prefix}/some-model")
        reply = await ask(model)
        for text in ("broke off", "answered 429"):
            with pytest.raises(ProviderError, match=text):
                await ask(model)
    assert (reply.text, reply.usage) == ("Hi.", Usage(10, 5))
    assert len(server.requests) == 3


@every_provider
async def test_an_empty_reply_is_empty_text(provider):
    with provider(Say()) as server:
        assert (await ask(model_on(server))).text == ""


@pytest.mark.parametrize(
    ("provider", "name", "options", "cost"),
    [
        (OpenAI, None, {}, 1000 * 0.15e-6 + 100 * 0.6e-6),
        (Anthropic, None, {}, 1000 * 3e-6 + 100 * 15e-6),
        (Ollama, None, {}, 0),
        (OpenAI, "openai/home-made", {}, 0),
        (OpenAI, "openai/priced", {"input_cost_per_token": 0.001, "output_cost_per_token": 0.01}, 2),
        (OpenAI, None, {"price": (0.001, 0.01)}, 2),
        (Direct, None, {"price": (0.001, 0.01)}, 2),
        (Messages, "claude-haiku-4-5", {}, 1000 * 1e-6 + 100 * 5e-6),
        (Messages, None, {"price": (0.001, 0.01)}, 2),
        (Responses, "gpt-4o-mini", {}, 1000 * 0.15e-6 + 100 * 0.6e-6),
        (Responses, None, {"price": (0.001, 0.01)}, 2),
    ],
)
async def test_usage_is_priced(provider, name, options, cost):
    with provider(Say("Hi.", usage=(1000, 100))) as server:
        reply = await ask(model_on(server, name, **options))
    assert reply.usage == Usage(1000, 100, pytest.approx(cost))


@pytest.mark.parametrize("provider", [OpenAI, Ollama, Direct, Messages, Responses])
async def test_usage_is_not_made_up(provider):
    with provider(Say("Hi.", usage=None)) as server:
        assert (await ask(model_on(server))).usage is None


@pytest.mark.parametrize("provider", HOSTED)
async def test_cut_offs_refusals_and_filters_are_reported(provider):
    with provider(Say("I can", finish="length"), Say("No", finish="refusal"), Say(finish="filter")) as server:
        replies = [await ask(model_on(server)) for _ in range(3)]
    assert [(r.text, r.finish) for r in replies] == [("I can", "length"), ("No", "refusal"), ("", "refusal")]


@pytest.mark.parametrize("reason", ["MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL"])
async def test_a_call_that_gemini_could_not_write_is_tried_again(reason):
    chunk = {"candidates": [{"index": 0, "finishReason": reason}], "usageMetadata": {"promptTokenCount": 3}}
    with Gemini(Raw([f"data: {json.dumps(chunk)}\n\n".encode()])) as server, pytest.raises(ProviderError) as caught:
        await ask(model_on(server), tools=[WEATHER])
    assert caught.value.retry


@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Direct, Messages, Responses])
async def test_a_tool_call_cut_off_at_the_limit_says_so(provider):
    with provider(Say(calls=[("weather", {"city": "Os"})], finish="length")) as server:
        assert (await ask(model_on(server), tools=[WEATHER])).finish == "length"


@pytest.mark.parametrize("provider", [OpenAI, Direct])
@pytest.mark.parametrize(("option", "sent"), [(None, 50), (20, 20), (90, 50)])
async def test_the_lower_output_cap_and_the_options_are_sent(provider, option, sent):
    with provider(Say("Hi.")) as server:
        await ask(model_on(server, temperature=0.5, max_tokens=option), max_output_tokens=50)
    [received] = server.requests
    assert (received.body["max_tokens"], received.body["temperature"]) == (sent, 0.5)
    assert received.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(("provider", "name"), [(OpenAI, "openai/o3"), (Direct, None)])
async def test_reasoning_is_sent_as_effort(provider, name):
    with provider(Say("Hi.")) as server:
        await ask(model_on(server, name), reasoning="high", max_output_tokens=20)
    assert server.requests[0].body["reasoning_effort"] == "high"


async def test_reasoning_on_a_model_without_it_is_an_error_unless_dropped():
    with OpenAI(Say("Hi.")) as server:
        with pytest.raises(ProviderError, match=r"reasoning_effort.*drop_params=True"):
            await ask(model_on(server), reasoning="high")
        await ask(model_on(server, drop_params=True), reasoning="high")
    [received] = server.requests
    assert "reasoning_effort" not in received.body


@every_provider
async def test_several_tool_calls_come_back_whole(provider):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})]
    with provider(Say(calls=calls)) as server:
        reply = await ask(model_on(server), tools=[WEATHER])
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == calls
    assert len({call.id for call in reply.tool_calls}) == 2


@pytest.mark.parametrize(
    ("author", "mark"),
    [
        (Anthropic, Anthropic.SIGNATURE),
        (Gemini, Gemini.SIGNATURE),
        (Direct, "Hm, ask."),
        (Messages, Messages.SIGNATURE),
        (Responses, Responses.ENCRYPTED),
    ],
)
async def test_reasoning_goes_back_to_its_author_and_to_no_other(author, mark):
    async with aclosing(Resources()) as resources:
        with author(Say(thinking=["Hm, ", "ask."], calls=[("weather", {"city": "Oslo"})])) as server:
            reply = await model_on(server).complete(request(resources, tools=[WEATHER], reasoning="low"))
        stored = json.loads(json.dumps([QUESTION, conversations.assistant("", reply.tool_calls, reply, [])]))
        again = request(resources, conversations.continued(stored), tools=[WEATHER], reasoning="low")
        for reader in HOSTED:
            with reader(Say("Wet.")) as server:
                await model_on(server, "openai/o3" if reader is OpenAI else None).complete(again)
            assert (mark in json.dumps(server.requests[0].body)) == (reader is author)


@every_provider
async def test_any_past_call_can_be_sent_even_without_tools(provider):
    messages = []
    for number, arguments in enumerate(['{"city": "Oslo"}', '{"city": ', "[1]", ""]):
        messages += after_a_call("weather", arguments, f"call:{number}")
    with provider(Say("Wet.")) as server:
        reply = await ask(model_on(server), messages=messages)
    assert reply.text == "Wet."
    assert "Rain." in json.dumps(server.requests[0].body)


async def test_bedrock_gets_a_tool_to_go_with_past_calls():
    with Provider(Fail(503)) as server:
        model = model_on(server, "bedrock/amazon.nova-lite-v1:0", aws_region_name="us-east-1", **AWS_KEYS)
        with pytest.raises(ProviderError, match="503"):
            await ask(model, messages=after_a_call("weather", "{}"))
    assert len(server.requests[0].body["toolConfig"]["tools"]) == 1


@every_provider
async def test_the_request_is_left_as_it_was(provider):
    schema = {"type": "object", "properties": {"to": {"$ref": "#/$defs/city"}}, "$defs": {"city": CITY}}
    fields = {"messages": after_a_call("weather", "{}"), "tools": [WEATHER], "output_schema": schema}
    before = copy.deepcopy(fields)
    with provider(Say("{}")) as server:
        await ask(model_on(server), **fields)
    assert fields == before


@every_provider
async def test_a_schema_goes_natively_where_it_can(provider):
    with provider(Say('{"result": [1]}')) as server:
        reply = await ask(model_on(server), output_schema=NUMBERS)
    body = server.requests[0].body
    assert reply.text == "[1]"
    assert tool_names(body) == []
    native = [body.get(field) for field in ("response_format", "text", "output_format", "output_config", "format")]
    native.append(body.get("generationConfig"))
    assert json.dumps(NUMBERS) in json.dumps(native)


@pytest.mark.parametrize(
    ("provider", "name"), [(OpenAI, "openai/home-made"), (Anthropic, "anthropic/new"), (Ollama, None), (Direct, None)]
)
async def test_emit_result_goes_beside_the_tools_otherwise(provider, name):
    with provider(Say(calls=[(EMIT_RESULT, {"result": [1, 2]})])) as server:
        reply = await ask(model_on(server, name), output_schema=NUMBERS, tools=[WEATHER])
    assert tool_names(server.requests[0].body) == ["weather", EMIT_RESULT]
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [(EMIT_RESULT, [1, 2])]


@pytest.mark.parametrize(("reasoning", "choice"), [(None, "any"), ("low", None)])
async def test_claude_answers_a_recursive_schema_by_tool_forced_unless_it_thinks(reasoning, choice):
    with Anthropic(Say(calls=[(EMIT_RESULT, {"result": [[]]})])) as server:
        schema = {"type": "array", "items": {"$ref": "#"}}
        reply = await ask(model_on(server), output_schema=schema, reasoning=reasoning)
    assert reply.tool_calls[0].arguments == "[[]]"
    assert server.requests[0].body.get("tool_choice", {}).get("type") == choice


@pytest.mark.parametrize("provider", [OpenAI, Direct])
async def test_a_model_with_neither_is_told_the_schema(provider):
    with provider(Say("[1]")) as server:
        neither = {"supports_function_calling": False, "supports_response_schema": False}
        model = model_on(server, "openai/plain", model_info=neither)
        reply = await ask(model, output_schema=NUMBERS, system="Be brief.")
    body = server.requests[0].body
    assert reply.text == "[1]"
    assert not body.keys() & {"tools", "response_format"}
    assert body["messages"][0]["content"].startswith("Be brief.")
    assert json.dumps(NUMBERS) in body["messages"][0]["content"]


async def test_model_info_turns_on_the_native_mode():
    with OpenAI(Say("{}")) as server:
        await ask(model_on(server, "openai/served", model_info={"supports_response_schema": True}), output_schema=CITY)
    assert server.requests[0].body["response_format"]["json_schema"]["schema"] == CITY


@every_provider
async def test_a_rejected_request_is_sent_once_and_explained(provider):
    fixes = {401: "API key", 422: "options", 429: "max_concurrency", 529: "later"}
    name = r"127.0.0.1:\d+" if provider is Direct else maker_of(provider)
    with provider(*(Fail(status, "Not today.") for status in fixes)) as server:
        for status, fix in fixes.items():
            with pytest.raises(ProviderError, match=rf"(?i)^{name} answered {status} for \S+: Not today\. .*{fix}"):
                await ask(model_on(server))
    assert len(server.requests) == len(fixes)


@every_provider
async def test_a_broken_reply_is_an_error_and_not_sent_again(provider):
    answers = [*(Say("Half", cut=cut) for cut in ("reset", "eof", "error")), Silence(hang_up=True)]
    with provider(*answers) as server:
        for answer in answers:
            with pytest.raises(ProviderError, match="broke off") as caught:
                await ask(model_on(server))
            assert (caught.value.retry, caught.value.billed) == (True, True), answer
    assert len(server.requests) == len(answers)


@every_provider
@pytest.mark.parametrize("answer", [Silence(), Say("Half", cut="stall")])
async def test_a_silent_call_times_out_and_is_closed(provider, answer, stalls_once_sent):
    with provider(answer) as server:
        async with aclosing(Resources()) as resources:
            with pytest.raises(ProviderError, match=r"timed out.*stall_timeout") as caught:
                await model_on(server, stall_timeout=0.1).complete(request(resources))
            await server.until_disconnected()
    assert (caught.value.retry, caught.value.billed) == (True, True)


def quota(name):
    return {"details": [{"violations": [{"quotaId": f"GenerateRequestsPer{name}PerProject"}]}, {"retryDelay": "36.5s"}]}


@pytest.mark.parametrize("provider", HOSTED)
async def test_a_failure_says_whether_and_when_to_retry(provider):
    dates = {"Date": "Tue, 01 Sep 2026 10:00:00 GMT", "Retry-After": "Tue, 01 Sep 2026 10:00:09 GMT"}
    passing = [
        (Fail(408), None),
        (Fail(529, "Overloaded", {"Retry-After": "nan"}), None),
        (Fail(429, headers={"Retry-After": "2"}), 2),
        (Fail(429, headers={"Retry-After": "2", "retry-after-ms": "1500"}), 1.5),
        (Fail(503, headers=dates), 9),
        (Fail(429, "You exceeded your current quota", fields=quota("Minute")), 36.5),
    ]
    lasting = [
        Fail(401),
        Fail(403),
        Fail(400, "API key not valid"),
        Fail(400, "Your credit balance is too low"),
        Fail(429, "You have reached your specified API usage limits"),
        Fail(429, fields={"code": "insufficient_quota"}),
        Fail(429, "You exceeded your current quota", fields=quota("Day")),
    ]
    final = [
        Fail(400),
        Fail(400, "prompt is too long: 9 tokens > 8 maximum"),
        Fail(500, "the request exceeds the available context size"),
        Fail(429, "Request too large for gpt-4o on tokens per min"),
        Fail(400, fields={"code": "content_filter"}),
    ]
    cases = [(fail, (True, after, False)) for fail, after in passing]
    cases += [(fail, (False, None, fail in lasting)) for fail in lasting + final]
    with provider(*(fail for fail, _ in cases)) as server:
        async with aclosing(Resources()) as resources:
            for fail, expected in cases:
                with pytest.raises(ProviderError) as caught:
                    await model_on(server).complete(request(resources))
                error = caught.value
                assert (error.retry, error.retry_after, error.lasting) == expected, fail
                assert (error.status, error.billed) == (fail.status, False)
    assert len(server.requests) == len(cases)


async def test_info_has_the_dearest_price_and_needs_no_key():
    async with aclosing(Resources()) as resources:

        async def info(name, **options):
            return await LiteLLM(name, **options).info(resources)

        assert astuple(await info(NAMES[Anthropic]))[:5] == ((7.5e-6, 22.5e-6), 64_000, 200_000, True, True)
        assert (await info("gemini/gemini-2.5-pro")).price == (2.5e-6, 15e-6)
        assert (await info(NAMES[OpenAI], service_tier="priority")).price == (0.25e-6, 1e-6)
        assert (await info(NAMES[OpenAI], input_cost_per_token=1, output_cost_per_token=2)).price == (1, 2)
        assert (await info(NAMES[Ollama])).price == (0, 0)
        assert await info("openai/unheard-of") == ModelInfo(images=True)


@pytest.mark.parametrize(("cap", "budget"), [(1, None), (1024, None), (1025, 1024), (4000, 3000), (10**6, 4096)])
async def test_claude_thinks_within_the_output_cap(cap, budget):
    with Anthropic(Say("Hi.")) as server:
        await ask(model_on(server), reasoning="high", max_output_tokens=cap)
    body = server.requests[0].body
    assert (body["max_tokens"], body.get("thinking", {}).get("budget_tokens")) == (min(cap, 64_000), budget)


@pytest.mark.parametrize("provider", [OpenAI, Direct, Messages, Responses])
async def test_the_pace_and_fallbacks_stay_off_the_wire(provider):
    options = {"requests_per_minute": 60, "tokens_per_minute": 900, "fallbacks": ("openai/gpt-4o",)}
    with provider(Fail(500)) as server, pytest.raises(ProviderError):
        await ask(model := model_on(server, **options))
    [received] = server.requests
    assert not received.body.keys() & options
    assert {name: getattr(model, name) for name in options} == options


PNG, PDF = "iVBORw0KGgoAAAANSUhEUg==", "JVBERi0xLjQKJSVFT0YK"
PARTS = [
    {"type": "text", "text": "Read these."},
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}},
    {"type": "file", "file": {"filename": "a.pdf", "file_data": f"data:application/pdf;base64,{PDF}"}},
]


@pytest.mark.parametrize("provider", HOSTED)
async def test_images_and_pdfs_arrive_in_native_form(provider):
    with provider(Say("Hi.")) as server:
        await ask(model_on(server), messages=[{"role": "user", "content": PARTS}])
    body, files = server.requests[0].body, [("image/png", PNG), ("application/pdf", PDF)]
    if issubclass(provider, OpenAI):
        assert body["messages"][0]["content"] == PARTS
    elif provider is Responses:
        _, image, pdf = body["input"][0]["content"]
        assert (image["type"], image["image_url"]) == ("input_image", PARTS[1]["image_url"]["url"])
        assert pdf == {"type": "input_file", **PARTS[2]["file"]}
    elif issubclass(provider, Anthropic):
        _, *blocks = body["messages"][0]["content"]
        assert [block["type"] for block in blocks] == ["image", "document"]
        assert [(block["source"]["media_type"], block["source"]["data"]) for block in blocks] == files
    else:
        _, *parts = body["contents"][0]["parts"]
        assert [(part["inline_data"]["mime_type"], part["inline_data"]["data"]) for part in parts] == files


@every_provider
@pytest.mark.parametrize("source", ["option", "header", "environment"])
async def test_an_echoed_key_appears_nowhere(provider, source, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    options = {"option": {}, "header": {"api_key": "other", "extra_headers": {"X-Gate": f"Bearer {KEY}"}}}
    if source == "environment":
        monkeypatch.setenv(f"{'SUBFLOWS' if provider is Direct else maker_of(provider).upper()}_API_KEY", KEY)
    with provider(Fail(401, f"{KEY} is wrong")) as server:
        model = model_on(server, **options.get(source, {"api_key": None}))
        with pytest.raises(ProviderError, match=r"\[hidden\] is wrong") as caught:
            await ask(model)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert KEY not in "".join([*traceback.format_exception(caught.value), repr(model), caplog.text])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("provider", [OpenAI, Anthropic, Messages, Responses])
async def test_a_missing_key_is_said_before_any_request(provider, monkeypatch):
    variable = f"{maker_of(provider).upper()}_API_KEY"
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    with provider(Say("Hi.")) as server, pytest.raises(SetupError, match=f"set {variable}"):
        await ask(model_on(server, api_key=None))
    assert server.requests == []


@pytest.mark.parametrize("name", ["nobody/model", "no-such-model"])
async def test_an_unknown_provider_is_a_setup_error(name, capfd):
    with OpenAI(Say("Hi.")) as server, pytest.raises(SetupError, match=f"{name}.*provider/model"):
        await ask(model_on(server, name))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("provider", "kind", "text"),
    [(Ollama, SetupError, "ollama serve"), *((provider, ProviderError, "reached") for provider in HOSTED)],
)
async def test_a_server_that_is_down_is_said_to_be(provider, kind, text):
    with provider() as server:
        model = model_on(server)
    with pytest.raises(kind, match=text) as caught:
        await ask(model)
    assert (caught.value.retry, caught.value.billed) == (kind is ProviderError, False)


@pytest.mark.parametrize("provider", HOSTED)
async def test_the_environments_proxy_is_used(provider, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with provider(Say("Hi.")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        port = int(proxy.url.rpartition(":")[2])
        # Nothing listens there. The host is new each time, since litellm remembers the proxy of each.
        monkeypatch.setattr(proxy, "url", f"http://127.1.{port // 256}.{port % 256}:{port}")
        assert (await ask(model_on(proxy))).text == "Hi."


async def test_a_model_that_ollama_lacks_is_to_be_pulled():
    with Ollama(Fail(404, "model 'tiny:1b' not found")) as server, pytest.raises(SetupError, match="pull tiny:1b"):
        await ask(model_on(server))


@pytest.mark.parametrize(
    "wrong",
    [
        {"name": " "},
        {"name": None},
        {"stream": False},
        {"num_retries": 3},
        {"price": 1e-6},
        {"price": (1, -1)},
        {"requests_per_minute": 0},
        {"tokens_per_minute": "many"},
        {"stall_timeout": float("nan")},
        {"fallbacks": "openai/gpt-4o"},
        {"fallbacks": [{"model": "openai/gpt-4o"}]},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        LiteLLM(**{"name": "openai/gpt-4o", **wrong})


@every_provider
@pytest.mark.parametrize("streaming", [False, True])
async def test_cancelling_closes_the_connection(provider, streaming):
    heard = anyio.Event()
    with provider(Say("Half", cut="stall") if streaming else Silence()) as server:
        async with aclosing(Resources()) as resources:
            async with anyio.create_task_group() as group:
                group.start_soon(model_on(server).complete, request(resources, stream=lambda *_: heard.set()))
                await (heard.wait() if streaming else server.until_requests(1))
                group.cancel_scope.cancel()
            await server.until_disconnected()
    assert len(server.requests) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("provider", [OpenAI, Direct, Messages, Responses])
async def test_a_native_cancel_closes_the_connection(provider, anyio_backend):
    with provider(Silence()) as server:
        async with aclosing(Resources()) as resources:
            task = asyncio.create_task(model_on(server).complete(request(resources)))
            await server.until_requests(1)
            task.cancel()
            await asyncio.wait([task])
            await server.until_disconnected()
    assert task.cancelled()


@pytest.mark.parametrize("provider", [OpenAI, Direct, Messages, Responses])
async def test_a_stream_reader_that_raises_stops_the_call(provider):
    with provider(Say("Half", cut="stall")) as server:
        async with aclosing(Resources()) as resources:
            with pytest.raises(ZeroDivisionError):
                await model_on(server).complete(request(resources, stream=lambda *_: 1 / 0))
            await server.until_disconnected()


@every_provider
async def test_cancelling_a_wave_leaves_no_connection_or_warning(provider):
    with provider(Silence()) as server:
        async with aclosing(Resources()) as resources:
            async with anyio.create_task_group() as group:
                for _ in range(30):
                    group.start_soon(model_on(server).complete, request(resources))
                await server.until_requests(1)
                group.cancel_scope.cancel()
            await server.until_disconnected()
    gc.collect()


@every_provider
async def test_closing_one_session_leaves_nothing_and_spares_another(provider):
    with provider(Say("Hi.")) as server:
        model = model_on(server)
        async with aclosing(Resources()) as resources:
            await model.complete(request(resources))
            await ask(model)
            assert (await model.complete(request(resources))).text == "Hi."
        assert not [thread.name for thread in threading.enumerate() if thread.name.startswith(("subflows", "litellm"))]
        await server.until_disconnected()

"""Replies in the chat format that are odd or no answer. `OpenAICompatible` and `LiteLLM` read them alike."""

import json
from contextlib import aclosing

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import subflows
from subflows import ProviderError, Usage
from subflows.agents.conversation import conversations
from subflows.models.protocol import EMIT_RESULT, Resources
from subflows.models.wire import servers, streams
from tests.models.clients import KEY, QUESTION, ask
from tests.models.servers import Fail, Provider, Raw

pytestmark = pytest.mark.anyio

OBJECT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
STOCK = {"type": "function", "function": {"name": "stock", "parameters": OBJECT}}
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps({'id': 'c', 'model': 'm', 'choices': [], **fields})}\n\n".encode()


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def used(read=10, written=5, **fields):
    return event(usage={"prompt_tokens": read, "completion_tokens": written, **fields})


def call(arguments, name=None, id=None):
    return delta(tool_calls=[{"index": 0, "id": id, "function": {"name": name, "arguments": arguments}}])


def whole(*pieces, finish="stop", usage=None):
    return Raw([*pieces, delta(finish), usage or used(), DONE])


def lite(server, name, **options):
    return subflows.LiteLLM(name, api_base=server.url, api_key=KEY, **options)


@pytest.fixture(params=["direct", "openai", "hosted_vllm"])
def model(request):
    """litellm reaches the last two through different HTTP clients."""
    if request.param == "direct":
        return lambda server, **options: subflows.OpenAICompatible("m", base_url=server.url, **options)
    return lambda server, **options: lite(server, f"{request.param}/m", **options)


async def answer_to(model, answer, **fields):
    with Provider(answer) as server:
        return await ask(model(server), **fields)


async def failure_of(model, answer, match, **fields):
    with pytest.raises(ProviderError, match=match) as caught:
        await answer_to(model, answer, **fields)
    return caught.value


async def test_slips_in_calls_are_repaired(model):
    slips = [call("", "sto", "a"), call("{}", "ck"), call('{"n": 1}'), call({"n": 2}, "stock", "b")]
    reply = await answer_to(model, whole(*slips, finish="tool_calls"), tools=[STOCK])
    assert [(c.id, c.name, c.arguments) for c in reply.tool_calls] == [
        ("a", "stock", '{"n": 1}'),
        ("b", "stock", '{"n": 2}'),
    ]


async def test_done_without_a_finish_reason_needs_another_sign_of_a_whole_reply(model):
    assert (await answer_to(model, Raw([delta(content="Twelve."), used(), DONE]))).text == "Twelve."
    assert (await answer_to(model, Raw([call('{"n": 1}', "stock"), DONE]), tools=[STOCK])).tool_calls
    for pieces in ([delta(content="Twel")], [used(), delta(content="Twel")], [call('{"n"', "stock")], [used()]):
        assert (await failure_of(model, Raw([*pieces, DONE]), "ended before")).retry


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "error"},
        {"finish_reason": "tool_calls"},
        {"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"},
    ],
    ids=str,
)
async def test_a_failed_finish_is_retried_and_paid_for(model, ending):
    answer = Raw([delta(content="Let me look."), event(choices=[{"delta": {}, **ending}]), used(), DONE])
    error = await failure_of(lambda server: model(server, price=(1, 2)), answer, "the model stopped")
    assert (error.retry, error.usage) == (True, Usage(10, 5, 20))


async def test_a_job_is_charged_for_its_failed_replies(model):
    async def main(ctx):
        return (await ctx.agent("a", "Hello?")).usage.cost

    with Provider(whole(finish="error"), whole(delta(content="Hi."))) as server:
        assert await subflows.run(main, model=model(server, price=(1, 2))) == 40


async def test_an_error_inside_a_200_keeps_its_status(model):
    refused = await failure_of(model, Raw([event(error={"code": 400, "message": "No."})]), "400: No")
    limited = await failure_of(model, Raw([b'{"error": {"code": 429, "message": "No."}}']), "429: No")
    late = await failure_of(model, Raw([delta(content="Ha"), event(error={"code": 502})]), "502")
    assert [(e.retry, e.billed) for e in (refused, limited, late)] == [(False, False), (True, False), (True, True)]


async def test_reasoning_alone_is_the_answer_only_if_it_is_the_json_that_was_asked_for(model):
    as_json = whole(delta(reasoning_content='{"n": 1}'), delta(content="\n"))
    as_prose = whole(delta(reasoning='Perhaps {"n": 1}'))
    assert (await answer_to(model, as_json, output_schema=OBJECT)).text == '{"n": 1}'
    assert (await answer_to(model, as_json)).finish == "empty"
    assert (await answer_to(model, as_prose, output_schema=OBJECT)).finish == "empty"


async def test_a_prompt_that_the_server_cut_fails(model):
    long = [{"role": "user", "content": "word " * 9000}]
    error = await failure_of(model, whole(delta(content="Hi."), usage=used(4096)), "cut.*4,096", messages=long)
    assert not error.retry
    assert (await answer_to(model, whole(delta(content="Hi."), usage=used(9216)), messages=long)).text == "Hi."


@pytest.mark.parametrize("pieces", [[delta(content="x" * 600)] * 3, [b"data: ", b"x" * 2000]], ids=["text", "line"])
async def test_a_reply_past_the_size_cap_fails_for_good(model, pieces, monkeypatch):
    monkeypatch.setattr(streams, "MAX_REPLY", 1000)
    error = await failure_of(model, Raw(pieces), "size cap")
    assert (error.retry, error.billed) == (False, True)


async def test_a_drip_of_empty_deltas_is_a_stall(model, stalls_once_sent):
    def drip():
        while True:
            yield delta(content="") + call("", id="a")

    await failure_of(lambda server: model(server, stall_timeout=0.2), Raw(drip()), "went silent")


async def test_usage_has_its_parts_and_the_cost_that_is_known(model):
    parts = {"prompt_tokens_details": {"cached_tokens": 6, "cache_write_tokens": 1}, "reasoning_tokens": 2}
    price = {"input": 100, "output": 1000, "cache_read": 1, "cache_write": 10}

    async def usage(reported, **options):
        answer = whole(delta(content="Hi."), usage=used(**parts, **reported))
        return (await answer_to(lambda server: model(server, **options), answer)).usage

    assert await usage({"cost": 0.5}, price=price) == Usage(10, 5, 5316, 6, 1, 2)
    assert await usage({"cost": 0.5}) == Usage(10, 5, 0.5, 6, 1, 2)
    assert (await usage({"cost": 0})).cost_known
    assert not (await usage({})).cost_known


async def test_a_known_host_has_the_tables_prices():
    async with aclosing(Resources()) as resources:
        info = await subflows.OpenAICompatible("gpt-4o-mini", base_url="https://api.openai.com/v1").info(resources)
    assert info.price == (0.15e-6, 0.6e-6)


async def test_an_agents_sampling_goes_over_the_models_options(model):
    sampling = {"temperature": 0.1, "top_p": 0.2, "top_k": 3, "seed": 4, "stop": ["x"]}
    with Provider(whole(delta(content="Hi."))) as server:
        await ask(model(server, temperature=0.9, extra_body={"seed": 9}), sampling=sampling)
    assert sampling.items() <= server.requests[0].body.items()


THOUGHT = whole(
    delta(reasoning="Hm.", reasoning_details=[{"type": "reasoning.encrypted", "data": "signed"}]),
    call('{"n": 1}', "stock", "a"),
)


async def history_from(model, **fields):
    reply = await ask(model, tools=[STOCK], **fields)
    return conversations.continued([QUESTION, conversations.assistant("", reply.tool_calls, reply, [])])


def reasoning_in(received):
    [message] = [message for message in received.body["messages"] if message["role"] == "assistant"]
    return message.keys() - {"role", "content", "tool_calls"}


@pytest.mark.parametrize(
    ("provider", "fields"),
    [
        ("cerebras", {"reasoning"}),
        ("deepseek", {"reasoning_content"}),
        ("groq", {"reasoning"}),
        ("mistral", set()),
        ("openrouter", {"reasoning", "reasoning_details"}),
    ],
)
async def test_each_provider_gets_back_the_reasoning_that_it_wants(provider, fields):
    with Provider(THOUGHT) as server:
        model = lite(server, f"{provider}/m", allowed_openai_params=["tools"])
        await ask(model, tools=[STOCK], messages=await history_from(model))
    assert reasoning_in(server.requests[1]) == fields


def test_a_provider_is_known_by_its_whole_domain():
    assert servers.server_at("api.deepseek.com").provider == "deepseek"
    assert servers.server_at("notdeepseek.com").provider is None


@pytest.mark.parametrize(("name", "is_kept"), [("claude-opus-5.5", False), ("claude-haiku-4.5", True)])
async def test_signed_thinking_behind_a_gateway_is_dropped_when_it_is_bound_to_another_system_prompt(name, is_kept):
    with Provider(THOUGHT) as server:
        model = lite(server, f"openrouter/anthropic/{name}")
        history = await history_from(model, system="A")
        for system in "AB":
            await ask(model, tools=[STOCK], messages=history, system=system)
    signed = {"reasoning", "reasoning_details"}
    assert [reasoning_in(each) for each in server.requests[1:]] == [signed, signed if is_kept else set()]


async def test_a_field_that_an_unknown_server_refuses_is_left_out_of_the_next_try(model):
    refusal = Fail(400, "property 'reasoning_details' is unsupported")
    with Provider(THOUGHT, refusal, THOUGHT) as server:
        served = model(server)
        history = await history_from(served)
        with pytest.raises(ProviderError) as caught:
            await ask(served, tools=[STOCK], messages=history)
        await ask(served, tools=[STOCK], messages=history)
    assert (caught.value.retry, caught.value.billed) == (True, False)
    assert reasoning_in(server.requests[2]) == {"reasoning"}


async def test_a_server_without_a_schema_mode_is_asked_by_tool(model):
    async def main(ctx):
        return (await ctx.agent("a", "Hello?", OBJECT)).unwrap()

    refusal = Fail(400, "This response_format type is unavailable now")
    with Provider(refusal, whole(call('{"n": 1}', EMIT_RESULT))) as server:
        served = model(server, model_info={"supports_response_schema": True})
        assert await subflows.run(main, model=served) == {"n": 1}
    assert ["response_format" in each.body for each in server.requests] == [True, False]


async def test_a_name_with_a_slash_is_traced_whole():
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))

    async def main(ctx):
        await ctx.agent("a", "Hello?")

    with Provider(whole(delta(content="Hi."))) as server:
        served = subflows.OpenAICompatible("Qwen/Qwen3-8B", base_url=server.url)
        await subflows.run(main, model=served, traces=subflows.Traces(provider))
    [chat] = [span.attributes for span in spans.get_finished_spans() if span.name.startswith("chat")]
    assert (chat["gen_ai.provider.name"], chat["gen_ai.request.model"]) == ("custom", "Qwen/Qwen3-8B")

"""What `Anthropic` and `OpenAI` do beyond the contract in test_providers.py."""

import base64
import json
import os
import struct
import subprocess
import sys
import types
import zlib
from contextlib import aclosing

import pydantic
import pytest

import subflows
from subflows import LiteLLM, Profile, ProviderError, UsageError
from subflows.agents.conversation import conversations
from subflows.models.client.names import by_config, by_name
from subflows.models.profiles.table import profile_of
from subflows.models.protocol import EMIT_RESULT, Resources
from tests.models.clients import CLASSES, KEY, NAMES, QUESTION, ask, model_on, request
from tests.models.servers import Anthropic, Direct, Fail, Messages, Raw, Responses, Say

pytestmark = pytest.mark.anyio

both = pytest.mark.parametrize("provider", [Messages, Responses])
LOOK = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
THOUGHT = {"type": "thinking", "thinking": "", "signature": Anthropic.SIGNATURE}
USE = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"key": "é"}, "caller": {"type": "direct"}}


class Answer(pydantic.BaseModel):
    n: int


def look(key: str) -> str:
    """Look a key up."""
    return f"value of {key}"


def events(*bodies):
    return Raw([f"event: {body['type']}\ndata: {json.dumps(body)}\n\n".encode() for body in bodies])


def message(*blocks, reason="end_turn", **fields):
    """A `Message` that is not streamed."""
    whole = {"content": blocks, "stop_reason": reason, "usage": {"input_tokens": 9, "output_tokens": 4}, **fields}
    return Raw([json.dumps(whole).encode()], "application/json")


def response(*items, status="completed", **fields):
    return events({"type": f"response.{status}", "response": {"status": status, "output": items, **fields}})


def text(words):
    return {"type": "text", "text": words}


def after(reply):
    stored = [QUESTION, conversations.assistant(reply.text, reply.tool_calls, reply, [])]
    return conversations.continued(json.loads(json.dumps(stored)))


def thoughts_in(body):
    return sum(block["type"] == "thinking" for turn in body["messages"] for block in turn["content"])


async def run(model, *args, resumed=None, profiles=(), **options):
    async def main(ctx):
        first = await ctx.agent("a", "Go.", *args, **options)
        if resumed is None:
            return first
        first.unwrap()
        return await ctx.agent("b", "And now?", resume=first.id, **resumed)

    return await subflows.run(main, model=model, tools=[look], profiles=profiles)


async def test_claudes_blocks_go_back_as_they_came():
    blocks = [
        THOUGHT,
        text("First."),
        USE,
        {"type": "redacted_thinking", "data": "x"},
        text("Then."),
        USE | {"id": "t2"},
    ]
    with Messages(message(*blocks, reason="tool_use"), Say("Done.")) as server:
        model = model_on(server, "claude-sonnet-4-6")
        await ask(model, messages=after(await ask(model, tools=[LOOK])), tools=[LOOK])
    assert server.requests[1].body["messages"][1] == {"role": "assistant", "content": blocks}


async def test_items_go_back_as_they_came_and_nothing_is_stored():
    first = Say(thinking=["Hm."], commentary="Let me look.", calls=[("look", {"key": "a"})])
    with Responses(first, Say("Done.")) as server:
        result = await run(model_on(server), tools=["look"])
    opening, second = (received.body for received in server.requests)
    first.request = opening
    assert (result.unwrap(), second["input"][1:-1]) == ("Done.", server.items(first))
    assert opening["store"] is second["store"] is False


async def test_commentary_is_never_the_answer():
    pieces = []
    with Responses(Say('{"n": 42}', commentary='{"n": 0}')) as server:
        assert (await run(model_on(server), Answer)).unwrap() == Answer(n=42)
        await ask(model_on(server), stream=lambda *piece: pieces.append(piece))
    assert pieces == [("reasoning", '{"n": 0}'), ("text", '{"n": 42}')]


@pytest.mark.parametrize(
    ("provider", "answer"),
    [(Responses, Say(commentary="On it.")), (Responses, Say(thinking=["Hm."])), (Messages, Say(thinking=["Hm."]))],
)
async def test_a_reply_with_no_answer_says_so_and_can_be_followed(provider, answer):
    with provider(answer, Say("Done.")) as server:
        reply = await ask(model := model_on(server))
        assert (reply.text, reply.finish) == ("", "empty")
        assert (await ask(model, messages=[*after(reply), QUESTION])).text == "Done."


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ({"tools": ["look"]}, {"tools": ["look"]}, 1),
        ({"tools": ["look"]}, {}, 0),
        ({"system": "A"}, {"system": "B"}, 0),
    ],
)
async def test_bound_thinking_is_left_out_once_its_beginning_changes(first, second, kept):
    with Messages(Say("Done.", thinking=["Hm."])) as server:
        assert (await run(model_on(server), resumed=second, **first)).unwrap() == "Done."
    assert thoughts_in(server.requests[1].body) == kept


async def test_a_compacted_conversation_goes_on_and_keeps_its_newer_thinking():
    def answer(received):
        if "write notes" in json.dumps(received.body["messages"][-1]):
            return Say("Notes.", thinking=["Hm."])
        key = "k " * 400 if len(server.requests) < 3 else "k"
        usage = (len(json.dumps(received.body)) // 2, 5)
        turn = Say(thinking=["Hm."], calls=[("look", {"key": key})], usage=usage)
        return Say("Done.") if len(server.requests) > 7 else turn

    with Messages(answer) as server:
        result = await run(model_on(server), profile="p", profiles=[Profile("p", tools=["look"], compact=1500)])
    turns = [sent.body for sent in server.requests if "write notes" not in json.dumps(sent.body["messages"][-1])]
    assert result.unwrap() == "Done."
    assert [thoughts_in(body) for body in turns if "Notes." in json.dumps(body)][:3] == [0, 1, 2]


@both
async def test_an_answer_by_tool_gets_a_result_when_the_conversation_goes_on(provider):
    answers = [Say(thinking=["Hm."], calls=[(EMIT_RESULT, {"n": n})]) for n in ("many", 3)]
    with provider(*answers, Say("Done.")) as server:
        model = model_on(server, model_info={"supports_response_schema": False})
        assert (await run(model, Answer, resumed={})).unwrap() == "Done."
    assert json.dumps(server.requests[2].body).count("Received.") == 2


@pytest.mark.parametrize("name", ["claude-haiku-4-5", "claude-sonnet-5-5"])
@pytest.mark.parametrize("order", [(Anthropic, Messages), (Messages, Anthropic)])
async def test_a_conversation_with_claude_goes_on_through_litellm_and_back(order, name):
    writer, reader = order
    with writer(Say(thinking=["Hm."], calls=[("look", {})])) as server:
        reply = await ask(model_on(server, f"anthropic/{name}"), tools=[LOOK], reasoning="low")
    with reader(Say("Done.")) as server:
        model = model_on(server, f"anthropic/{name}")
        assert (await ask(model, messages=after(reply), tools=[LOOK], reasoning="low")).text == "Done."
    assert thoughts_in(server.requests[0].body) == (name == "claude-haiku-4-5")


async def test_a_conversation_with_gpt_goes_on_over_chat_completions():
    with Responses(Say(thinking=["Hm."], calls=[("look", {})])) as server:
        reply = await ask(model := model_on(server), tools=[LOOK])
    with Direct(Say("Done.")) as server:
        assert (await ask(model_on(server, model.name), messages=after(reply), tools=[LOOK])).text == "Done."


@pytest.mark.parametrize(("encrypted", "kept"), [(Responses.ENCRYPTED, True), (None, False)])
async def test_reasoning_that_litellm_stored_goes_back_if_it_can_be_read(encrypted, kept):
    item = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": encrypted}
    extra = {"reasoning_items": [item], "written_by": f"openai/{NAMES[Responses]}"}
    with Responses(Say("Done.")) as server:
        reply = subflows.Reply("", [subflows.ToolCall("look", "{}", "call_1")], extra=extra)
        await ask(model_on(server), messages=after(reply), tools=[LOOK])
    assert (item in server.requests[0].body["input"]) == kept


@pytest.mark.parametrize(
    ("provider", "answer", "cause"),
    [
        (Messages, message(text("{"), reason="schema_enforcement_failed"), "schema_enforcement_failed"),
        (Messages, message(text("I will look."), reason="tool_use"), "no call came"),
        (Messages, message({"type": "text"}), "no part of a reply"),
        (Messages, events({"type": "content_block_delta", "index": 3}), "no part of a reply"),
        (Responses, response(status="failed", error={"code": "server_error", "message": "Oops"}), "Oops"),
        (Responses, response(status="incomplete", incomplete_details={"reason": "max_messages"}), "max_messages"),
        (Responses, Raw([b'{"status": "cancelled", "output": []}'], "application/json"), "cancelled"),
        (Responses, Raw([b"<html>"], "text/html"), "web page"),
    ],
)
async def test_a_failed_finish_is_an_error_with_its_cause(provider, answer, cause):
    with provider(answer) as server, pytest.raises(ProviderError, match=cause):
        await ask(model_on(server))


async def test_another_servers_reply_that_reached_its_cap_is_cut_off_whatever_it_says():
    with Responses(Say("Once upon", usage=(9, 20))) as server:
        replies = [await ask(model_on(server, "small"), max_output_tokens=cap) for cap in (20, 21)]
    assert [reply.finish for reply in replies] == ["length", "stop"]


async def test_a_past_call_that_is_no_json_goes_back_as_an_object():
    call = {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"key": '}
    with Responses(response(call), Say("Done.")) as server:
        await ask(model_on(server), messages=after(await ask(model_on(server), tools=[LOOK])), tools=[LOOK])
    assert json.loads(server.requests[1].body["input"][1]["arguments"]) == {"invalid_json": '{"key": '}


@both
async def test_a_drip_of_empty_deltas_is_a_stall(provider, stalls_once_sent):
    blank = {"type": "content_block_start", "index": 0, "content_block": text("")}
    if provider is Responses:
        blank = {"type": "response.output_text.delta", "delta": ""}
    drip = Raw(events(blank).pieces * 1_000_000)
    with provider(drip) as server, pytest.raises(ProviderError, match="timed out"):
        await ask(model_on(server, stall_timeout=0.1))


@both
@pytest.mark.parametrize("prompt", [" ", "caf\udce9.txt"])
async def test_a_blank_or_ill_formed_prompt_is_still_the_users_turn(provider, prompt):
    messages = [QUESTION, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": prompt}]
    with provider(Say("Done.")) as server:
        assert (await ask(model_on(server), messages=messages)).text == "Done."
    body = server.requests[0].body
    assert (body.get("messages") or body["input"])[-1]["role"] == "user"


@both
async def test_an_answer_to_a_prompt_that_the_server_cut_is_not_used(provider):
    with provider(Say("Hi.", usage=(4096, 2))) as server, pytest.raises(ProviderError, match="cut the prompt"):
        await ask(model_on(server, "small"), system="word " * 9000)


async def test_a_full_context_is_a_cut_off_and_a_refusal_says_why():
    refusal = message(text("Step 1"), reason="refusal", stop_details={"explanation": "Not this."})
    with Messages(message(text("So"), reason="model_context_window_exceeded"), refusal) as server:
        replies = [await ask(model_on(server)) for _ in range(2)]
    assert [(reply.finish, reply.text) for reply in replies] == [("length", "So"), ("refusal", "Not this.")]


@both
async def test_a_reply_past_the_size_cap_is_refused(provider, monkeypatch):
    monkeypatch.setattr("subflows.models.wire.streams.MAX_REPLY", 5000)
    with provider(Say(["x" * 100] * 60)) as server, pytest.raises(ProviderError, match="size cap"):
        await ask(model_on(server))


async def test_cached_and_reasoning_tokens_are_counted_and_priced():
    claude = {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20}
    claude |= {"output_tokens": 8, "output_tokens_details": {"thinking_tokens": 3}}
    gpt = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}}
    gpt |= {"output_tokens": 8, "output_tokens_details": {"reasoning_tokens": 3}}
    price = {"input": 10, "output": 1000, "cache_read": 1, "cache_write": 20}
    for server in (Messages(message(text("Hi."), usage=claude)), Responses(response(usage=gpt))):
        with server:
            reply = await ask(model_on(server, price=price))
        assert reply.usage == subflows.Usage(100, 8, 100 + 70 + 400 + 8000, 70, 20, 3)


@pytest.mark.parametrize(
    "name", ["haiku-4-5", "sonnet-4-6", "opus-4-8", "haiku-5-5", "opus-5-6", "fable-5-2", "opus-9"]
)
async def test_each_claude_takes_every_effort_with_any_schema(name):
    with Messages(Say(calls=[(EMIT_RESULT, {"result": {}})])) as server:
        model = model_on(server, f"claude-{name}")
        async with aclosing(Resources()) as resources:
            for effort in (None, "none", "minimal", "xhigh", "max"):
                for cap in (None, 500, 10**6):
                    fields = {"reasoning": effort, "max_output_tokens": cap, "output_schema": {"type": "object"}}
                    assert (await model.complete(request(resources, **fields))).tool_calls
    highest = server.requests[-1].body
    assert highest["thinking"].get("budget_tokens") == 16_384 or highest["output_config"]["effort"] == "max"


def test_the_tables_agree_with_litellms_on_the_models_that_both_list():
    import litellm

    checked = 0
    for name, row in litellm.model_cost.items():
        if row.get("litellm_provider") == "anthropic" and name.startswith("claude") and "mythos" not in name:
            ours = profile_of(name)
            assert ours.max_output_tokens <= row["max_output_tokens"], name
            assert ours.takes_sampling <= row.get("supports_sampling_params", True), name
            assert ours.can_be_forced <= row.get("supports_forced_tool_use", True), name
            assert (ours.thinking == "always") >= row.get("thinking_always_on", False), name
            checked += 1
    assert checked > 5


@pytest.mark.parametrize(
    ("provider", "name", "sampling", "sent"),
    [
        (
            Messages,
            "claude-haiku-4-5",
            {"temperature": 0, "stop": "END"},
            {"temperature": 0, "stop_sequences": ["END"]},
        ),
        (Responses, "gpt-4.1", {"temperature": 0}, {"temperature": 0}),
    ],
)
async def test_an_agents_sampling_goes_over_the_models(provider, name, sampling, sent):
    with provider(Say("Hi.")) as server:
        await ask(model_on(server, name, temperature=0.7), sampling=sampling)
    assert sent.items() <= server.requests[0].body.items()


@both
@pytest.mark.parametrize("option", ["temperature", "seed"])
async def test_an_option_that_the_model_lacks_is_refused_unsent_unless_dropped(provider, option):
    with provider(Say("Hi.")) as server:
        with pytest.raises(ProviderError, match=f"does not take {option}.*drop_params=True") as caught:
            await ask(model_on(server), sampling={option: 0})
        assert (server.requests, caught.value.billed, caught.value.retry) == ([], False, False)
        assert (await ask(model_on(server, drop_params=True), sampling={option: 0})).text == "Hi."


@both
async def test_the_users_client_is_used_without_its_retries_and_left_open(provider):
    kind = CLASSES[provider]
    with provider(Fail(500, f"{KEY} broke it"), Say("Hi.")) as server:
        async with getattr(__import__(kind.lower()), f"Async{kind}")(api_key=KEY, base_url=server.url) as client:
            model = getattr(subflows, kind)(NAMES[provider], client=client, extra_headers={"x-team": "a"})
            with pytest.raises(ProviderError, match=r"500.*\[hidden\]"):
                await ask(model)
            assert len(server.requests) == 1
            assert (await ask(model)).text == "Hi."
            assert (model.own_server, client.is_closed(), server.requests[1].headers["x-team"]) == (True, False, "a")


async def test_azures_client_is_named_for_its_cloud():
    import openai

    with Responses(Say("Hi.")) as server:
        async with openai.AsyncAzureOpenAI(api_key=KEY, azure_endpoint=server.url, api_version="preview") as client:
            model = subflows.OpenAI("gpt-6.2-sol", client=client)
            assert ((await ask(model)).text, model.name) == ("Hi.", "azure/gpt-6.2-sol")
    assert server.requests[0].headers["api-key"] == KEY


async def test_bedrocks_client_and_its_binary_stream_are_understood():
    import anthropic

    class Bedrock(Messages):
        def objections(self, body):
            yield from body.keys() & {"model", "stream"}

    def frame(event):
        payload = json.dumps({"bytes": base64.b64encode(event.partition("data: ")[2].encode()).decode()}).encode()
        headers = b"\x0b:event-type\x07\x00\x05chunk\x0d:message-type\x07\x00\x05event"
        framed = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        framed += struct.pack(">I", zlib.crc32(framed)) + headers + payload
        return framed + struct.pack(">I", zlib.crc32(framed))

    def answer(received):
        said = [*server.content(Say("Hi."), name), *server.ending(Say("Hi."), name)]
        return Raw(list(map(frame, said)), "application/vnd.amazon.eventstream")

    name = "us.anthropic.claude-sonnet-5-5"
    with Bedrock(answer) as server:
        async with anthropic.AsyncAnthropicBedrock(api_key=KEY, aws_region="us-east-1", base_url=server.url) as client:
            model = subflows.Anthropic(name, client=client)
            assert ((await ask(model)).text, model.name) == ("Hi.", f"bedrock/{name}")
    assert server.requests[0].path == f"/model/{name}/invoke-with-response-stream"


@pytest.mark.parametrize(
    "wrong",
    [
        {"client": object()},
        {"base_url": "localhost"},
        {"api_key": "a\nb"},
        {"timeout": 5},
        {"extra_body": 1},
        {"api_base": "http://127.0.0.1:1"},
    ],
)
@pytest.mark.parametrize("kind", ["Anthropic", "OpenAI"])
def test_a_wrong_option_is_refused_by_name(kind, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        getattr(subflows, kind)("any", **wrong)


@pytest.mark.parametrize(
    ("name", "variable", "kind"),
    [
        ("anthropic/claude-sonnet-5-5", None, "Anthropic"),
        ("anthropic/claude-sonnet-5-5", "ANTHROPIC_BASE_URL", "Anthropic"),
        ("openai/gpt-6.2-sol", None, "OpenAI"),
        ("openai/gpt-6.2-sol", "OPENAI_BASE_URL", "LiteLLM"),
        ("openai/gpt-5-search-api", None, "LiteLLM"),
        ("openai/responses/gpt-6.2-sol", None, "LiteLLM"),
    ],
)
def test_a_name_leads_to_its_class_with_the_fingerprint_that_it_had(name, variable, kind, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    if variable:
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    model = by_name(name, temperature=0, api_key=KEY)
    again = by_config(model.config())
    assert type(model) is type(again) is getattr(subflows, kind)
    assert model.identity == again.identity == LiteLLM(name, temperature=0).identity
    assert KEY not in repr(model.config())


def test_the_apis_own_options_count_in_a_fingerprint():
    efforts = [subflows.OpenAI("gpt-6.2-sol", reasoning={"effort": effort}).identity for effort in ("low", "high")]
    assert efforts[0] != efforts[1]


@pytest.mark.parametrize(
    ("name", "unread", "variable"),
    [
        ("anthropic/claude-sonnet-5-5", "ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL"),
        ("openai/gpt-6.2-sol", "OPENAI_API_BASE", "OPENAI_BASE_URL"),
        ("openai/gpt-6.2-sol", "OPENAI_ORGANIZATION", "OPENAI_ORG_ID"),
    ],
)
def test_a_variable_that_only_litellm_reads_is_refused_until_the_sdks_own_agrees(name, unread, variable, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv(unread, "http://127.0.0.1:1")
    with pytest.raises(UsageError, match=f"{unread}.*Rename it to {variable}"):
        by_name(name)
    monkeypatch.setenv(variable, "http://127.0.0.1:1/")
    assert by_name(name).name == name


@pytest.mark.parametrize("setting", ["api_base", "api_key", "anthropic_key"])
def test_a_name_is_refused_while_litellm_has_a_setting_that_it_would_miss(setting, monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm", types.SimpleNamespace(**{setting: KEY}))
    with pytest.raises(UsageError, match=rf"litellm.{setting} is set.*subflows.LiteLLM") as caught:
        by_name("anthropic/claude-sonnet-5-5")
    assert KEY not in str(caught.value)


def test_httpx_is_whole_before_openais_sdk_sends_a_request():
    """The SDK takes it from `sys.modules` for each request, also while another thread is still importing it."""
    program = f"""
import subflows, sys
async def main(ctx):
    return (await ctx.agent("a", "Hi?")).unwrap()
subflows.run_sync(main, model=subflows.OpenAI("gpt-6-luna", base_url=sys.argv[1], api_key="{KEY}", price=(1, 1)))
assert sys.modules["httpx"].Timeout and "litellm" not in sys.modules
"""
    with Responses(Say("Hello.")) as server:
        subprocess.run([sys.executable, "-c", program, server.url], check=True)


def test_the_command_reaches_claude_without_litellm(tmp_path):
    (tmp_path / "flow.py").write_text("async def main(ctx):\n    return (await ctx.agent('a', 'Hi?')).unwrap()\n")
    command = [sys.executable, "-X", "importtime", "-m", "subflows", "run", "flow.py"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC")}
    with Messages(Say("Hello.")) as server:
        environment |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY}
        command += ["--model", "anthropic/claude-sonnet-5-5"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert ("Hello." in done.stdout, server.requests[0].path) == (True, "/v1/messages")
    assert imported & {"anthropic", "litellm", "openai"} == {"anthropic"}


@both
@pytest.mark.parametrize("finish", ["stop", "length", "refusal", "filter"])
def test_the_servers_replies_are_of_the_sdks_types(provider, finish):
    from anthropic.types import RawMessageStreamEvent
    from openai.types.responses import ResponseStreamEvent

    adapter = pydantic.TypeAdapter(RawMessageStreamEvent if provider is Messages else ResponseStreamEvent)
    body = {"model": NAMES[provider], "messages": [QUESTION]}
    say = Say(["a", "b"], [("look", {"key": "a"})], ["Hm."], finish, commentary="On it.", request=body)
    with provider() as server:
        for event in [*server.content(say, body["model"]), *server.ending(say, body["model"])]:
            assert f"event: {adapter.validate_json(event.partition('data: ')[2], strict=True).type}\n" in event


def test_the_chat_servers_replies_are_of_the_sdks_type():
    from openai.types.chat import ChatCompletionChunk

    say = Say(["a", "b"], [("look", {"key": "a"})], ["Hm."], request={"messages": []})
    with Direct() as server:
        *chunks, _ = *server.content(say, "served"), *server.ending(say, "served")
    assert all(ChatCompletionChunk.model_validate_json(chunk.removeprefix("data: "), strict=True) for chunk in chunks)

"""What only the direct path has. It takes the tests in test_providers.py too."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import aclosing

import hypothesis
import pytest
from hypothesis import strategies as st

from subflows import OpenAICompatible, ProviderError, Usage, UsageError
from subflows.agents.conversation import conversations
from subflows.models.pricing.prices import Price
from subflows.models.profiles.table import Abilities
from subflows.models.protocol import ModelInfo, Resources
from subflows.models.providers.chat.stream import ChatStream
from subflows.models.wire.requests import Exchange
from subflows.models.wire.streams import EventReader
from tests.models.clients import KEY, QUESTION, ask, model_on, request
from tests.models.servers import Direct, Fail, Raw, Say

pytestmark = pytest.mark.anyio

TOOL = {"type": "function", "function": {"name": "now"}}


def event(finish=None, **delta):
    return (
        f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]}, ensure_ascii=False)}\n\n".encode()
    )


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.integers(0, 220)), st.sampled_from([b"\n", b"\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut(cuts, newline):
    body = (b": ping\n\n" + event(content="Grü\u2028") + event("stop", content="ße 🌍")).replace(b"\n", newline)
    reader, stream = EventReader(), ChatStream(Exchange(request(None), "m", Abilities()))
    for start, end in itertools.pairwise([0, *sorted(cuts), len(body)]):
        for each in reader.feed(body[start:end]):
            stream.take(each)
    assert stream.new_pieces() == [("begun", ""), ("text", "Grü\u2028"), ("text", "ße 🌍")]
    assert stream.reply().text == "Grü\u2028ße 🌍"


async def test_calls_without_indexes_and_signed_reasoning_go_back_whole():
    signed = {"google": {"thought_signature": "c2ln"}}
    pieces = [
        event(reasoning_details=[{"type": "reasoning.text", "text": "Lo", "index": 0}]),
        event(reasoning_details=[{"type": "reasoning.text", "text": "ok", "index": 0, "signature": "s"}]),
        event(tool_calls=[{"id": "a", "function": {"name": "now", "arguments": ""}, "extra_content": signed}]),
        event("stop", tool_calls=[{"id": "b", "function": {"name": "now", "arguments": {"zone": 1}}}]),
    ]
    with Direct(Raw(pieces), Say("Noon.")) as server:
        reply = await ask(model_on(server), tools=[TOOL])
        history = conversations.continued([QUESTION, conversations.assistant("", reply.tool_calls, reply, [])])
        await ask(model_on(server), tools=[TOOL], messages=history)
    sent = server.requests[1].body["messages"][1]
    assert [call["function"]["arguments"] for call in sent["tool_calls"]] == ["{}", '{"zone": 1}']
    assert sent["tool_calls"][0]["extra_content"] == signed
    assert sent["reasoning_details"] == [{"type": "reasoning.text", "text": "Look", "index": 0, "signature": "s"}]


async def test_a_server_that_does_not_stream_is_understood():
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 9, "cost": 0.5}
    whole = {"choices": [{"message": {"content": "Hi."}, "finish_reason": "stop"}], "usage": usage}
    with Direct(Raw([json.dumps(whole, indent=1).encode()], "application/json")) as server:
        reply = await ask(model_on(server))
    assert (reply.text, reply.usage) == ("Hi.", Usage(3, 6, 0.5, reasoning_tokens=5))


@pytest.mark.parametrize(
    ("answer", "text", "retry"),
    [
        (Raw([b"<html>"], "text/html"), "web page.*/v1", False),
        (Raw([b"data: [1]\n\n"]), "no part of a reply", True),
        (Raw([event("error", content="Half")]), "broke off", True),
        (Raw([b'error: {"message": "it exceeds the available context size"}\n\n']), "Shorten the prompt", False),
        (Fail(307, headers={"Location": "/elsewhere"}), "answered 307", False),
    ],
)
async def test_what_is_no_reply_is_explained(answer, text, retry):
    with Direct(answer) as server, pytest.raises(ProviderError, match=text) as caught:
        await ask(model_on(server))
    assert (caught.value.retry, len(server.requests)) == (retry, 1)


async def test_one_connection_serves_many_calls_with_only_their_own_options(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("SUBFLOWS_API_KEY", raising=False)
    options = {"price": (1, 2), "model_info": {"supports_vision": True}, "extra_body": {"top_k": 3}, "tool_choice": "x"}
    with Direct(Say("Hi.")) as server:
        model = OpenAICompatible("served", base_url=f"{server.url}/v1/?version=1", seed=1, **options)
        async with aclosing(Resources()) as resources:
            assert await model.info(resources) == ModelInfo((1, 2), images=True, usual_price=Price(1, 2, 1, 1))
            assert [(await model.complete(request(resources))).usage.cost for _ in range(3)] == [20] * 3
    assert len({received.port for received in server.requests}) == 1
    received = server.requests[0]
    assert (received.path, received.headers.get("authorization")) == ("/v1/chat/completions?version=1", None)
    assert received.body.keys() == {"model", "messages", "stream", "stream_options", "seed", "top_k"}


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        ({"base_url": "localhost:8000"}, "http or https"),
        ({"base_url": f"http://me:{KEY}@localhost:port"}, "http or https"),
        ({"base_url": "http://me:word@localhost", "api_key": KEY}, "only one"),
        ({"api_key": f"{KEY}\r\nX: y"}, "one line"),
        ({"timeout": 5}, "stall_timeout"),
        ({"extra_headers": KEY}, "must be a dict"),
        ({"seed": object()}, "JSON"),
    ],
)
def test_a_wrong_option_is_refused_without_showing_a_key(wrong, text):
    with pytest.raises(UsageError, match=text) as caught:
        OpenAICompatible("served", **{"base_url": "http://localhost", **wrong})
    assert KEY not in str(caught.value)


def test_the_command_line_takes_a_base_url(tmp_path):
    (tmp_path / "hello.py").write_text("async def main(ctx):\n    return (await ctx.agent('a', 'Hello?')).unwrap()\n")

    def run(*flags):
        command = [sys.executable, "-m", "subflows", "run", "hello.py", "--base-url", server.url, *flags]
        environment = {**os.environ, "SUBFLOWS_API_KEY": KEY}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    with Direct(Say("Hi.")) as server:
        assert "needs --model" in run().stderr
        assert run("--model", "served").stdout == "Hi.\n"
    [received] = server.requests
    assert (received.body["model"], received.headers["authorization"]) == ("served", f"Bearer {KEY}")


PROGRAM = """
import sys, anyio, subflows

async def main(ctx):
    return (await ctx.agent("a", "Hello?")).unwrap()

model = subflows.OpenAICompatible("served", base_url=sys.argv[1])
for backend in ("asyncio", "trio"):
    print(anyio.run(lambda: subflows.run(main, model=model), backend=backend))
assert "litellm" not in sys.modules
"""


def test_a_program_runs_without_litellm_and_exits_cleanly():
    with Direct(Say("Hi.")) as server:
        done = subprocess.run([sys.executable, "-X", "dev", "-c", PROGRAM, server.url], capture_output=True, text=True)
    noise = [line for line in done.stderr.splitlines() if not line.startswith("Executing <")]  # a slow step, if busy
    assert (done.stdout, noise, done.returncode) == ("Hi.\nHi.\n", [], 0)

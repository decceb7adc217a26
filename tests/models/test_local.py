import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import anyio
import jsonschema
import pytest

from subflows.core.errors import ProviderError, SetupError, UsageError
from subflows.models.protocol import Request, Resources
from subflows.models.providers.local.grammar import grammars
from subflows.models.providers.local.model import DEFAULT_SOURCE, Local

pytestmark = pytest.mark.anyio

CAPITAL = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the embedded model is unavailable: {reason}")


def request(prompt, resources, **options):
    options = {"messages": [{"role": "user", "content": prompt}], "max_output_tokens": 20, **options}
    return Request("job", "job", prompt, resources=resources, **options)


async def ask(prompt, resources, source=None, **options):
    return await Local(source).complete(request(prompt, resources, **options))


@pytest.fixture(scope="module")
def extra():
    if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
        unavailable("the extra `local` is not installed")


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def anyio_backend(request):
    """Module-wide, so that the tests of one backend share one loaded model."""
    return request.param


@pytest.fixture(scope="module")
async def loaded(extra):
    async with aclosing(Resources()) as resources:
        try:
            await ask("Hi", resources, max_output_tokens=1)
        except SetupError as error:
            unavailable(error)
        yield resources


@pytest.fixture
async def fresh():
    async with aclosing(Resources()) as resources:
        yield resources


@pytest.fixture
def children(monkeypatch):
    """The processes that the test starts."""
    started = []
    open_process = anyio.open_process

    async def record(*args, **options):
        started.append(await open_process(*args, **options))
        return started[-1]

    monkeypatch.setattr(anyio, "open_process", record)
    return started


@pytest.fixture
def hub(extra, monkeypatch, tmp_path):
    """A loopback Hugging Face, with an empty cache. It serves `files`, or answers `status`, or stalls."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            server.asked.set()
            if server.stall:
                finished.wait()
                return
            if "/resolve/" in self.path:
                body = server.files[self.path.rpartition("/")[2]]
            elif "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": n, "size": len(b), "oid": "b" * 40} for n, b in server.files.items()
                ]
                body = json.dumps(listing).encode()
            else:
                siblings = [{"rfilename": name} for name in server.files]
                body = json.dumps({"id": "acme/chat", "sha": "a" * 40, "siblings": siblings}).encode()
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    finished = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.status, server.stall, server.asked = [], 200, False, threading.Event()
        server.files = {
            "config.json": b"{}",
            "tokenizer.json": b"{}",
            "tokenizer_config.json": b'{"chat_template": ""}',
            "model.safetensors": bytes(2_000_000),
            "pytorch_model.bin": b"not needed",
        }
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server
        finished.set()
        server.shutdown()
        thread.join()


def test_is_named_after_its_source():
    assert (Local().name, Local().source) == ("local", DEFAULT_SOURCE)
    assert Local("acme/chat").name == "local:acme/chat"
    assert Local(Path("weights")).name == "local:weights"
    with pytest.raises(UsageError, match="after the colon"):
        Local("")


def test_importing_loads_no_runtime():
    code = "import sys, subflows.models.providers.local.model\n"
    code += "print({'mistralrs', 'huggingface_hub'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


async def test_streams_its_answer_on_the_callers_thread_and_counts_tokens(loaded):
    pieces = []
    reply = await ask(CAPITAL, loaded, stream=lambda kind, text: pieces.append((kind, text, threading.get_ident())))
    assert "Paris" in reply.text
    assert len(pieces) > 1
    assert "".join(text for _, text, _ in pieces) == reply.text
    assert {(kind, thread) for kind, _, thread in pieces} == {("text", threading.get_ident())}
    assert reply.finish == "stop"
    assert reply.usage.input_tokens > reply.usage.output_tokens >= len(pieces)
    assert reply.usage.cost == 0


@pytest.mark.parametrize(
    "schema",
    [
        CITY,
        {"enum": ["Paris", "Rome"]},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1, "uniqueItems": True},
        {"type": "string", "pattern": "(?=.)", "maxLength": 8},
    ],
    ids=["object", "scalar", "unsupported keyword", "unsupported pattern"],
)
async def test_answers_in_the_schema(loaded, schema):
    reply = await ask(CAPITAL, loaded, output_schema=schema)
    jsonschema.validate(json.loads(reply.text), schema)
    assert reply.finish == "stop"


async def test_a_schema_that_the_engine_refuses_still_gets_json_of_its_type(loaded):
    reply = await ask(CAPITAL, loaded, output_schema={"type": "string", "minLength": 5, "maxLength": 2})
    assert "Paris" in json.loads(reply.text)


def test_grammar_closes_objects_unless_they_may_need_other_keys():
    def closed(schema):
        return json.loads(grammars(schema)[0])

    nested = closed({"$defs": {"City": CITY}, "properties": {"pattern": {"items": CITY}}})
    assert nested["$defs"]["City"]["additionalProperties"] is False
    assert nested["properties"]["pattern"]["items"]["additionalProperties"] is False
    assert "additionalProperties" not in CITY
    assert closed({**CITY, "additionalProperties": True})["additionalProperties"] is True
    for schema in {**CITY, "required": ["zip"]}, {**CITY, "anyOf": [CITY]}, {"allOf": [CITY]}, {"const": CITY}, True:
        assert "additionalProperties" not in grammars(schema)[0]


async def test_sends_the_system_prompt(loaded):
    short = await ask("Hi", loaded, system="Be brief.", max_output_tokens=1)
    long = await ask("Hi", loaded, system="Be brief. " * 5, max_output_tokens=1)
    assert long.usage.input_tokens > short.usage.input_tokens


async def test_says_when_it_was_cut_off_by_the_requests_cap_or_its_own(loaded, monkeypatch):
    monkeypatch.setattr("subflows.models.providers.local.model.DEFAULT_MAX_OUTPUT_TOKENS", 3)
    for cap, tokens in (2, 2), (None, 3):
        reply = await ask(CAPITAL, loaded, max_output_tokens=cap)
        assert (reply.finish, reply.usage.output_tokens) == ("length", tokens)


async def test_a_prompt_longer_than_the_context_fails_only_its_request(loaded, children):
    with pytest.raises(ProviderError, match="longer than the model's context of 8192 tokens") as caught:
        await ask("word " * 30_000, loaded)
    assert not isinstance(caught.value, SetupError)
    assert (await ask("caf\udce9", loaded, max_output_tokens=1)).text
    assert not children


async def test_continues_a_conversation_that_used_tools(loaded):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look it up."}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "find", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": CAPITAL},
    ]
    assert "Paris" in (await ask("", loaded, messages=messages, max_output_tokens=10)).text


async def test_refuses_tools_before_loading_anything(fresh, children):
    with pytest.raises(ProviderError, match="can't call tools"):
        await ask(CAPITAL, fresh, tools=[{"type": "function", "function": {"name": "find"}}])
    assert not children


async def test_cancelling_stops_the_reply_and_the_queue_and_keeps_the_model(loaded, children):
    endless = {"type": "string", "minLength": 5000}
    queued = []
    async with anyio.create_task_group() as group:
        options = {"output_schema": endless, "max_output_tokens": 5000}
        group.start_soon(lambda: ask("Tell a story.", loaded, stream=lambda *_: group.cancel_scope.cancel(), **options))
        await anyio.wait_all_tasks_blocked()
        group.start_soon(lambda: ask(CAPITAL, loaded, stream=lambda *piece: queued.append(piece)))
    with anyio.fail_after(30):
        reply = await ask(CAPITAL, loaded, output_schema={"const": "Paris"})
    assert reply.text == '"Paris"'
    assert not queued
    assert not children


async def test_cancelling_does_not_wait_for_a_long_prompt_to_be_read(loaded, children):
    async with anyio.create_task_group() as group:
        group.start_soon(ask, "word " * 8000, loaded)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    with anyio.fail_after(40):
        assert (await ask(CAPITAL, loaded, output_schema={"const": "Paris"})).text == '"Paris"'
    assert len(children) == 1


async def test_a_cached_model_loads_once_in_silence_and_a_crash_is_an_error(loaded, children, monkeypatch, capfd):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    capfd.readouterr()
    async with aclosing(Resources()) as resources:
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(lambda: ask("Hi", resources, max_output_tokens=1))
        (child,) = children
        pid = child.pid
        with pytest.raises(ProviderError, match="process ended"):
            await ask("Tell a long story.", resources, stream=lambda *_: os.kill(pid, signal.SIGTERM))
    assert capfd.readouterr() == ("", "")


async def test_a_missing_extra_names_the_install_command(fresh, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(SetupError, match=r"pip install .\.\[local\]"):
        await ask(CAPITAL, fresh)


async def test_a_bad_folder_says_what_it_lacks(extra, fresh, tmp_path):
    with pytest.raises(SetupError, match=r"has no config\.json"):
        await ask(CAPITAL, fresh, tmp_path)
    with pytest.raises(SetupError, match="neither a folder nor a hub name"):
        await ask(CAPITAL, fresh, tmp_path / "gone")


async def test_an_unknown_name_is_looked_up_once_for_all_who_wait(hub, fresh, children):
    hub.status = 404

    async def fails():
        with pytest.raises(SetupError, match=r"'acme/chat'.*HTTP 404.*check the name"):
            await ask(CAPITAL, fresh, "acme/chat")

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(fails)
    assert len(children) == 1


async def test_no_network_suggests_a_folder(hub, fresh):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match=r"could not download 'acme/chat'.*check the network.*local:<folder>"):
        await ask(CAPITAL, fresh, "acme/chat")


async def test_downloads_only_what_it_needs_with_progress_and_only_once(hub, fresh, capfd):
    with pytest.raises(SetupError, match="could not load 'acme/chat'"):
        await ask(CAPITAL, fresh, "acme/chat")
    out, err = capfd.readouterr()
    assert (out, [line.split()[0] for line in err.splitlines()][-2:]) == ("", ["Downloading", "Downloaded"])
    assert "of 2 MB" in err
    assert not any("pytorch_model.bin" in path for path in hub.paths)

    hub.paths.clear()
    with pytest.raises(SetupError, match="could not load 'acme/chat'"):
        await ask(CAPITAL, fresh, "acme/chat")
    assert not hub.paths


async def test_a_model_that_cannot_chat_is_refused_before_its_weights_are_fetched(hub, fresh):
    hub.files["tokenizer_config.json"] = b"{}"
    with pytest.raises(SetupError, match="has no chat template"):
        await ask(CAPITAL, fresh, "acme/chat")
    assert not any("model.safetensors" in path for path in hub.paths)


async def test_a_stalled_download_does_not_hold_up_the_exit(hub, children):
    hub.stall = True
    async with aclosing(Resources()) as resources, anyio.create_task_group() as group:
        group.start_soon(ask, CAPITAL, resources, "acme/chat")
        assert await anyio.to_thread.run_sync(hub.asked.wait, 60)
        cancelled = time.monotonic()
        group.cancel_scope.cancel()
    assert time.monotonic() - cancelled < 5
    assert children[0].returncode is not None

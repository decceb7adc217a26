"""What litellm does to a process, seen in a fresh one."""

import os
import subprocess
import sys

import pytest

from tests.models.servers import Anthropic, Fail, OpenAI, Say

PROGRAM = """
import gc, os, sys, threading
from contextlib import aclosing

import anyio

from subflows.core.errors import ProviderError
from subflows.models.providers.litellm.model import LiteLLM
from subflows.models.protocol import Request, Resources

backend, openai_url, anthropic_url = sys.argv[1:]
openai = LiteLLM("openai/gpt-4o-mini", api_base=openai_url, api_key="test-key")
anthropic = LiteLLM("anthropic/claude-sonnet-4-5", api_base=anthropic_url, api_key="test-key")
assert "litellm" not in sys.modules

environment = dict(os.environ)
importing, cancelled = threading.Event(), threading.Event()


def refuse_the_network(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("looked up", arguments[0])
        raise OSError("no network")


class HoldTheImport:
    def find_spec(self, name, path, target=None):
        if name == "litellm":
            importing.set()
            assert cancelled.wait(60), "the import held up the host's loop or the cancel"


async def ask(model, prompt, resources):
    messages = [{"role": "user", "content": prompt}]
    return await model.complete(Request("job", "job", prompt, messages, resources=resources))


async def main():
    async with aclosing(Resources()) as resources:
        async with anyio.create_task_group() as group:
            group.start_soon(ask, openai, "cancelled", resources)
            await anyio.to_thread.run_sync(importing.wait)
            group.cancel_scope.cancel()
        cancelled.set()
    for _ in range(2):
        async with aclosing(Resources()) as resources:
            for model in (openai, anthropic):
                assert (await ask(model, "answer", resources)).text == "Hi."
                for prompt in ("reject", "break"):
                    try:
                        print("no error:", await ask(model, prompt, resources))
                    except ProviderError:
                        pass
    return [thread.name for thread in threading.enumerate() if thread.name.startswith(("subflows", "litellm"))]


sys.addaudithook(refuse_the_network)
sys.meta_path.insert(0, HoldTheImport())
assert anyio.run(main, backend=backend) == []
gc.collect()
changed = {name for name, _ in os.environ.items() ^ environment.items()}
assert changed <= {"TIKTOKEN_CACHE_DIR"}, changed
"""


def answer(received):
    prompt = str(received.body["messages"])
    return Fail(429) if "reject" in prompt else Say("Hi.", cut="reset" if "break" in prompt else None)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_process_stays_silent_offline_and_exits_cleanly(backend, tmp_path):
    (tmp_path / ".env").write_text("FROM_DOTENV=1\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LITELLM_")}
    with OpenAI(answer) as openai, Anthropic(answer) as anthropic:
        command = [sys.executable, "-W", "default", "-c", PROGRAM, backend, openai.url, anthropic.url]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.stderr, done.stdout, done.returncode) == ("", "", 0)
    assert [r.body["messages"][0]["content"] for r in openai.requests] == ["answer", "reject", "break"] * 2

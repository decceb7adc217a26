"""What a job costs over loopback HTTP, with the server in another process. Run: python benchmarks/wire.py"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import aiohttp
import anyio
from aiohttp import web
from measure import ANSWER, Finding, fan_out, fastest, heading, row

import subflows

CALLS, SLOW_CALLS, WAVE = 1000, 100, 1000
USAGE = {"prompt_tokens": 20, "completion_tokens": 12, "total_tokens": 32}
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "gpt-4o-mini"}


async def serve() -> None:
    deltas = [{"role": "assistant", "content": ANSWER[:20]}, {"content": ANSWER[20:]}]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}, {"choices": [], "usage": USAGE}]
    events = [json.dumps({**HEAD, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    streamed = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()
    choice = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
    whole = json.dumps({**HEAD, "object": "chat.completion", "choices": [choice], "usage": USAGE}).encode()

    async def answer(request: web.Request) -> web.Response:
        streams = (await request.json()).get("stream")
        if seconds := int(request.match_info["seconds"]):
            await asyncio.sleep(seconds)
        kind = "text/event-stream" if streams else "application/json"
        return web.Response(body=streamed if streams else whole, content_type=kind)

    app = web.Application()
    app.router.add_post("/{seconds}/chat/completions", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2 * WAVE).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextlib.contextmanager
def server() -> Iterator[str]:
    with subprocess.Popen([sys.executable, __file__, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        yield f"http://127.0.0.1:{int(child.stdout.readline())}"


def messages(number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is broken? {number}"}]


async def bare_aiohttp(url: str, count: int, concurrency: int) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=concurrency)) as session:

        async def call(number: int) -> Finding:
            async with session.post(f"{url}/chat/completions", json={"messages": messages(number)}) as response:
                return Finding.model_validate_json((await response.json())["choices"][0]["message"]["content"])

        await asyncio.gather(*map(call, range(count)))


async def bare_litellm(url: str, count: int, stream: bool) -> None:
    import litellm

    slots = asyncio.Semaphore(16)

    async def call(number: int) -> Finding:
        async with slots:
            reply = await litellm.acompletion(
                "openai/gpt-4o-mini", messages(number), api_base=url, api_key="none", stream=stream
            )
            if stream:
                text = "".join([choice.delta.content or "" async for chunk in reply for choice in chunk.choices])
            else:
                text = reply.choices[0].message.content
            return Finding.model_validate_json(text)

    await asyncio.gather(*map(call, range(count)))


def ours(model: subflows.Model, count: int, concurrency: int, backend: str = "asyncio") -> object:
    limits = subflows.Limits(max_concurrency=concurrency)
    return anyio.run(lambda: subflows.run(fan_out, count, model=model, limits=limits), backend=backend)


def main() -> None:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    with contextlib.suppress(ImportError):
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (4 * WAVE if most < 0 else min(4 * WAVE, most), most))
    with server() as root, asyncio.Runner() as runner:
        instant, slow = f"{root}/0", f"{root}/1"
        direct, waiting = (subflows.OpenAICompatible("gpt-4o-mini", base_url=url) for url in (instant, slow))
        through = subflows.LiteLLM("openai/gpt-4o-mini", api_base=instant, api_key="none")
        wave = fastest(
            {
                "aiohttp": lambda: runner.run(bare_aiohttp(slow, WAVE, WAVE)),
                "asyncio": lambda: ours(waiting, WAVE, WAVE),
                "trio": lambda: ours(waiting, WAVE, WAVE, "trio"),
            },
            rounds=3,
        )
        best = fastest(
            {
                "aiohttp": lambda: runner.run(bare_aiohttp(instant, CALLS, 16)),
                "asyncio": lambda: ours(direct, CALLS, 16),
                "trio": lambda: ours(direct, CALLS, 16, "trio"),
                "litellm": lambda: runner.run(bare_litellm(instant, SLOW_CALLS, stream=False)),
                "litellm streamed": lambda: runner.run(bare_litellm(instant, SLOW_CALLS, stream=True)),
                "litellm ours": lambda: ours(through, SLOW_CALLS, 16),
            },
            rounds=3,
        )
    each = {name: seconds * 1e6 / (SLOW_CALLS if "litellm" in name else CALLS) for name, seconds in best.items()}
    heading()
    for backend in ("asyncio", "trio"):
        row(f"a job, direct, {backend}", each[backend], each["litellm"], "µs", "a bare litellm call")
    row("a job, direct, asyncio", each["asyncio"], each["aiohttp"], "µs", "a bare aiohttp call")
    row("a job through LiteLLM", each["litellm ours"], each["litellm streamed"], "µs", "a bare litellm call, streamed")
    for backend in ("asyncio", "trio"):
        row(f"{WAVE:,} jobs of 1 s at once, {backend}", wave[backend] * 1e3, wave["aiohttp"] * 1e3, "ms", "aiohttp")


if __name__ == "__main__":
    asyncio.run(serve()) if sys.argv[1:] == ["serve"] else main()

"""The CPU that a call to Claude costs, beside Anthropic's SDK and pydantic-ai. Run: python benchmarks/claude.py

The server speaks the Messages format on loopback. It and each client have a process of their own.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from importlib import metadata
from pathlib import Path

import pydantic

MODEL = "claude-sonnet-5-5"
JOBS, WARM_UP, ROUNDS, STARTS = 500, 32, 3, 5
SYSTEM = "You triage bug reports for a team that ships a spreadsheet. Name the part that is broken. " * 22  # 2 kB
REPORT = "After the upgrade, “Export as CSV” drops the last row of every sheet with a filter.\n" * 190  # 16 kB
ANSWER = json.dumps({"component": "export", "symptom": "the last row of a filtered sheet is missing; " * 6})
PIECE = 16  # characters in a delta, which makes 20 of them

# Each prints the CPU that its process has used when it first connects.
STOP_AT_CONNECT = """
import os, sys, time
def stop(event, arguments):
    if event == "socket.connect":
        os.write(1, b"%f" % time.process_time())
        os._exit(0)
sys.addaudithook(stop)
"""
FLOW = "async def main(ctx):\n    return await ctx.agent('a', 'Hello?')\n"
FIRST_REQUESTS = {
    "sdk": f"""
import anthropic, asyncio
async def main():
    messages = [{{"role": "user", "content": "Hello?"}}]
    await anthropic.AsyncAnthropic().messages.create(model="{MODEL}", max_tokens=1024, messages=messages, stream=True)
asyncio.run(main())
""",
    "python": f"import subflows\n{FLOW}subflows.run_sync(main, model='anthropic/{MODEL}')",
    "command": f"from subflows.cli import main\nmain(['run', 'flow.py', '--model', 'anthropic/{MODEL}'])",
}


class Finding(pydantic.BaseModel):
    component: str
    symptom: str


async def serve() -> None:
    from aiohttp import web

    def event(kind: str, **fields: object) -> bytes:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()

    usage = {"input_tokens": 4500, "output_tokens": 80}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "content": [], "usage": usage}
    pieces = [ANSWER[start : start + PIECE] for start in range(0, len(ANSWER), PIECE)]
    events = [
        event("message_start", message=message),
        event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(event("content_block_delta", index=0, delta={"type": "text_delta", "text": piece}) for piece in pieces),
        event("content_block_stop", index=0),
        event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 80}),
        event("message_stop"),
    ]
    whole = {**message, "content": [{"type": "text", "text": ANSWER}], "stop_reason": "end_turn"}

    async def answer(request: web.Request) -> web.StreamResponse:
        if not (await request.json()).get("stream"):
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for each in events:
            await response.write(each)
        return response

    app = web.Application()
    app.router.add_post("/v1/messages", answer)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextlib.contextmanager
def server() -> Iterator[dict[str, str]]:
    """The environment that sends every client to it."""
    with subprocess.Popen([sys.executable, __file__, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout
        address = f"http://127.0.0.1:{int(child.stdout.readline())}"
        others = {name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC", "SUBFLOWS"))}
        yield {**others, "ANTHROPIC_BASE_URL": address, "ANTHROPIC_API_KEY": "none"}


async def cpu_of(fan_out: Callable[[int], Awaitable[object]]) -> float:
    await fan_out(WARM_UP)
    began = time.process_time()
    await fan_out(JOBS)
    return (time.process_time() - began) / JOBS


async def cpu_of_each(job: Callable[[str], Awaitable[Finding]]) -> float:
    slots = asyncio.Semaphore(16)

    async def one(number: int) -> None:
        async with slots:
            assert isinstance(await job(f"{number}\n{REPORT}"), Finding)

    return await cpu_of(lambda count: asyncio.gather(*map(one, range(count))))


async def bare_sdk(stream: bool) -> float:
    import anthropic

    schema = {**Finding.model_json_schema(), "additionalProperties": False}

    async def job(prompt: str) -> Finding:
        reply = await client.messages.create(
            model=MODEL,
            max_tokens=1024,
            system=SYSTEM,
            messages=[{"role": "user", "content": prompt}],
            output_config={"format": {"type": "json_schema", "schema": schema}},
            stream=stream,
        )
        if not stream:
            return Finding.model_validate_json(reply.content[0].text)
        pieces = [event.delta.text async for event in reply if event.type == "content_block_delta"]
        return Finding.model_validate_json("".join(pieces))

    async with anthropic.AsyncAnthropic() as client:
        return await cpu_of_each(job)


async def pydantic_ai(stream: bool) -> float:
    from pydantic_ai import Agent, NativeOutput

    agent = Agent(
        f"anthropic:{MODEL}",
        instructions=SYSTEM,
        output_type=NativeOutput(Finding),
        model_settings={"max_tokens": 1024},
    )

    async def job(prompt: str) -> Finding:
        if not stream:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as result:
            return await result.get_output()

    return await cpu_of_each(job)


async def ours() -> float:
    import subflows

    async def fan_out(ctx: subflows.Context, count: int) -> None:
        jobs = [ctx.agent(f"read-{number}", f"{number}\n{REPORT}", Finding, system=SYSTEM) for number in range(count)]
        assert all(isinstance(result.unwrap(), Finding) for result in await ctx.wait(jobs))

    async with subflows.Session(f"anthropic/{MODEL}", limits=subflows.Limits(max_concurrency=16)) as session:
        return await cpu_of(lambda count: session.run(fan_out, count))


def client(name: str) -> None:
    """Prints the CPU seconds for each job, and the client's version."""
    import anyio

    package, _, way = name.partition(" ")
    if package == "subflows":
        seconds = anyio.run(ours, backend=way)
    else:
        seconds = asyncio.run((bare_sdk if package == "anthropic" else pydantic_ai)(way == "streamed"))
    print(seconds, metadata.version(package))


def main() -> None:
    import peers
    from measure import heading, row

    names = [f"{package} {way}" for package in ("anthropic", "pydantic-ai-slim") for way in ("streamed", "whole")]
    names += ["subflows asyncio", "subflows trio"]
    best: dict[str, float] = {}
    versions = {}
    with server() as environment, tempfile.TemporaryDirectory() as folder:

        def measure(name: str, *command: str | Path) -> list[str]:
            done = subprocess.run(command, env=environment, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
            seconds, *rest = done.stdout.splitlines()[-1].split()
            best[name] = min(float(seconds), best.get(name, float("inf")))
            return rest

        Path(folder, "flow.py").write_text(FLOW)
        for _ in range(ROUNDS):
            for name in names:
                python = peers.python() if name.startswith("pydantic") else sys.executable
                [versions[name]] = measure(name, python, Path(__file__).resolve(), name)
        for _ in range(STARTS):
            for name, program in FIRST_REQUESTS.items():
                measure(name, sys.executable, "-c", STOP_AT_CONNECT + program)

    heading()
    for name in names[:4]:
        package, way = name.removeprefix("anthropic").split(" ")
        against = f"{'pydantic-ai' if package else 'the bare SDK'}, {versions[name]}, {way}"
        row("CPU for a job", best["subflows asyncio"] * 1e6, best[name] * 1e6, "µs", against)
    row("CPU for a job, on trio", best["subflows trio"] * 1e6, best[names[0]] * 1e6, "µs", "the bare SDK, streamed")
    row("CPU before the first request", best["python"] * 1e3, best["sdk"] * 1e3, "ms", "the bare SDK")
    row("the same, for `subflows run`", best["command"] * 1e3, best["sdk"] * 1e3, "ms", "the bare SDK")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["serve"]:
            asyncio.run(serve())
        case [name]:
            client(name)

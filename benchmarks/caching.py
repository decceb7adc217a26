"""The bill for six kinds of work over the least possible, beside pydantic-ai. Run: python benchmarks/caching.py"""

import asyncio
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peers

import subflows

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # the tests use the same work and server

from benchmarks import cache_work as work  # noqa: E402
from benchmarks.billing_server import CLAUDE, GPT, BillingServer  # noqa: E402

FIRST_TOKEN = 0.3  # seconds; the rest of a reply takes as long again
WORK = {
    "100 jobs share a 9,000-token system prompt": work.shared_system,
    "they share the first 9,000 tokens of the prompt instead": work.shared_prompt,
    "50 pipelines of two stages, a system prompt each": work.pipelines,
    "one agent, 20 tool turns": work.tool_loop,
    "30 agents continue one conversation": work.continued,
    "100 jobs share nothing": work.nothing_shared,
}
MAKERS = {CLAUDE: ("Anthropic", subflows.Anthropic), GPT: ("OpenAI", subflows.OpenAI)}


async def ours(workflow: Any, name: str, prompt_cache: bool, first_token: float = FIRST_TOKEN) -> tuple[float, ...]:
    """The bill over the least, the error of the reported cost, and the seconds taken."""
    with BillingServer(first_token) as server:
        model = MAKERS[name][1](name, base_url=server.url, api_key="none", prompt_cache=prompt_cache)
        async with subflows.Session(model, tools=[work.look], limits=subflows.Limits(max_concurrency=16)) as session:
            began = time.perf_counter()
            await session.run(workflow)
            seconds = time.perf_counter() - began
            [record] = session.workflows.values()
            return server.bill / server.least_bill(), abs(record.usage.cost / server.bill - 1), seconds


def theirs(workflow: Any, name: str, setting: str) -> tuple[float, str]:
    with BillingServer(FIRST_TOKEN) as server:
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("ANTHROPIC", "OPENAI"))}
        for maker in ("ANTHROPIC", "OPENAI"):
            environment |= {f"{maker}_BASE_URL": server.url, f"{maker}_API_KEY": "none"}
        command = [peers.python(), "-m", "benchmarks.cache_work", workflow.__name__, name, setting]
        done = subprocess.run(command, env=environment, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
        return server.bill / server.least_bill(), done.stdout.split()[-1]


def main() -> None:
    peers.python()
    print("| work | rules | `prompt_cache=False` | pydantic-ai, at its best | subflows | error of reported cost |")
    print("| --- | --- | --- | --- | --- | --- |")
    with ThreadPoolExecutor(4) as pool:  # they mostly wait, and a bill does not depend on speed
        for name, (maker, _) in MAKERS.items():
            settings = [setting for setting in work.PEER_SETTINGS if name == GPT or setting != "explicit mode"]
            for what, workflow in WORK.items():
                tries = [pool.submit(theirs, workflow, name, setting) for setting in settings]
                without, *_ = asyncio.run(ours(workflow, name, False))
                best, version = min(each.result() for each in tries)
                ratio, error, _ = asyncio.run(ours(workflow, name, True))
                cells = f"{without:.2f} | {best:.2f} ({version}) | **{ratio:.3f}** | {error:.2%}"
                print(f"| {what} | {maker} | {cells} |", flush=True)
    for name, (maker, _) in MAKERS.items():
        plain, held = (asyncio.run(ours(work.shared_system, name, is_on, 1))[2] for is_on in (False, True))
        what = "seconds for the first row, with 1 s to a first token"
        print(f"| {what} | {maker} | {plain:.1f} | | **{held:.1f}** | |", flush=True)


if __name__ == "__main__":
    main()

"""300 jobs against a server that allows 20 requests a second, unannounced. Run: python benchmarks/pressure.py

The targets: all complete, under 25% extra requests, within 1.3 times the least possible time. The server's window is
one second, so 20 go at once and the last 20 no sooner than 14 s later. A number as the argument sets
`max_concurrency`; the whole first wave goes out before any 429 is back, and litellm is slow to read each.
"""

import sys
import threading
import time
from collections import deque
from pathlib import Path

import anyio
from measure import MISSED

import subflows

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.models.clients import HOSTED, ask, model_on
from tests.models.servers import Fail, Gemini, Provider, Received, Say

JOBS, RATE = 300, 20
LEAST = JOBS / RATE - 1


class Limiter:
    def __init__(self, provider: type[Provider]) -> None:
        hint = (
            {"fields": {"details": [{"retryDelay": "1s"}]}} if provider is Gemini else {"headers": {"Retry-After": "1"}}
        )
        self.refusal = Fail(429, "Slow down.", **hint)
        self.accepted: deque[float] = deque(maxlen=RATE)
        self.lock = threading.Lock()

    def __call__(self, received: Received) -> Say | Fail:
        with self.lock:
            now = time.monotonic()
            if len(self.accepted) == RATE and now - self.accepted[0] < 1:
                return self.refusal
            self.accepted.append(now)
        return Say("Done.")


async def fan_out(ctx: subflows.Context) -> tuple[int, float]:
    began = time.perf_counter()
    results = await ctx.wait([ctx.agent(f"job-{number}", "Go.") for number in range(JOBS)])
    return sum(result.ok for result in results), time.perf_counter() - began


async def measure(provider: type[Provider], backend: str, limits: subflows.Limits) -> bool:
    with provider(Say("Warm.")) as server:
        await ask(model_on(server))  # litellm's import is not what is measured
    with provider(Limiter(provider)) as server:
        completed, seconds = await subflows.run(fan_out, model=model_on(server), limits=limits)
    extra, ratio = len(server.requests) / JOBS - 1, seconds / LEAST
    print(
        f"| {provider.__name__} | {backend} | {completed} | {extra:.0%} | {seconds:.1f} s | {ratio:.2f} |", flush=True
    )
    return completed == JOBS and extra < 0.25 and ratio <= 1.3


if __name__ == "__main__":
    print("| format | backend | completed | extra requests | time | over the least |\n" + "| --- " * 6 + "|")
    limits = subflows.Limits(max_concurrency=int(sys.argv[1])) if sys.argv[1:] else subflows.Limits()
    met = [anyio.run(measure, each, name, limits, backend=name) for each in HOSTED for name in ("asyncio", "trio")]
    sys.exit(0 if all(met) else MISSED)

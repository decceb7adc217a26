"""Six kinds of work for the caching benchmark, as workflows and for pydantic-ai, which runs this file."""

import asyncio
import sys
from importlib import metadata
from typing import Any

from benchmarks.billing_server import CLAUDE, GPT, words

SHARED, OWN = 9000, 400  # tokens
RULES, REVIEW = words("rules", SHARED), words("review", SHARED)


def look(query: str) -> str:
    """Look something up."""
    return words(query, OWN)


async def shared_system(ctx: Any, count: int = 100) -> None:
    await _all(ctx, [ctx.agent(f"job-{i}", words(i, OWN), system=RULES) for i in range(count)])


async def shared_prompt(ctx: Any, count: int = 100) -> None:
    await _all(ctx, [ctx.agent(f"job-{i}", f"{RULES}\n{words(i, OWN)}") for i in range(count)])


async def pipelines(ctx: Any, count: int = 50) -> None:
    async def pipeline(ctx: Any, i: int) -> None:
        draft = (await ctx.agent("draft", words(i, OWN), system=RULES)).unwrap()
        (await ctx.agent("review", draft + words(i, OWN // 2), system=REVIEW)).unwrap()

    await _all(ctx, [ctx.workflow(f"row-{i}", pipeline, i) for i in range(count)])


async def tool_loop(ctx: Any) -> None:
    (await ctx.agent("job", words(0, OWN), system=RULES, tools=["look"], max_turns=21)).unwrap()


async def continued(ctx: Any, count: int = 30) -> None:
    first = await ctx.agent("first", RULES)
    await _all(ctx, [ctx.agent(f"job-{i}", words(i, OWN), resume=first.id) for i in range(count)])


async def nothing_shared(ctx: Any, count: int = 100) -> None:
    await _all(ctx, [ctx.agent(f"job-{i}", words(i, SHARED + OWN)) for i in range(count)])


async def _all(ctx: Any, jobs: list[Any]) -> None:
    for result in await ctx.wait(jobs):
        result.unwrap()


PEER_SETTINGS: dict[str, dict[str, Any]] = {
    "none": {},
    "cache=True": {"cache": True},
    "messages=False": {"cache": {"messages": False}},
    "explicit mode": {"openai_prompt_cache_options": {"mode": "explicit"}},
}


async def peer(work: str, model: str, setting: str) -> None:
    from pydantic_ai import Agent

    slots = asyncio.Semaphore(16)
    name = {CLAUDE: f"anthropic:{CLAUDE}", GPT: f"openai-responses:{GPT}"}[model]
    tools = [look] if work == "tool_loop" else []
    agent = Agent(name, tools=tools, model_settings={"max_tokens": 1024, **PEER_SETTINGS[setting]})

    async def ask(prompt: str, system: str | None = None, history: Any = None) -> Any:
        async with slots:
            return await agent.run(prompt, instructions=system, message_history=history)

    async def pipeline(i: int) -> None:
        draft = await ask(words(i, OWN), RULES)
        await ask(draft.output + words(i, OWN // 2), REVIEW)

    history = (await ask(RULES)).all_messages() if work == "continued" else None
    jobs = {
        "shared_system": (ask(words(i, OWN), RULES) for i in range(100)),
        "shared_prompt": (ask(f"{RULES}\n{words(i, OWN)}") for i in range(100)),
        "pipelines": map(pipeline, range(50)),
        "tool_loop": (ask(words(i, OWN), RULES) for i in range(1)),
        "continued": (ask(words(i, OWN), None, history) for i in range(30)),
        "nothing_shared": (ask(words(i, SHARED + OWN)) for i in range(100)),
    }
    await asyncio.gather(*jobs[work])


if __name__ == "__main__":
    asyncio.run(peer(*sys.argv[1:]))
    print(metadata.version("pydantic-ai-slim"))

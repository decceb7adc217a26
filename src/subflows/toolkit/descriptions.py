"""The tools' descriptions. They are sent with every turn of the primary model, so each word has to earn its place."""

from __future__ import annotations

from collections.abc import Mapping

from subflows.core.limits import Limits
from subflows.toolkit.reports import clip

EXAMPLE = """\
async def main(ctx, input):
    schema = {"type": "object", "properties": {"risk": {"type": "string"}}, "required": ["risk"]}
    jobs = [ctx.agent(f"check-{i}", f"Name the main risk of {plan}", schema) for i, plan in enumerate(input)]
    risks = [r.output["risk"] for r in await ctx.wait(jobs) if r.ok]
    return (await ctx.agent("summary", f"Rank these risks: {risks}")).unwrap()"""

_START = """\
Run a Python script that directs subagents, in the background. Returns its id at once; {then}.

{example}

main returns a string or other JSON value. Starting a job needs no await: it gives a handle, and jobs run in \
parallel. Job names must be unique.
- ctx.agent(name, prompt, output_schema=None, *, system, profile, tools, model, reasoning, timeout, resume, \
attachments, history, sampling, max_turns): a \
subagent. It sees only its prompt, and has only the tools named in tools=[...] or its profile. With a JSON Schema \
its output is checked JSON, else text. resume=result.id continues that conversation.
- ctx.workflow(name, fn, input): a subflow; fn is your own async def fn(ctx, input), or a saved workflow's name.
- async for item, result in ctx.map(name, fn, items, key=None, ordered=False): such a subflow for each item.
- ctx.ask(name, question, output_schema=None): a job that a person answers; the run pauses for it, maybe for days.
- ctx.sleep(name, seconds): a timer job. Race it with a question to give that a deadline.
- ctx.artifact(name, text, media_type=None): keeps a file with the run and returns a reference; \
attachments=[reference] shows it to an agent. Only your own artifacts can be attached.
- await handle -> result; handle.cancel()
- await ctx.wait(handles) -> results, in order
- await ctx.wait(handles, "first") -> (result, remaining handles); cancel the losers
- async for result in ctx.as_completed(handles)
- result: .ok .status .output .error .name .id; a failed job does not raise, but .unwrap() gives .output or raises
- print(...) or ctx.log(...) adds to the run's log
- workflows[id].status, .result, .agents[name].output: earlier runs, read-only
Imports: json re math statistics collections itertools functools operator dataclasses enum typing datetime \
textwrap string difflib copy heapq bisect, and asyncio for gather and sleep. The script has no files, network, eval \
or dunder attributes: give such work to an agent with tools.
To correct or extend a run, start the edited script with reuse=its id, and pay only for what changed."""

GET = (
    "A run's status, result or error, usage, log and a line per agent. Pass wait rather than polling. "
    "A paused run lists its open questions, which only the user can answer. Long text and long lists come in pages."
)
LIST = "This session's runs, newest first, and the saved workflows, profiles, tools and models that scripts can name."
CANCEL = "Stop a run and all its agents. Returns its final status."

_HEADINGS = {"profiles": "Profiles", "tools": "Tools", "models": "Models", "saved": "Saved workflows"}
_OFFER_BYTES = 1000  # bytes follow tokens more closely than characters do, in any script


def start(offers: Mapping[str, Mapping[str, str]], limits: Limits, notifies: bool) -> str:
    then = "you are notified when it ends, so don't poll" if notifies else "then call get_workflow with wait=50"
    lines = [_START.format(then=then, example=EXAMPLE), *_limits(limits), *_offers(offers)]
    return "\n".join(lines)


def _limits(limits: Limits) -> list[str]:
    agents = min((cap for cap in (limits.max_script_jobs, limits.max_jobs) if cap is not None), default=None)
    caps = [
        (agents, "agents in all"),
        (limits.max_concurrency, "at once (the rest queue)"),
        (limits.max_turns, "turns each"),
        (limits.max_script_cpu, "s of the script's own CPU"),
        (limits.timeout, "s for the run"),
        (limits.max_script_result, "characters of result"),
    ]
    stated = ", ".join(f"{cap:.10g} {what}" for cap, what in caps if cap is not None)
    return [f"Limits: {stated}."] if stated else []


def _offers(offers: Mapping[str, Mapping[str, str]]) -> list[str]:
    """As much as fits: first the notes shrink, then they go, then the names at the end of each list."""
    for width, count in [(100, 50), (60, 50), (30, 50), *((0, count) for count in range(50, -1, -1))]:
        lines = [_line(heading, offers[kind], width, count) for kind, heading in _HEADINGS.items()]
        if len("".join(lines).encode(errors="replace")) <= _OFFER_BYTES:
            break
    return lines


def _line(heading: str, named: Mapping[str, str], width: int, count: int) -> str:
    shown = list(named.items())[:count]
    parts = [f"{name} ({clip(about, width)})" if about and width else name for name, about in shown]
    if len(named) > count:
        parts.append(f"{len(named) - count} more in list_workflows")
    return f"{heading}: {'; '.join(parts) or 'none'}"

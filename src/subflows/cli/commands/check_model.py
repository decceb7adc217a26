"""`subflows check` with no file: a few paid requests that show whether a model works with us."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
from typing import Any

from subflows.cli import FAILED, INTERRUPTED
from subflows.cli.display import terminal
from subflows.cli.display.descriptions import usage_text
from subflows.cli.sessions import limits_of, model_of, run_in
from subflows.cli.trials import Outcome, Trials
from subflows.core.errors import SetupError, SubflowsError, UsageError
from subflows.core.limits import Limits, given
from subflows.core.usage import NO_USAGE, usage_json
from subflows.session import Session, parts_of

COST_BUDGET = 0.1
"""US dollars. Far less is spent, but each request must first reserve the most that it can cost."""
_LIMITS: dict[str, Any] = {
    "token_budget": 40_000,
    "max_output_tokens": 4096,  # with room for a model that thinks
    "max_concurrency": 1,
    "max_turns": 3,
    "output_retries": 0,
    "max_retries": 2,
    "outage_timeout": 30,
}
_FOR_A_FILE = ("input_file", "trusted", "reuse", "batch")


def check_model(args: argparse.Namespace) -> int:
    _check_flags(args)
    trials = Trials()
    session = Session(model_of(args), tools=[trials.door_code], on_event=trials.on_event)
    model = parts_of(session).registry.default.endpoint
    trials.fit_to(model.traits)
    status, limits = INTERRUPTED, None

    async def try_model() -> None:
        nonlocal status, limits
        info = await model.info(parts_of(session).registry.default.client.resources)
        wanted = _limits(args, has_price=info.price is not None)
        terminal.say(_plan(model.traits.name, trials, wanted))
        if not args.yes and (await terminal.prompt("Go on? [y/N] ") or "").lower() not in ("y", "yes"):
            terminal.say("Nothing was tried.")
            status = FAILED
            return
        limits = wanted
        try:
            await session.run(trials.run, limits=limits)
        except SetupError:
            raise
        except SubflowsError as error:  # such as --timeout; what was paid for is still reported
            terminal.say(f"subflows: {error}")
        is_ok = all(each.status in ("held", "not applicable") for each in trials.outcomes)
        status = 0 if is_ok else FAILED

    run_in(session, try_model)
    if limits is None:
        return status
    usage = sum((record.usage for record in session.workflows.values()), NO_USAGE)
    if args.json:
        budget = {"cost": limits.cost_budget, "tokens": limits.token_budget}
        checks = list(map(_described, trials.outcomes))
        terminal.output_json(
            {
                "ok": not status,
                "model": model.traits.name,
                "checks": checks,
                "usage": usage_json(usage),
                "budget": budget,
            }
        )
    else:
        terminal.output("\n".join([*map(_line, trials.outcomes), usage_text(usage)]))
    return status


def _check_flags(args: argparse.Namespace) -> None:
    if not (args.model or os.environ.get("SUBFLOWS_MODEL", "")).strip():
        raise UsageError("there is nothing to check. Give a FILE, or a --model to try.")
    for flag in _FOR_A_FILE:
        if getattr(args, flag):
            raise UsageError(f"--{flag.replace('_', '-')} is for checking a FILE. Give one, or leave the flag out.")
    if not args.yes and not terminal.can_ask():
        raise UsageError("trying a model costs a few cents, and there is no terminal on which to ask. Add --yes.")


def _limits(args: argparse.Namespace, has_price: bool) -> Limits:
    defaults = dict(_LIMITS)
    if has_price:
        defaults["cost_budget"] = COST_BUDGET
    return Limits(**defaults | given(limits_of(args)))


def _plan(name: str | None, trials: Trials, limits: Limits) -> str:
    cache = "" if trials.cached_tokens is None else "a cache write and read, "
    plan = f"This sends {name} real requests, to try text, a schema, a tool turn, {cache}and a cancel."
    if limits.cost_budget is not None:
        cents = math.ceil(round(100 * limits.cost_budget, 6))
        return f"{plan} It costs at most ${cents / 100:.2f}."
    if limits.token_budget is not None:
        return f"{plan} It uses at most {limits.token_budget:,} tokens; a limit in dollars needs a known --price."
    return f"{plan} It has no budget."


def _described(outcome: Outcome) -> dict[str, Any]:
    return dataclasses.asdict(outcome) | {"usage": usage_json(outcome.usage)}


def _line(outcome: Outcome) -> str:
    return f"{outcome.status:<14}  {outcome.name:<9}  {terminal.one_line(outcome.detail, 1000)}"

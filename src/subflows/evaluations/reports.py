"""An evaluation's report: as the JSON that its run gives, as objects, and as text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from subflows.evaluations.plans import FORMAT, Plan
from subflows.evaluations.variants import Variant, by_cost
from subflows.models.traits import is_model
from subflows.workflows.definitions import stored_overrides

_STOPS = {
    "passed": "good enough",
    "failed": "not good enough",
    "dearer": "costs more than one that passed",
    "cases": "unsettled",
    "limit": "stopped by a limit",
    "unavailable": "its model was unavailable",
    "errors": "every case failed",
    "unmatched": "no evidence",
}
_LONGEST_ERROR = 300


def report_json(plan: Plan, variants: Sequence[Variant]) -> dict[str, Any]:
    entries = {variant.name: _entry(plan, variant) for variant in variants}
    # One that is dearer case by case may have a lower mean, if its few cases were short.
    ranked = sorted(variants, key=lambda variant: (variant.stopped == "dearer", by_cost(variant)))
    candidates = [variant.name for variant in ranked if variant.scores.count and not variant.overrides.unfitted]

    def cheapest(measure: str) -> str | None:
        if plan.at_least is None:
            return None
        return next((name for name in candidates if entries[name][measure] >= plan.at_least), None)

    return {
        **FORMAT,
        "cases": len(plan.cases),
        "at_least": plan.at_least,
        "reference": variants[0].name if plan.score is None else None,
        "best": cheapest("low"),
        "likely": cheapest("score"),
        "variants": entries,
    }


def _entry(plan: Plan, variant: Variant) -> dict[str, Any]:
    scores, unfitted = variant.scores, variant.overrides.unfitted
    low, high = scores.interval()
    needed = None
    if plan.at_least is not None and low < plan.at_least <= high:
        needed = scores.cases_to_settle(plan.at_least)
    return {
        "score": scores.mean,
        "low": low,
        "high": high,
        "cases": scores.count,
        "cost": variant.cost,
        "stopped": "unmatched" if unfitted and scores.count > variant.failures else variant.stopped,
        "needed": needed,
        "failed": variant.failures,
        "unscored": scores.unscored,
        "error": next((error for error, _ in variant.errors.most_common(1)), None),
        "unmatched": list(unfitted),
        "overrides": stored_overrides(variant.overrides.given),
        "wrong": [f"{variant.name}/{case}" for case in sorted(variant.wrong)],
    }


@dataclass(frozen=True)
class VariantReport:
    """`Evaluation` describes the fields."""

    score: float | None
    low: float
    high: float
    cases: int
    cost: float | None
    stopped: str
    needed: int | None
    failed: int
    unscored: int
    error: str | None
    unmatched: list[str]
    overrides: Mapping[str, Mapping[str, Any]] = field(repr=False, compare=False)
    wrong: list[Any] = field(repr=False, compare=False)
    wrong_paths: list[str] = field(repr=False)


class Evaluation(Mapping[str, VariantReport]):
    """What `session.evaluate` has found. It prints as a table, and `report[name]` is one variant's part.

    That has `score` (the mean over its scored `cases`), `low` and `high` (the intervals of all variants hold together
    at 95%), `cost` (US dollars for one case as if nothing were shared, or `None` if a price is unknown), `wrong` (the
    cases that scored under 1) and `overrides`. [Evaluations](evaluations.md) has its other fields.

    Attributes:
        best: The name of the cheapest variant whose `low` reaches `at_least`, or `None`.
        likely: The same for `score`, which is no proof.
        at_least: The score that is good enough, if one was given.
        id: That of its run.
    """

    best: str | None
    likely: str | None
    at_least: float | None

    def __init__(self, id: str, plan: Plan, result: Mapping[str, Any]) -> None:
        self.id, self.at_least, self.best, self.likely = id, result["at_least"], result["best"], result["likely"]
        self._result = result
        self._variants = {}
        for name, entry in result["variants"].items():
            wrong = [plan.cases[int(path.rpartition("/")[2])] for path in entry["wrong"]]
            own = {"overrides": plan.variants[name], "wrong": wrong, "wrong_paths": entry["wrong"]}
            self._variants[name] = VariantReport(**entry | own)

    def __getitem__(self, name: str) -> VariantReport:
        return self._variants[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variants)

    def __len__(self) -> int:
        return len(self._variants)

    def __repr__(self) -> str:
        return "\n".join([*report_lines(self._result), *self._how_to_apply()])

    def _how_to_apply(self) -> Iterator[str]:
        if self.best is None:
            return
        overrides = dict(self[self.best].overrides)
        in_a_map = under_a_map(overrides)
        if not overrides:
            yield "It needs no overrides."
        elif any(is_model(options.get("model")) for options in overrides.values()):  # it may print its key
            yield f"Apply it with: overrides=report[{self.best!r}].overrides"
            if in_a_map.keys() != overrides.keys():
                yield f"Under a map, its globs are {', '.join(map(repr, in_a_map))}."
        else:
            yield f"Apply it with: overrides={overrides!r}"
            if in_a_map != overrides:
                yield f"Under a map:   overrides={in_a_map!r}"


def is_cut_short(result: Mapping[str, Any]) -> bool:
    """Whether a variant lacks cases that a resume would run."""
    return any(
        entry["stopped"] in ("limit", "unavailable") or (entry["stopped"] == "cases" and entry["unscored"])
        for entry in result["variants"].values()
    )


def under_a_map(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A variant's globs start at the case's workflow, which a map runs as a subflow."""
    return {glob if glob.startswith("*") else f"*/{glob}": options for glob, options in overrides.items()}


def report_lines(result: Mapping[str, Any]) -> list[str]:
    """All but the line that applies the best."""
    lines = [*_table(result), "", *remarks(result), *verdict(result)]
    return lines if lines[-1] else lines[:-1]


def remarks(result: Mapping[str, Any]) -> Iterator[str]:
    """What the figures don't say."""
    if result["reference"] is not None:
        yield f"A score is the agreement with {result['reference']}, which may itself be wrong."
    for name, entry in result["variants"].items():
        yield from _notes(name, entry, result["at_least"])


def standing(result: Mapping[str, Any], name: str) -> str:
    """Why a variant stopped, unless that goes without saying."""
    stopped = result["variants"][name]["stopped"]
    if stopped == "cases" and result["at_least"] is None:
        return ""
    return _STOPS[stopped]


def _table(result: Mapping[str, Any]) -> list[str]:
    rows = [["variant", "score", "95% interval", "cases", "cost of one", f"of all {result['cases']:,}", ""]]
    for name, entry in result["variants"].items():
        score = "-" if entry["score"] is None else f"{entry['score']:.1%}"
        low, high = math.floor(entry["low"] * 1000) / 1000, math.ceil(entry["high"] * 1000) / 1000
        costs = ["unknown", "unknown"]
        if entry["cost"] is not None:
            costs = [_dollars(entry["cost"]), _dollars(entry["cost"] * result["cases"])]
        stop = standing(result, name)
        rows.append([name, score, f"{low:.1%} to {high:.1%}", f"{entry['cases']:,}", *costs, stop])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *figures, stop in rows:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), stop]).rstrip())
    return lines


def _dollars(amount: float) -> str:
    """With at least two digits that count."""
    places = max(2, 1 - math.floor(math.log10(amount))) if amount > 0 else 2
    return f"${amount:,.{places}f}"


def _notes(name: str, entry: Mapping[str, Any], at_least: float | None) -> Iterator[str]:
    if entry["unmatched"] and entry["cases"] and entry["stopped"] != "errors":
        globs = ", ".join(map(repr, entry["unmatched"]))
        yield f"{name} is no evidence: {globs} fitted no agent. A glob must fit a whole path in the workflow."
    troubles = []
    if entry["failed"]:
        troubles.append(f"{entry['failed']:,} failed and scored 0")
    if entry["unscored"]:
        troubles.append(f"{entry['unscored']:,} could not be scored")
    if troubles:
        error = " ".join(entry["error"].split())[:_LONGEST_ERROR]
        yield f"Of {name}'s cases, {' and '.join(troubles)}. The commonest error: {error}"
    if at_least is None:
        return
    if entry["cases"] and entry["cost"] is None:
        yield f"{name} uses a model with no known price, so it is ranked last. Give that model a price."
    if entry["stopped"] == "cases":
        yield f"These cases can't settle {name}. {_needed(entry)}"


def _needed(entry: Mapping[str, Any]) -> str:
    if entry["unscored"]:
        return "A resume runs its unscored ones again."
    if entry["needed"] is None:
        return "Its score is too near the bar to say how many would."
    unit = 10 ** max(len(str(entry["needed"])) - 2, 0)
    return f"About {math.ceil(entry['needed'] / unit) * unit:,} would, if its score holds."


def verdict(result: Mapping[str, Any]) -> Iterator[str]:
    if result["at_least"] is None:
        return
    best, likely, bar = result["best"], result["likely"], f"{result['at_least'] * 100:g}%"
    if best is None:
        yield f"No variant is proved to reach {bar}."
    if likely is not None and likely != best:
        yield f"Likely, but unproved: {likely} is the {_rank(result, likely)} whose score reaches {bar}."
    if best is not None:
        yield f"Best: {best} is the {_rank(result, best)} that is proved to reach {bar}."


def _rank(result: Mapping[str, Any], name: str) -> str:
    """Without prices, the order in which the variants were given decides."""
    if result["variants"][name]["cost"] is None:
        return "first"
    if any(entry["cases"] and entry["cost"] is None for entry in result["variants"].values()):
        return "cheapest with a known price"
    return "cheapest"

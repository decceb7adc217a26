"""An evaluation's report, and the cases that its variants got wrong. Both block."""

from __future__ import annotations

from subflows.core.counts import own_error
from subflows.core.errors import unknown
from subflows.evaluations.reports import remarks, standing, verdict
from subflows.store.reading.snapshots import RunSnapshot
from subflows.web.reports import Json

CASES = 50
"""On a page."""
_PREVIEW = 300


def evaluation(run: RunSnapshot) -> Json:
    """`variants` is empty until the run has given its report."""
    report = _report(run)
    if report is None:
        return {"variants": []}
    variants = [
        entry | {"name": name, "wrong": len(entry["wrong"]), "standing": standing(report, name)}
        for name, entry in report["variants"].items()
    ]
    return report | {"variants": variants, "remarks": list(remarks(report)), "verdict": list(verdict(report))}


def wrong_cases(run: RunSnapshot, variant: str, offset: int = 0, limit: int = CASES) -> list[Json]:
    """Each with the subflow in which its workflow ran."""
    variants = (_report(run) or {}).get("variants", {})
    if variant not in variants:
        raise unknown("variant", variant, variants)
    paths = variants[variant]["wrong"][offset : offset + limit]
    rows = {row.path: row for row in run.jobs_named(f"{path}/case" for path in paths)}
    cases = []
    for path in paths:
        case = {"path": path, "index": None, "output": None, "error": None}
        if (row := rows.get(f"{path}/case")) is not None:
            case.update(
                output=row.output and row.output[:_PREVIEW], error=row.error and own_error(row.error)[:_PREVIEW]
            )
            if row.position >= 0:  # or else it is an earlier attempt's
                case["index"] = row.position
        cases.append(case)
    return cases


def _report(run: RunSnapshot) -> Json | None:
    return run.result if run.definition.is_evaluation and run.status == "completed" else None

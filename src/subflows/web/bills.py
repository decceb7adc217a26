"""What a run cost, by its parts and by model, and how it differs from another run. Both block."""

from __future__ import annotations

from subflows.core.usage import usage_json
from subflows.exports.comparisons import Comparison
from subflows.exports.differences import shortened
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store
from subflows.web.reports import Json, brief, summary
from subflows.web.rows import described, map_row, maps_of, top_lines

_PARTS = 50
_PARTS_READ = 2000
_CHANGES = 100
_LINES = 400
_COMPARED = 50_000


def costs(run: RunSnapshot) -> Json:
    """`parts` are its dearest outermost subflows and maps."""
    lines = top_lines(run)
    if lines is None:
        parts = [map_row(run, each, -number) for number, each in enumerate(maps_of(run), 1)]
    else:
        outermost = [line for line in lines if line.parent is None and line.has_jobs]
        parts = described(run, outermost[:_PARTS_READ])
    parts.sort(key=lambda part: (-part["usage"]["cost"], -part["usage"]["input_tokens"]))
    models = run.summary.overview.models
    return {
        "parts": parts[:_PARTS],
        "models": [{"name": name, "usage": usage_json(tally.total())} for name, tally in models.items()],
    }


def comparison(store: Store, run: RunSnapshot, other: RunSnapshot) -> Json:
    """From `other` to `run`: how many jobs differ in each way, and those that matter most."""
    changes: list[Json] = []
    with Comparison(store, other, run, _COMPARED) as found:
        for each in found.jobs(limit=_CHANGES):
            before = None if each.before is None else brief(other, each.before)
            after = None if each.after is None else brief(run, each.after)
            parts = [{"part": part, "lines": shortened(lines, _LINES)} for part, lines in each.differences.items()]
            changes.append(
                {"path": each.path, "change": each.change, "before": before, "after": after, "differences": parts}
            )
    runs = {"before": summary(other), "after": summary(run)}
    return runs | {"counts": found.counts, "changes": changes, "whole": found.is_whole}

"""A stored run as a tree of a given height. What needs a look is shown first, and the rest is folded."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from subflows.cli.display import terminal
from subflows.core.bills import cost_text
from subflows.core.counts import MapCount
from subflows.store.reading.snapshots import RunSnapshot
from subflows.web.outline import Line, outline
from subflows.web.reports import Json, details
from subflows.web.rows import described, map_state

_BY_URGENCY = ("waiting", "failed", "running", "queued", "cancelled", "completed")
_FAILURES_FIRST = 5  # more would crowd out what is running
_LATEST = 5  # completed jobs, if there is room
_QUESTIONS = 3


class Tree:
    def __init__(self, stored: RunSnapshot) -> None:
        self.stored = stored
        self.run = details(stored)
        self.now = self.run["now"] if stored.live else stored.summary.ended_at or stored.updated_at

    def heading(self) -> str:
        run = self.run
        counts = self.stored.counts
        counted = _counted(run["jobs"]) if run["has_earlier_jobs"] else counts.text(_counted(counts.jobs))
        return f"{run['id']} {run['status']} | {terminal.one_line(run['name'], 60)} | {counted}"

    def draw(self, height: int) -> list[str]:
        """No line holds a control character."""
        run = self.run
        usage, limits = run["usage"], run["limits"]
        tokens, cost = f"{usage['input_tokens'] + usage['output_tokens']:,}", cost_text(self.stored.summary.usage)
        if not self.stored.summary.usage.cost_known:
            cost = f"cost {cost}"
        if limits.get("token_budget") is not None:
            tokens += f" of {limits['token_budget']:,}"
        if limits.get("cost_budget") is not None:
            cost += f" of ${limits['cost_budget']:.4f}"
        above = [self.heading(), f"{tokens} tokens | {cost} | {_duration(self.now - run['started_at'])}"]
        below = [f"error: {terminal.one_line(run['error'], 400)}"] if run["status"] == "failed" else []
        if self.stored.live:
            for question in run["questions"][:_QUESTIONS]:
                below.append(terminal.one_line(f"question {question['name']}: {question['text']}"))
        jobs = list(self._jobs(height - len(above) - len(below) - 1))
        if jobs:
            above.append("")
        return [*above, *jobs, *below][: max(height, 1)]

    def _jobs(self, room: int) -> Iterator[str]:
        lines = self._outline()
        chosen = _choose(lines, room)
        shown = [line for line in lines if line.position in chosen]
        rows = {row["index"]: row for row in described(self.stored, shown)}
        maps = {each.path: each for each in self.stored.counts.maps}
        folded: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
        children: defaultdict[int | None, list[Line]] = defaultdict(list)
        for line in lines:
            if line.position in rows:
                children[line.parent].append(line)
            else:
                folded[line.parent][line.status] += 1

        def branch(parent: int | None, depth: int) -> Iterator[str]:
            for line in children[parent]:
                job = rows[line.position]
                if line.path in maps:
                    note = _map_note(maps[line.path])
                elif job["status"] == "failed":
                    note = terminal.one_line(job["error"])
                elif folded[line.position] and not children[line.position]:
                    note = f"+ {_counted(folded[line.position])}"
                else:
                    note = ""
                yield self._line(job, depth, note)
                if children[line.position]:
                    yield from branch(line.position, depth + 1)
            if folded[parent]:
                yield f"{'':29}{'  ' * depth}+ {_counted(folded[parent])}"

        return branch(None, 0)

    def _outline(self) -> list[Line]:
        """A map is one line."""
        stored, maps = self.stored, self.stored.summary.overview.maps
        lines = outline(stored, stored.headings_outside_maps(), maps)
        for place, line in enumerate(lines):
            if line.kind == "map":
                state = map_state(stored, maps[-line.position - 1].items)
                lines[place] = line._replace(status="cancelled" if state == "interrupted" else state)
        return lines

    def _line(self, job: Json, depth: int, note: str) -> str:
        state = job["status"]
        if job.get("retrying"):
            state = "retrying"
        elif job.get("reused"):
            state = "reused"
        timed = job["started_at"] is not None and not job.get("reused")
        took = _duration((job["ended_at"] or self.now) - job["started_at"]) if timed else ""
        cost = f"${job['usage']['cost']:.4f}" if job["usage"]["cost"] else ""
        name = terminal.one_line(job["name"], 80)
        if job["has_jobs"]:
            name += "/"
        return f"{state:<9} {took:>8} {cost:>8}  {'  ' * depth}{name}  {note}".rstrip()


def _map_note(counted: MapCount) -> str:
    return terminal.joined(str(counted.items), next(iter(counted.errors.commonest()), None))


def _choose(lines: list[Line], room: int) -> set[int]:
    """The positions to show in so many lines, with one more for each subflow that shows only some of its jobs."""
    if len(lines) <= room:
        return {line.position for line in lines}
    parents = {line.position: line.parent for line in lines}
    ranked: list[tuple[int, int, int]] = []
    seen: Counter[str] = Counter()
    for line in lines:
        if line.status != "completed":
            seen[line.status] += 1
            late = line.status in ("waiting", "failed") and seen[line.status] > _FAILURES_FIRST
            ranks_as = "running" if late else line.status
            ranked.append((_BY_URGENCY.index(ranks_as), late, line.position))
    latest = [line.position for line in reversed(lines) if line.parent is None and line.status == "completed"]
    shown: set[int] = set()
    opened: set[int | None] = {None}
    for position in [*(position for _, _, position in sorted(ranked)[:room]), *latest[:_LATEST]]:
        chain = [position]
        while (parent := parents[chain[-1]]) is not None:
            chain.append(parent)
        if len(shown.union(chain)) + len(opened.union(chain[1:])) <= room:
            shown.update(chain)
            opened.update(chain[1:])
    return shown


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in _BY_URGENCY if counts.get(status))


def _duration(seconds: float) -> str:
    minutes, rest = divmod(max(seconds, 0), 60)
    if minutes < 60:
        return f"{minutes:.0f}m {int(rest):02}s" if minutes else f"{rest:.1f} s"
    return f"{minutes // 60:.0f}h {minutes % 60:02.0f}m"

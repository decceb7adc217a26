"""A run's progress on stderr: a reader of events like any other."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Mapping

import anyio

from subflows.cli.display import terminal
from subflows.cli.display.descriptions import error_lines, usage_text
from subflows.core.counts import Counts, is_passed_on, plural
from subflows.core.errors import SetupError
from subflows.core.events.readers import Event
from subflows.core.kinds import KINDS
from subflows.core.limits import Bottleneck
from subflows.core.records import JobView, WorkflowRecord, run_of
from subflows.core.results import cause_of
from subflows.core.values import as_text

_LINES_PER_STATUS = 100  # after this many jobs, only the totals are shown
_MARGINS = {"text": "|", "reasoning": "~"}
_BOTTLENECKS: dict[Bottleneck, str] = {
    "rate_limit": "the rate limit",
    "server": "the server",
    "open_files": "open files (ulimit -n)",
    "max_concurrency": "max_concurrency",
    "budget": "the budget",
    "confirm_cost": "confirm_cost",
    "window": "a map's window",
}


class Progress:
    def __init__(self, stream: bool = False) -> None:
        self.streams = Streams() if stream else None
        self.live = terminal.is_live()
        self.began = time.monotonic()
        self.counts: Counter[str] = Counter()  # of the lines of each sort
        self.errors: set[str] = set()
        self._forecast = ""
        self._forecast_due = 0.0
        self.setup_error: SetupError | None = None
        self.records: Mapping[str, WorkflowRecord] = {}

    def on_event(self, event: Event) -> None:
        if self.streams is not None:
            self.streams.on_event(event)
        if event.type == "job.retrying":
            self.counts["retries"] += 1
            if self.counts["retries"] <= _LINES_PER_STATUS:
                path, error = terminal.one_line(str(event.path)), terminal.one_line(str(event.data["error"]))
                how = f"on {event.data['model']}" if "model" in event.data else f"in {event.data['seconds']:.1f} s"
                terminal.say(f"retrying   {path} {how}: {error}")
        elif event.type == "attachment.cut":
            self.counts["cuts"] += 1
            if self.counts["cuts"] <= _LINES_PER_STATUS:
                terminal.say(
                    "cut        " + terminal.one_line(f"{event.path}: {event.data['name']}: {event.data['note']}", 400)
                )
        elif event.type == "log":
            prefix = f"{event.path}: " if event.path else ""
            terminal.say(prefix + event.data["message"])
        elif event.type == "emit":
            _show_emitted(event.data["name"], event.data["value"])
        elif event.type == "job.ended" and not is_passed_on(event.data["error"] or ""):
            self.counts[_ending(event)] += 1
            if self.counts[_ending(event)] <= _LINES_PER_STATUS:
                self.report(event)

    def report(self, event: Event) -> None:
        status, error = _ending(event), event.data["error"]
        job = run_of(self.records[event.run_id]).job_table.find(str(event.path))
        assert job is not None
        line = f"{status:<9}  {terminal.one_line(str(event.path))}"
        if job.reason and status in ("completed", "failed"):
            line += f" (ran again: {job.reason})"
        if status == "failed" and error not in self.errors:  # one bad key fails every job in the same words
            self.errors.add(error)
            line += f": {terminal.one_line(error, 400)}"
        if (setup_error := setup_error_of(job)) is None:
            terminal.say(line)
        elif KINDS[job.kind].calls_model:  # that is said once, at the end
            self.setup_error = self.setup_error or setup_error

    def summary(self, record: WorkflowRecord) -> str:
        run = run_of(record)
        spent = f"{usage_text(record.usage)} | {time.monotonic() - self.began:.1f} s"
        if record.ended_at is not None:
            parts = [run.counts.text(), spent, str(run.savings)]
        else:
            limit = record.limited_by and f"limited by {_BOTTLENECKS[record.limited_by]}"
            parts = [run.counts.text(), self._forecast_of(record), spent, limit or ""]
        return terminal.joined(f"{record.id} {record.status}", *parts)

    def _status_line(self, record: WorkflowRecord) -> str:
        """A terminal cuts off what does not fit, which must not be the forecast."""
        line = self.summary(record)
        if len(line) < shutil.get_terminal_size().columns or not run_of(record).counts.items.started:
            return line
        return line.removeprefix(f"{record.id} running | ")

    def _forecast_of(self, record: WorkflowRecord) -> str:
        if (began := time.monotonic()) >= self._forecast_due:  # making one reads every job in memory
            self._forecast = _forecast_text(record)
            self._forecast_due = began + max(0.5, 50 * (time.monotonic() - began))
        return self._forecast

    async def follow(self, record: WorkflowRecord) -> None:
        """Keep the totals on show until cancelled."""
        said = None
        interval = 0.1 if self.live else 10
        try:
            while True:
                await anyio.sleep(interval)
                if self.live:
                    terminal.status(self._status_line(record))
                elif not terminal.is_prompting() and not said == record.status == "paused":  # a pause may last days
                    said = record.status
                    terminal.say(self.summary(record))
        finally:
            terminal.status("")


def say_failures(counts: Counts) -> None:
    failed = {"item": counts.items.failed, "job": counts.failures - counts.items.failed}
    terminal.say(" and ".join(plural(count, noun) for noun, count in failed.items() if count) + " failed:")
    for line in error_lines(counts.errors, counts.failures):
        terminal.say(line)


def _show_emitted(name: str, value: object) -> None:
    """A VisualFlow names its events with a prefix, and wraps their text."""
    name = name.removeprefix("abstract.").removeprefix("abstractcode.")
    if isinstance(value, dict):
        value = value.get("text", value.get("value", value))
    if name == "status" and value not in (None, "", {}):
        terminal.say(f"status     {terminal.one_line(as_text(value), 400)}")
    elif name in ("message", "answer_user"):
        terminal.say(terminal.quoted(as_text(value)))


def _forecast_text(record: WorkflowRecord) -> str:
    forecast = record.forecast
    if forecast is None:
        return ""
    parts = []
    if forecast.cost_high:  # a model on this machine is free
        parts.append(f"forecast ${forecast.cost:,.2f} to ${forecast.cost_high:,.2f}")
    if forecast.seconds is not None and record.status == "running":
        left = max(forecast.seconds - (time.time() - (record.started_at or 0)), 0)
        parts.append(f"{left:.0f} s left" if left < 120 else f"{left / 60:.0f} min left")
    return ", ".join(parts)


def setup_error_of(job: JobView) -> SetupError | None:
    cause = None if job.result is None else cause_of(job.result)
    return cause if isinstance(cause, SetupError) else None


def _ending(event: Event) -> str:
    return "reused" if event.data.get("reused") else str(event.data["status"])


class Streams:
    """Shows whole lines, each under its agent's name, so that agents who write at once never mix within a line."""

    def __init__(self) -> None:
        self.unfinished: dict[tuple[str, str | None], tuple[str, str]] = {}
        """Each agent's last line so far, with its event type."""

    def on_event(self, event: Event) -> None:
        if event.type in _MARGINS:
            self._add(event)
        elif event.type in ("tool.started", "tool.ended", "provider.tool", "job.retrying", "job.ended"):
            self._finish(event)
            if event.type in ("tool.started", "provider.tool"):
                call = f"{event.data['tool']} {as_text(event.data['arguments'])}"
                _say(event, ">", terminal.one_line(call))
            elif event.type == "tool.ended":
                error = event.data["error"]
                outcome = f"failed: {error}" if error else "done"
                _say(event, "<", terminal.one_line(f"{event.data['tool']} {outcome}"))

    def _add(self, event: Event) -> None:
        job = (event.run_id, event.path)
        if event.data.get("reset"):
            self.unfinished.pop(job, None)
            _say(event, "!", "starts its reply again")
        elif job in self.unfinished and self.unfinished[job][0] != event.type:
            self._finish(event)
        text = self.unfinished.pop(job, ("", ""))[1] + event.data["text"]
        width = max(min(shutil.get_terminal_size().columns, 120) - len(_label(event)) - 4, 30)
        start = 0
        while (end := text.find("\n", start, start + width + 1)) >= 0 or len(text) - start > width:
            if end < 0:
                end = text.rfind(" ", start + 1, start + width + 1)
            gap = 1
            if end < 0:  # one word fills the line
                end, gap = start + width, 0
            _say(event, _MARGINS[event.type], text[start:end].removesuffix("\r"))
            start = end + gap
        if start < len(text):
            self.unfinished[job] = (event.type, text[start:])

    def _finish(self, event: Event) -> None:
        if last := self.unfinished.pop((event.run_id, event.path), None):
            _say(event, _MARGINS[last[0]], last[1])


def _label(event: Event) -> str:
    return terminal.one_line(str(event.path), 60)


def _say(event: Event, margin: str, line: str) -> None:
    terminal.say(f"{_label(event)} {margin} {line}")

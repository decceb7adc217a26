"""What agents write, as they write it."""

from __future__ import annotations

import shutil

from subflows.cli.display import terminal
from subflows.core.events.readers import Event
from subflows.core.values import as_text

_MARGINS = {"text": "|", "reasoning": "~"}


class Streams:
    """Shows whole lines, each under its agent's name, so that agents who write at once never mix within a line."""

    def __init__(self) -> None:
        self.unfinished: dict[tuple[str, str | None], tuple[str, str]] = {}
        """Each agent's last line so far, with its event type."""

    def on_event(self, event: Event) -> None:
        if event.type in _MARGINS:
            self._add(event)
        elif event.type in ("tool.started", "tool.ended", "job.retrying", "job.ended"):
            self._finish(event)
            if event.type == "tool.started":
                call = f"{event.data['tool']} {as_text(event.data['arguments'])}"
                _say(event, ">", terminal.one_line(call))
            elif event.type == "tool.ended":
                outcome = f"failed: {error}" if (error := event.data["error"]) else "done"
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
            end, gap = (start + width, 0) if end < 0 else (end, 1)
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

"""The kinds of job, and what each one is."""

from __future__ import annotations

from typing import Literal

JobKind = Literal["agent", "workflow", "step", "ask", "sleep", "tool", "apply"]

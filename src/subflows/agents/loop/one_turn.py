"""An agent that makes one request, and gives its tool calls back instead of running them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from subflows.agents.loop.agent import Agent
from subflows.core.details import AgentDetails
from subflows.core.rows import JobRow
from subflows.models.protocol import Message, Reply, ToolCall


class OneTurn(Agent):
    __slots__ = ()

    def _restore_turns(self, row: JobRow) -> None:
        """A stored turn's calls would be run, so only the place in a batch is kept."""
        self.claim = AgentDetails.of(row).claim if row.attempt else None

    def _take(self, reply: Reply, messages: list[Message]) -> tuple[str, Sequence[ToolCall]]:
        text, _ = super()._take(reply, messages)
        calls = [
            {"name": call["function"]["name"], "arguments": _read(call["function"]["arguments"]), "call_id": call["id"]}
            for call in messages[-1].get("tool_calls", ())
        ]
        return json.dumps({"content": text, "tool_calls": calls}, ensure_ascii=False), ()


def _read(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments

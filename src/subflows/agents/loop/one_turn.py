"""An agent that makes one request, and gives its tool calls back instead of running them."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from subflows.agents.loop.agent import Agent
from subflows.agents.loop.loop import AgentLoop
from subflows.agents.loop.turns import Turn
from subflows.core.details import AgentDetails
from subflows.core.rows import JobRow
from subflows.models.protocol import Reply


class _OneTurnLoop(AgentLoop):
    __slots__ = ()

    def _take(self, reply: Reply) -> Turn:
        turn = super()._take(reply)
        if turn.fault is not None:
            return turn
        calls = [
            {"name": call["function"]["name"], "arguments": _read(call["function"]["arguments"]), "call_id": call["id"]}
            for call in self._conversation.messages[-1].get("tool_calls", ())
        ]
        text = json.dumps({"content": turn.text, "tool_calls": calls}, ensure_ascii=False)
        return dataclasses.replace(turn, text=text, calls=())


class OneTurn(Agent):
    __slots__ = ()
    _loop_class = _OneTurnLoop

    def restore(self, row: JobRow) -> bool:
        """An unfinished row's calls would be run, so only its place in a batch is kept."""
        if row.status == "completed":
            return super().restore(row)
        if row.attempt and (claim := AgentDetails.of(row).claim) is not None:
            self._own_conversation().join_batch(claim)
        return False


def _read(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments

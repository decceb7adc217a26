"""An agent whose conversation or attachments are still being read from the store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from subflows.agents.loop.agent import Agent
from subflows.agents.questions import Form
from subflows.agents.settings import Settings
from subflows.agents.store_reads import NotReadYet
from subflows.core.jobs.states import Failure, JobState
from subflows.core.jobs.tree import Flow
from subflows.models.protocol import Message


class Inputs(NamedTuple):
    """The parts of an agent's request that may depend on the store."""

    settings: Settings
    history: Sequence[Message]
    attachments: Sequence[dict[str, Any]]


class LoadingAgent(Agent):
    __slots__ = ("_read_inputs",)

    def __init__(
        self,
        flow: Flow,
        name: str,
        prompt: str,
        schema: Form,
        placeholder: Settings,
        read_inputs: Callable[[], Inputs],
        timeout: float | None,
        key: str,
    ) -> None:
        super().__init__(flow, name, prompt, schema, placeholder, timeout=timeout, key=key)
        self.state = JobState.LOADING
        self._read_inputs: Callable[[], Inputs] | None = read_inputs

    def load(self) -> None:
        if self.ending is not None or self._read_inputs is None:
            return
        try:
            self.settings, self.history, self.attachments = self._read_inputs()
        except NotReadYet as pending:
            pending.read.add_done_callback(lambda _: self.run.tasks.from_thread(self.load))
        except Exception as error:
            self.fail(Failure.of(error))
        else:
            self._read_inputs = None
            self.loaded()

    def fingerprint(self) -> str:
        """One that ends before it is loaded must not overwrite the row of a real request."""
        return super().fingerprint() if self._read_inputs is None else "agent:unread"

"""Dry runs: a workflow's own code runs, and every answer is invented. No model, runner or step is called."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from subflows.agents.factory import JobFactory, compiled
from subflows.agents.questions import Ask, Form, check_answer
from subflows.agents.registry import Registry
from subflows.agents.settings import Settings
from subflows.core.flows import Flow
from subflows.core.jobs import Job
from subflows.core.steps import Step
from subflows.core.tasks import Tasks
from subflows.core.waits import Timer
from subflows.models.client import ModelClient
from subflows.models.protocol import Model, Request
from subflows.schemas.compiler import compile_schema
from subflows.schemas.invent import invent


class DryRunFactory(JobFactory):
    """Checks each call against a real session's registry, and makes a job that invents its result."""

    invents_answers = True

    def __init__(self, registry: Registry, inventor: Model) -> None:
        super().__init__(registry)
        self.client = ModelClient(inventor)
        self._inventor = inventor
        self._default = self.final_settings(registry.default)

    async def open(self, tasks: Tasks, stack: AsyncExitStack) -> None:
        """The real session has connected the registry's tool sources."""
        self.client.open(tasks)

    def final_settings(self, settings: Settings) -> Settings:
        stand_in = self.client.names.default
        return dataclasses.replace(
            settings,
            client=self.client,
            model=stand_in,
            runner=None,
            runner_endpoint=None,
            compact=False,
            validate=None,
        )

    def make_step(self, flow: Flow, name: str, function: Callable[..., Any], args: tuple[Any, ...], key: Any) -> Job:
        return _InventedStep(flow, name, function, args, key)

    def make_timer(self, flow: Flow, name: str, seconds: float | None, until: datetime.datetime | None) -> Job:
        return _InstantTimer(flow, name, seconds, until)

    def make_question(self, flow: Flow, name: str, question: str, output_schema: Any) -> Job:
        return _InventedAnswer(flow, name, question, compiled(output_schema), self._inventor)


class _InventedStep(Step):
    async def compute(self, returns: Any) -> Any:
        if returns is Any or returns is type(None):
            return None
        schema = compile_schema(returns)
        return schema.validate(json.dumps(invent(schema.json_schema))).value


class _InstantTimer(Timer):
    def seconds_left(self) -> float:
        return 0


class _InventedAnswer(Ask):
    def __init__(self, flow: Flow, name: str, text: str, schema: Form, inventor: Model) -> None:
        super().__init__(flow, name, text, schema)
        self._inventor = inventor

    def launch(self) -> None:
        self.start()

    async def work(self) -> Any:
        schema = {"type": "string"} if self.schema is None else self.schema.json_schema
        reply = await self._inventor.complete(Request(self.name, self.path, "", [], output_schema=schema))
        answer = await check_answer(self.path, self.schema, reply.text)
        self.shown = answer.json
        return answer.value

    def on_task_done(self) -> None:
        self.settle()

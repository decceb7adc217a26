"""What each type of node does, and how often it is tried."""

from __future__ import annotations

import datetime
import inspect
import itertools
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from subflows_sandbox.shared.graphs.scopes import BadCode

from subflows.agents.registry import Registry
from subflows.core import values
from subflows.core.context import Context
from subflows.core.errors import GraphError, JobError, LimitError, UsageError
from subflows.core.flows import arguments_for, input_type
from subflows.core.handles import Handle
from subflows.core.jobs import Failure
from subflows.core.journal import JobRow
from subflows.core.limits import Limits
from subflows.graphs import definition
from subflows.graphs.definition import Node, Retry
from subflows.graphs.interpreter import Interpreter, Scope
from subflows.graphs.offers import Grants, profile_for, tools_of
from subflows.graphs.state import HIDDEN
from subflows.graphs.task_groups import Crew, result_of, run_crew
from subflows.schemas.answers import OutputError
from subflows.schemas.compiler import Invalid, RemoteSchema
from subflows.scripts import Script
from subflows.scripts.values import as_json

RESULT = HIDDEN
"""The state's key for the run's result. That of an agent's conversation has the node's id after it."""


class Patcher(Protocol):
    """One job's means to change the graph."""

    briefing: str
    tool: Any

    async def restore(self, messages: list[Any]) -> None: ...


@dataclass
class Attempt:
    ctx: Context
    node: Node
    scope: Scope
    name: str
    """Of its job."""
    final: bool
    """If it fails, so does the run."""
    sources: list[str]
    writes: dict[str, Any] = field(default_factory=dict)
    field: str = ""
    """What is being worked out, for an error."""


def job_names(id: str) -> Iterator[str]:
    return itertools.chain([id], (f"{id}#{number}" for number in itertools.count(2)))


class Nodes:
    """Runs the nodes of one run of a graph. A node's failure is a `JobError` or a `GraphError`."""

    def __init__(
        self,
        origin: str,
        grants: Grants,
        registry: Registry,
        interpreter: Interpreter,
        patcher: Callable[[Attempt], Patcher],
    ) -> None:
        self._origin = origin
        self._grants = grants
        self._registry = registry
        self._interpreter = interpreter
        self._patcher = patcher
        self.steps = self.subflows = 0
        self.max_steps: int | None = None
        """Of attempts and items, once a model has a hand in the graph. Many start no job that a limit would count."""
        self.max_subflows: int | None = None

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.max_steps is not None and self.steps > self.max_steps:
            raise LimitError(f"the graph ran more than {self.max_steps:,} nodes; the host sets max_script_jobs.")

    async def perform(
        self,
        ctx: Context,
        node: Node,
        scope: Scope,
        names: Iterator[str],
        retry: Retry,
        final: bool,
        sources: list[str],
    ) -> tuple[Attempt, Any]:
        """The attempt that succeeded and its output, or the last one and its error."""
        for number in itertools.count(1):
            last = number >= retry.max_attempts
            attempt = Attempt(ctx, node, scope, next(names), final and last, sources)
            self.step()
            try:
                output = await getattr(self, f"_{node.type}")(attempt, node.config)
                if node.transform is not None:
                    attempt.field = "transform"
                    kept = scope.plus(output=output, attempt=number)
                    output = await self._interpreter.evaluate("expression", node.transform, kept)
                return attempt, output
            except JobError as error:
                failure: Exception = error
            except (BadCode, UsageError) as error:
                place = ", ".join(filter(None, (f"node {node.id!r}", attempt.field)))
                failure = GraphError(f"{self._origin}: {place}: {error}")
            if last:
                break
            if retry.backoff:
                await result_of(ctx.sleep(f"{attempt.name}#backoff", retry.backoff))
        return attempt, failure

    async def _evaluate(self, attempt: Attempt, field: str, kind: str, source: str | None) -> Any:
        if source is None:
            return None
        attempt.field = f"config.{field}"
        value = await self._interpreter.evaluate(kind, source, attempt.scope)
        attempt.field = ""
        return value

    async def _job(self, attempt: Attempt, start: Callable[[], Handle[Any]], patcher: Patcher | None = None) -> Any:
        earlier = _earlier_failure(attempt)
        handle = start()
        job = handle._job
        messages = getattr(job, "messages", None)
        # The core runs a failed job again. But the graph has already moved on from this failure, to a retry, a question
        # or another branch, and would have to repeat all that followed if the job now went otherwise.
        if earlier and job.run.replay and earlier.fingerprint == job.fingerprint() and not job.run.replay.forces(job):
            job.reason = None
            job.fail(Failure(earlier.error_kind or "exception", earlier.error or ""))
            messages = earlier.messages
        if patcher is not None:
            stored = getattr(job, "stored", None)  # an output that another process is still validating
            await patcher.restore(
                list((stored.messages if stored else messages) or ())[len(getattr(job, "history", ())) :]
            )
        result = await result_of(handle)
        if result.id is not None and result.ok:
            attempt.writes[HIDDEN + attempt.node.id] = result.id
        return as_json(result.unwrap())

    async def _agent(self, attempt: Attempt, config: definition.Agent) -> Any:
        prompt = await self._evaluate(attempt, "prompt", "template", config.prompt)
        options = {name: getattr(config, name) for name in ("model", "reasoning", "tools", "timeout")}
        options["profile"] = profile_for(config, self._registry)
        for name in ("system", "resume", "key"):
            options[name] = await self._evaluate(attempt, name, "template", getattr(config, name))
        options["attachments"] = await self._evaluate(attempt, "attachments", "expression", config.attachments)
        if resume := options["resume"]:
            # A node that has not run yet has no conversation, so one in a loop can name itself.
            found = attempt.scope.read([HIDDEN + resume]).get(HIDDEN + resume)
            options["resume"] = found or (None if resume == attempt.node.id else resume)
        patcher = self._patcher(attempt) if config.can_patch else None
        if patcher is not None:
            prompt += patcher.briefing
            options["tools"] = [*tools_of(attempt.node, self._registry), patcher.tool]
        given: Any = {name: value for name, value in options.items() if value is not None}
        schema = self._interpreter.schema(config.output_schema)

        async def agent(ctx: Context) -> Any:
            inner = replace(attempt, ctx=ctx)
            return await self._job(inner, lambda: ctx.agent(attempt.name, prompt, schema, **given), patcher)

        if config.max_turns is None:
            return await agent(attempt.ctx)
        return await self._subflow(attempt, _active(agent), Limits(max_turns=config.max_turns), counted=False)

    async def _ask(self, attempt: Attempt, config: definition.Ask) -> Any:
        question = await self._evaluate(attempt, "prompt", "template", config.prompt)
        schema = self._interpreter.schema(config.output_schema)
        return await self._job(attempt, lambda: attempt.ctx.ask(attempt.name, question, schema))

    async def _switch(self, attempt: Attempt, config: definition.Switch) -> str:
        for index, case in enumerate(config.cases):
            attempt.field = f"config.cases[{index}].expression"
            if await self._interpreter.holds(case.expression, attempt.scope):
                return case.name
        return "else"

    async def _set(self, attempt: Attempt, config: definition.Set) -> dict[str, Any]:
        attempt.scope = replace(attempt.scope, written=attempt.writes)
        for key, source in config.pairs():
            attempt.writes[key] = await self._evaluate(attempt, f"values.{key}", "expression", source)
        return dict(attempt.writes)

    async def _input(self, attempt: Attempt, config: definition.Call, annotation: Any) -> Any:
        """A copy, since the code that gets it may change it."""
        if config.input is None:
            value = attempt.scope.read(["input"])["input"]
        else:
            value = await self._evaluate(attempt, "input", "expression", config.input)
        try:
            return values.decode(json.dumps(value), annotation)
        except ValueError as error:
            raise UsageError(f"the input does not fit {config.name!r}: {values.explain(error)}.") from None

    async def _function(self, attempt: Attempt, config: definition.Call) -> Any:
        function = self._grants.functions[config.name]
        try:
            types = [values.annotation_of(function, name) for name in inspect.signature(function).parameters][:1]
        except ValueError:  # a builtin
            types = [Any]
        arguments = [await self._input(attempt, config, annotation) for annotation in types]
        return await self._job(attempt, lambda: attempt.ctx.step(attempt.name, function, *arguments, key=config.name))

    async def _workflow(self, attempt: Attempt, config: definition.Call) -> Any:
        workflow = self._registry.saved.find(config.name)
        takes_input = config.input is not None or len(inspect.signature(workflow).parameters) > 1
        input = await self._input(attempt, config, input_type(workflow)) if takes_input else None
        arguments_for(workflow, input)
        return await self._subflow(attempt, workflow, input=input)

    async def _script(self, attempt: Attempt, config: definition.Script) -> Any:
        schema = self._interpreter.schema(config.output_schema)

        async def script(ctx: Context) -> Any:
            state = {**attempt.scope.read(), **attempt.scope.local}
            output = await Script(config.source, attempt.node.id)(ctx, state)
            try:
                if isinstance(schema, RemoteSchema):
                    await schema.read(json.dumps(output))
                elif schema is not None:
                    schema.validate(json.dumps(output))
            except (Invalid, OutputError) as error:
                raise Failure("output", f"the script's result does not fit output_schema: {error}") from None
            return output

        return await self._subflow(attempt, script, Limits(timeout=config.timeout))

    async def _subflow(
        self,
        attempt: Attempt,
        workflow: Callable[..., Awaitable[Any]],
        limits: Limits | None = None,
        input: Any = None,
        counted: bool = True,
    ) -> Any:
        self.subflows += counted  # each may take a process
        if self.max_subflows is not None and self.subflows > self.max_subflows:
            raise LimitError(
                f"a graph can start {self.max_subflows} scripts and workflows; the host sets max_script_jobs."
            )
        return await self._job(attempt, lambda: attempt.ctx.workflow(attempt.name, workflow, input, limits=limits))

    async def _http(self, attempt: Attempt, config: definition.Http) -> Any:
        async def fill(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: await fill(item) for key, item in value.items()}
            if isinstance(value, list):
                return [await fill(item) for item in value]
            return await self._evaluate(attempt, "json", "template", value) if isinstance(value, str) else value

        url = "".join([await self._evaluate(attempt, *code[:3]) for code in config.url_parts()]).strip()
        headers = {
            name: await self._evaluate(attempt, f"headers.{name}", "template", source)
            for name, source in config.headers.items()
        }
        if isinstance(config.body, str):
            body = await self._evaluate(attempt, "json", "expression", config.body)
        else:
            body = await fill(config.body)
        request = (config.method, url, headers, body, config.timeout)
        return await self._job(attempt, lambda: attempt.ctx.step(attempt.name, self._grants.hosts.fetch, *request))

    async def _map(self, attempt: Attempt, config: definition.Map) -> Any:
        items = await self._evaluate(attempt, "over", "expression", config.over)
        if not isinstance(items, list):
            attempt.field = "config.over"
            raise BadCode(f"it must give a list; got {json.dumps(items)[:50]}.")
        self.step(len(items))
        node = config.node
        if node.id == definition.UNNAMED:
            node = node.model_copy(update={"id": attempt.node.id})
        outputs = [None] * len(items)

        async def one(ctx: Context, index: int) -> None:
            scope, names = attempt.scope.plus(item=items[index], index=index), job_names(f"{node.id}-{index}")
            final = node.failure != "continue"
            self.steps -= 1  # counted above
            _, output = await self.perform(ctx, node, scope, names, node.retry or Retry(), final, [])
            if not isinstance(output, Exception):
                outputs[index] = output
            elif final:
                raise output

        async def each(ctx: Context) -> list[Any]:
            def begin(crew: Crew) -> None:
                for index in range(len(items)):
                    crew.start(one, ctx, index)

            await run_crew(ctx, begin)
            return outputs

        return await self._subflow(attempt, each, counted=False)

    async def _sleep(self, attempt: Attempt, config: definition.Sleep) -> Any:
        seconds: Any = config.seconds
        if isinstance(seconds, str):
            seconds = await self._evaluate(attempt, "seconds", "expression", seconds)
        text = await self._evaluate(attempt, "until", "template", config.until)
        try:
            until = None if text is None else datetime.datetime.fromisoformat(text.strip())
        except ValueError:
            raise UsageError(f"`until` takes a time such as 2030-01-31T09:00:00Z; got {text[:50]!r}.") from None
        return await self._job(attempt, lambda: attempt.ctx.sleep(attempt.name, seconds, until=until))

    async def _join(self, attempt: Attempt, config: definition.Config) -> list[str]:
        return attempt.sources

    async def _note(self, attempt: Attempt, config: definition.Config) -> None:
        return None

    _start = _note

    async def _end(self, attempt: Attempt, config: definition.End) -> Any:
        if (output := await self._evaluate(attempt, "output", "template", config.output)) is not None:
            attempt.writes[RESULT] = output
        return output


def _active(function: Callable[[Context], Awaitable[Any]]) -> Callable[[Context], Awaitable[Any]]:
    """A function that calls `result_of`, as a workflow."""

    async def workflow(ctx: Context) -> Any:
        ctx._flow.run.activity.add(1)
        try:
            return await function(ctx)
        finally:
            ctx._flow.run.activity.add(-1)

    return workflow


def _earlier_failure(attempt: Attempt) -> JobRow | None:
    """The job's row, if an earlier drive of this run saw it fail and went on. A raised budget deserves another try."""
    flow = attempt.ctx._flow
    rows: Mapping[str, list[JobRow]] = flow.run.replay.rows if flow.run.replay and not attempt.final else {}
    row = max(rows.get(flow.prefix + attempt.name, ()), key=lambda row: row.attempt, default=None)
    return row if row and row.attempt and row.status == "failed" and row.error_kind != "budget" else None

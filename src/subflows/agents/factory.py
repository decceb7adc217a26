"""Checks the calls of `ctx` against what the session offers, and makes their jobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

from subflows.agents.bottlenecks import bottleneck_of
from subflows.agents.conversation.assignments import Assignment
from subflows.agents.costs.forecasts import forecast_of
from subflows.agents.guides import guided
from subflows.agents.loop.agent import Agent
from subflows.agents.loop.continuing import find_conversation
from subflows.agents.loop.loading import LoadingAgent
from subflows.agents.overrides import InForce
from subflows.agents.profiles.options import checked_history, checked_sampling
from subflows.agents.questions import Ask, Form
from subflows.agents.registry import Registry
from subflows.agents.settings import RecentSettings, Settings
from subflows.agents.store_reads import NotReadYet, StoreReads
from subflows.agents.tool_calls.jobs import Apply, ToolJob
from subflows.core.bills import Forecast
from subflows.core.context import AgentOptions
from subflows.core.errors import UsageError, unknown
from subflows.core.fingerprints import digest_value
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.tree import Flow, Job, Run
from subflows.core.limits import Bottleneck, Limits, check_flag, check_number, check_on_limit
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.state import SessionState
from subflows.models.protocol import Message
from subflows.schemas.compiler import RemoteSchema, compile_schema
from subflows.tools.functions import ONLY_FOR_AGENTS, BuiltIn, SearchTool, Tool
from subflows.tools.worktrees.flows import WorktreeFlow

_OPTIONS = AgentOptions.__optional_keys__


class JobFactory:
    invent: Callable[[Any], Any] | None = None
    _tool_job = ToolJob
    _apply_job = Apply

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.client = registry.client

    async def open(self, tasks: Tasks, stack: AsyncExitStack) -> None:
        self.client.open(tasks)
        await self.registry.connect(stack)
        await self.registry.look_up_prices()

    def bottleneck(self, run: Run) -> Bottleneck | None:
        return bottleneck_of(run)

    def forecast(self, run: Run) -> Forecast | None:
        return forecast_of(run)

    def make_tool(self, flow: Flow, name: str, tool: object, arguments: object, key: Any, timeout: float | None) -> Job:
        check_number("timeout", timeout)
        if isinstance(found := self.registry.tool(tool), SearchTool):
            raise UsageError(ONLY_FOR_AGENTS)
        return self._tool_job(flow, name, self.registry, found, arguments, key, timeout)

    def make_apply(self, flow: Flow, name: str, diff: object) -> Job:
        return self._apply_job(flow, name, self.registry, diff)

    def make_worktree(
        self, flow: Flow, name: str, workflow: Workflow, input: Any, limits: Limits, untrusted: bool
    ) -> Flow:
        return WorktreeFlow(flow, name, workflow, input, limits, untrusted, self.registry.require_workspace())

    def make_question(self, flow: Flow, name: str, question: str, output_schema: Any) -> Job:
        return Ask(flow, name, question, compiled(output_schema))

    def make_agent(self, flow: Flow, name: str, prompt: str, output_schema: Any, options: AgentOptions) -> Job:
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt of job {name!r} must be a string; got {type(prompt).__name__}.")
        schema = None if output_schema is None else compiled(output_schema)
        options = flow.run.local(InForce).applied(flow, name, options)
        if not options:
            return Agent(flow, name, Assignment(prompt, schema, self.final_settings(self.registry.default)))

        for option in options.keys() - _OPTIONS:
            raise unknown("agent option", option, sorted(_OPTIONS))
        check_number("timeout", timeout := options.get("timeout"))
        try:
            key = digest_value(options.get("key"))
        except ValueError as error:
            raise UsageError(f"the key of job {name!r} can't be written as JSON ({error}).") from None
        placeholder = Assignment(prompt, schema, self.final_settings(self.registry.default), timeout=timeout, key=key)
        read = self._assignment_reader(flow, options, placeholder)
        try:
            return Agent(flow, name, read())
        except NotReadYet:
            return LoadingAgent(flow, name, placeholder, read)

    def _assignment_reader(self, flow: Flow, options: AgentOptions, bare: Assignment) -> Callable[[], Assignment]:
        """Check all that needs no store. The function returned does the rest, and may be called again."""
        registry = self.registry
        profile = None if options.get("profile") is None else registry.profile_settings(options.get("profile"))
        changes = registry.changes(
            options.get("system"), options.get("model"), options.get("reasoning"), options.get("tools")
        )
        changes |= _own_settings(options, profile)
        if flow.run.replay is not None and flow.run.replay.reuse == "latest" and options.get("key") is None:
            _check_once(changes.get("tools", profile.tools if profile else {}))
        given_history = () if options.get("history") is None else checked_history(options["history"])
        if given_history and options.get("resume") is not None:
            raise UsageError("give `history` or `resume`, not both: each is the conversation so far.")
        reads = StoreReads(flow.run)
        attached: list[object] = []
        if options.get("attachments") is not None:
            from subflows.agents.attachments import attachments

            attached = attachments.listed(options["attachments"])

        def read() -> Assignment:
            settings = profile or registry.default
            history: Sequence[Message] = given_history
            if (resume := options.get("resume")) is not None:
                try:
                    conversation = find_conversation(flow, resume, reads)
                except NotReadYet:
                    if attached:  # files are attached as they are at the call
                        attachments.gather(flow, attached, reads)
                    raise
                history = conversation.history
                if profile is None:
                    settings = conversation.settings(flow, registry, keeps_model="model" not in changes)
            if changes:
                settings = flow.run.local(RecentSettings).changed(settings, changes)
            references = attachments.gather(flow, attached, reads) if attached else ()
            if settings.guidance is not None or registry.project is not None:
                settings = guided(flow.run, settings, registry.project)
            settings = self.final_settings(settings)
            return Assignment(bare.prompt, bare.schema, settings, history, references, bare.timeout, bare.key)

        return read

    def final_settings(self, settings: Settings) -> Settings:
        """A dry run swaps the model here."""
        return settings


def _check_once(tools: Mapping[str, Tool]) -> None:
    """With `reuse=id`, the user has named the run whose results are to stand."""
    own = (tool for tool in tools.values() if not tool.works_on_files and not isinstance(tool, BuiltIn))
    if unsaid := [tool.name for tool in own if tool.once is None]:
        raise UsageError(
            f'this run has reuse="latest", so the tool {unsaid[0]!r} must say whether an earlier run\'s result may '
            f"stand. The host gives subflows.tool({unsaid[0]}, once=True) if so (an effect, a snapshot, costly work), "
            "or once=False to call it in each new run (it reads data that can change). "
            "MCPTools and WebSearch take once= too."
        )


def _own_settings(options: AgentOptions, profile: Settings | None) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if (sampling := options.get("sampling")) is not None:
        inherited = (profile and profile.sampling) or {}
        changes["sampling"] = {**inherited, **checked_sampling(sampling)} or None
    if (max_turns := options.get("max_turns")) is not None:
        check_number("max_turns", max_turns, whole=True)
        changes["max_turns"] = max_turns
    if (validate := options.get("validate")) is not None:
        if not callable(validate):
            raise UsageError(f"validate must be a function that takes the output; got {type(validate).__name__}.")
        changes["validate"] = validate
    if (allow_cuts := options.get("allow_cuts")) is not None:
        check_flag("allow_cuts", allow_cuts)
        changes["allow_cuts"] = allow_cuts
    if (on_limit := options.get("on_limit")) is not None:
        check_on_limit(on_limit, has_runner=profile is not None and profile.runner is not None)
        changes["on_limit"] = on_limit
    return changes


def factory_of(session: SessionState) -> JobFactory:
    factory = session.services.factory
    assert isinstance(factory, JobFactory)
    return factory


def compiled(schema: Any) -> Form:
    return schema if schema is None or isinstance(schema, RemoteSchema) else compile_schema(schema)

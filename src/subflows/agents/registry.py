"""A session's models, profiles and tools, and how a call to `ctx.agent` picks among them."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, Protocol

from subflows.agents import conversations
from subflows.agents.loop import Agent
from subflows.agents.profiles import Profile
from subflows.agents.questions import Ask, Form
from subflows.agents.settings import Settings
from subflows.core.context import AgentOptions
from subflows.core.errors import UsageError, unknown
from subflows.core.fingerprints import digest_value
from subflows.core.flows import Flow, Workflow
from subflows.core.jobs import Job
from subflows.core.journal import JobRow
from subflows.core.limits import check_number
from subflows.core.runs import Run
from subflows.core.session_state import Tracer
from subflows.models.endpoints import Endpoints
from subflows.models.names import Models
from subflows.models.protocol import Message, Model, Resources
from subflows.schemas.compiler import RemoteSchema, compile_schema
from subflows.tools.functions import BuiltIn, Tool

_OPTIONS = AgentOptions.__optional_keys__


class SavedWorkflows(Protocol):
    """The session's saved workflows."""

    def find(self, name: str) -> Workflow:
        """Raises `UsageError` for a name that fits none, or several."""

    def describe(self) -> dict[str, str]:
        """Each one's name, and a line on what it does."""


class Registry:
    def __init__(
        self,
        model: str | Model | None,
        profiles: Iterable[Profile],
        tools: Iterable[Callable[..., Any]],
        saved: SavedWorkflows,
        traces: Tracer | None = None,
    ) -> None:
        self.saved = saved
        self.traces = traces
        self.invent: Callable[[Any], Any] | None = None
        self.recall: Callable[[str | None, str, str], JobRow | None] | None = None
        """Finds a job in the store by owner, run and path."""
        self.recall_blob: Callable[[str | None, str], bytes | None] | None = None
        self.work_home: Path | None = None
        self.models = Models(model)
        self.resources = Resources()
        self.model_names = {getattr(self.models.default, "name", None)} - {None}
        """The models that the host has named, which are all that a script may."""
        self.default = Settings(
            self.models.default, None, None, None, {}, (), None, self.resources, Endpoints(self.models)
        )
        self.profiles: dict[str, Profile] = {}
        for profile in [profiles] if isinstance(profiles, Profile) else profiles:
            if not isinstance(profile, Profile):
                raise UsageError(f"profiles must be a list of subflows.Profile; it holds {profile!r}.")
            if profile.name in self.profiles:
                raise UsageError(f"duplicate profile name {profile.name!r}. Rename one of them.")
            self.profiles[profile.name] = profile
        self.settings: dict[str, Settings] = {}
        self.tools: dict[str, Tool] = {}
        given: list[Any] = [tools] if callable(tools) or _is_source(tools) else list(tools)
        self.sources = [each for each in given if _is_source(each)]
        self._add_tools(each for each in given if not _is_source(each))
        if not self.sources:
            self._settle_profiles()

    async def connect(self, stack: AsyncExitStack) -> None:
        """Open the tool sources, whose tools the profiles may name."""
        if self.sources:
            for source in self.sources:
                self._add_tools(await stack.enter_async_context(source.connect()))
            self._settle_profiles()

    def _add_tools(self, functions: Iterable[Callable[..., Any]]) -> None:
        for tool in map(Tool, functions):
            if self.tools.setdefault(tool.name, tool).function != tool.function:
                raise UsageError(f"duplicate tool name {tool.name!r}. Rename one of them.")

    def _settle_profiles(self) -> None:
        for name, profile in self.profiles.items():
            base = dataclasses.replace(self.default, runner=profile.runner, profile=name, compact=profile.compact)
            self.settings[name] = self._apply(base, profile.system, profile.model, profile.reasoning, profile.tools)
            self.model_names |= {self.settings[name].model_name} - {None}

    def rehearsal(self, stand_in: Model, invent: Callable[[Any], Any]) -> Registry:
        """The same offer for a dry run, in which no model, runner or step is called."""
        dry = copy.copy(self)
        dry.invent, dry.sources, dry.traces, dry.work_home = invent, [], None, None
        dry.resources = Resources()
        dry.models = Models(stand_in, only=True)
        changes: dict[str, Any] = {
            "model": stand_in, "runner": None, "resources": dry.resources, "endpoints": Endpoints(dry.models),
            "compact": False,
        }  # fmt: skip
        dry.default = dataclasses.replace(self.default, **changes)
        dry.settings = {name: dataclasses.replace(each, **changes) for name, each in self.settings.items()}
        return dry

    def content(self, run: Run, sha256: str) -> bytes | None:
        held = (each.blobs.get(sha256) for each in itertools.chain([run], run.session.runs.values()))
        found = next((content for content in held if content is not None), None)
        return self.recall_blob(run.session.owner, sha256) if found is None and self.recall_blob else found

    def make_agent(self, flow: Flow, name: str, prompt: str, output_schema: Any, options: AgentOptions) -> Agent:
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt of job {name!r} must be a string; got {type(prompt).__name__}.")
        schema = _compile(output_schema)
        if not options:
            return Agent(flow, name, prompt, schema, self.default)

        for option in options.keys() - _OPTIONS:
            raise unknown("agent option", option, sorted(_OPTIONS))
        check_number("timeout", options.get("timeout"))
        settings = self.default
        history: Sequence[Message] = ()
        if (resume := options.get("resume")) is not None:
            job, earlier = self._conversation(flow, resume)
            history = conversations.continued(earlier.messages or ())
            if isinstance(job, Agent):
                settings = dataclasses.replace(job.settings, tools={}, definitions=())
            else:
                settings = self._apply(settings, earlier.system, earlier.model, earlier.reasoning, None)
        if (profile := options.get("profile")) is not None:
            if not isinstance(profile, str) or profile not in self.settings:
                raise unknown("profile", profile, self.settings, "Give some to Session(profiles=...).")
            settings = self.settings[profile]
        settings = self._apply(
            settings, options.get("system"), options.get("model"), options.get("reasoning"), options.get("tools")
        )
        try:
            key = digest_value(options.get("key"))
        except ValueError as error:
            raise UsageError(f"the key of job {name!r} can't be written as JSON ({error}).") from None
        attachments: Sequence[dict[str, Any]] = ()
        if options.get("attachments") is not None:
            from subflows.agents.attachments import gather

            attachments = gather(flow, options["attachments"])
        return Agent(flow, name, prompt, schema, settings, history, options.get("timeout"), key, attachments)

    def make_question(self, flow: Flow, name: str, question: str, output_schema: Any) -> Ask:
        return Ask(flow, name, question, _compile(output_schema), self.default.model if self.invent else None)

    def _conversation(self, flow: Flow, id: str) -> tuple[Job | None, JobRow]:
        session = flow.run.session
        run_id, _, path = id.partition(":") if isinstance(id, str) else ("", "", "")
        job = session.runs[run_id].jobs.get(path) if run_id in session.runs else None
        row = None if job is None else job.row(0)
        # Another session may have resumed a run that ended here. A script sees only its own session's runs.
        outdated = job is None or (job.status != "completed" and job.run.done.is_set())
        if outdated and self.recall is not None and not any(each.confined for each in flow.lineage()):
            stored = self.recall(session.owner, run_id, path)
            if row is None or (stored is not None and stored.status == "completed"):
                job, row = None, stored
        if row is None or row.kind != "agent" or row.is_runner:
            raise UsageError(f"unknown conversation {id!r}. `resume` takes the `id` of one of your agents' results.")
        settled = row.status not in ("queued", "running")
        if not settled or conversations.last_text(row.messages or ()) is None:
            why = "its model never answered" if settled else "it has not settled"
            raise UsageError(f"job {row.path!r} is not resumable: {why}. Check `result.resumable` first.")
        return job, row

    def _apply(
        self,
        base: Settings,
        system: str | None,
        model: str | Model | None,
        reasoning: str | None,
        tools: Iterable[str | Callable[..., Any]] | None,
    ) -> Settings:
        changes: dict[str, Any] = {}
        for name, text in (("system", system), ("reasoning", reasoning)):
            if text is not None:
                if not isinstance(text, str):
                    raise UsageError(f"{name} must be a string; got {type(text).__name__}.")
                changes[name] = text
        if model is not None:
            changes["model"], changes["model_name"] = self.models.resolve(model)
        if tools is not None:
            picked = [self._tool(tool) for tool in ([tools] if isinstance(tools, str) or callable(tools) else tools)]
            changes["tools"] = {tool.name: tool for tool in picked}
            changes["definitions"] = [tool.definition for tool in changes["tools"].values()]
        return dataclasses.replace(base, **changes) if changes else base

    def _tool(self, wanted: object) -> Tool:
        if isinstance(wanted, BuiltIn):
            return wanted
        if isinstance(wanted, str) and wanted in self.tools:
            return self.tools[wanted]
        for tool in self.tools.values():
            if wanted is not None and wanted in (tool.function, getattr(tool.function, "__wrapped__", None)):
                return tool
        raise unknown("tool", getattr(wanted, "__qualname__", wanted), self.tools, "Give some to Session(tools=...).")


def _compile(schema: Any) -> Form:
    return schema if schema is None or isinstance(schema, RemoteSchema) else compile_schema(schema)


def _is_source(tools: object) -> bool:
    return not callable(tools) and callable(getattr(tools, "connect", None))

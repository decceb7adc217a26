"""Orchestrate LLM subagents from plain async functions.

These names and `subflows.testing` are the public API. Each is imported on first use.
"""

from importlib import import_module as _import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypeVar as _TypeVar

    from subflows import testing as testing
    from subflows.agents.acp.agent import ACPAgent as ACPAgent
    from subflows.agents.profiles.files import load_profiles as load_profiles
    from subflows.agents.profiles.profile import Profile as Profile
    from subflows.agents.tool_calls.rounds import ask_user as ask_user
    from subflows.core.context import Context as Context
    from subflows.core.errors import GraphError as GraphError
    from subflows.core.errors import LimitError as LimitError
    from subflows.core.errors import ProviderError as ProviderError
    from subflows.core.errors import RunCancelled as RunCancelled
    from subflows.core.errors import ScriptError as ScriptError
    from subflows.core.errors import StoreError as StoreError
    from subflows.core.errors import SubflowsError as SubflowsError
    from subflows.core.errors import UsageError as UsageError
    from subflows.core.events.readers import Event as Event
    from subflows.core.limits import Limits as Limits
    from subflows.core.limits import Remaining as Remaining
    from subflows.core.records import JobRecord as JobRecord
    from subflows.core.records import WorkflowRecord as WorkflowRecord
    from subflows.core.results import Citation as Citation
    from subflows.core.results import JobError as JobError
    from subflows.core.results import Settled as _Settled
    from subflows.core.scheduling.budgets import Budget as Budget
    from subflows.core.sessions.notifications import Notification as Notification
    from subflows.core.usage import Usage as Usage
    from subflows.core.waiting.handles import Handle as Handle
    from subflows.evaluations.reports import Evaluation as Evaluation
    from subflows.graphs.graph import Graph as Graph
    from subflows.models.client.wrappers import WrapperModel as WrapperModel
    from subflows.models.protocol import Model as Model
    from subflows.models.protocol import ProviderCall as ProviderCall
    from subflows.models.protocol import Reply as Reply
    from subflows.models.protocol import Request as Request
    from subflows.models.protocol import ToolCall as ToolCall
    from subflows.models.providers.anthropic.model import Anthropic as Anthropic
    from subflows.models.providers.chat.model import OpenAICompatible as OpenAICompatible
    from subflows.models.providers.litellm.model import LiteLLM as LiteLLM
    from subflows.models.providers.openai.model import OpenAI as OpenAI
    from subflows.models.search import WebSearch as WebSearch
    from subflows.running import run as run
    from subflows.running import run_sync as run_sync
    from subflows.scripts import Script as Script
    from subflows.session import Session as Session
    from subflows.toolkit import Toolkit as Toolkit
    from subflows.tools.commands.command import command as command
    from subflows.tools.file_tools import file_tools as file_tools
    from subflows.tools.functions import ToolContext as ToolContext
    from subflows.tools.functions import tool as tool
    from subflows.tools.mcp.tools import MCPTools as MCPTools
    from subflows.tracing import Traces as Traces
    from subflows.workflows.flow_tools import as_tool as as_tool
    from subflows.workflows.saved import load as load

    _T = _TypeVar("_T")
    Result = _Settled[_T]
else:
    _HOMES = {
        "agents.acp.agent": ["ACPAgent"],
        "tools.commands.command": ["command"],
        "tools.file_tools": ["file_tools"],
        "tools.mcp.tools": ["MCPTools"],
        "agents.profiles.files": ["load_profiles"],
        "agents.profiles.profile": ["Profile"],
        "agents.tool_calls.rounds": ["ask_user"],
        "tools.functions": ["ToolContext", "tool"],
        "core.scheduling.budgets": ["Budget"],
        "core.context": ["Context"],
        "core.errors": [
            "GraphError", "LimitError", "ProviderError", "RunCancelled", "ScriptError", "StoreError",
            "SubflowsError", "UsageError",
        ],
        "core.events.readers": ["Event"],
        "core.waiting.handles": ["Handle"],
        "core.limits": ["Limits", "Remaining"],
        "core.sessions.notifications": ["Notification"],
        "core.records": ["JobRecord", "WorkflowRecord"],
        "core.results": ["Citation", "JobError", "Result"],
        "core.usage": ["Usage"],
        "workflows.flow_tools": ["as_tool"],
        "evaluations.reports": ["Evaluation"],
        "graphs.graph": ["Graph"],
        "models.providers.anthropic.model": ["Anthropic"],
        "models.providers.litellm.model": ["LiteLLM"],
        "models.providers.openai.model": ["OpenAI"],
        "models.providers.chat.model": ["OpenAICompatible"],
        "models.client.wrappers": ["WrapperModel"],
        "models.protocol": ["Model", "ProviderCall", "Reply", "Request", "ToolCall"],
        "models.search": ["WebSearch"],
        "workflows.saved": ["load"],
        "scripts": ["Script"],
        "session": ["Session"],
        "running": ["run", "run_sync"],
        "toolkit": ["Toolkit"],
        "tracing": ["Traces"],
    }  # fmt: skip
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name):
        if name == "testing":
            return _import_module("subflows.testing")
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(_import_module(f"subflows.{module}"), name)
                return value
        raise AttributeError(f"module 'subflows' has no attribute {name!r}")

    def __dir__():
        return [*__all__, "testing"]


del TYPE_CHECKING

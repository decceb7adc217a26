"""A workflow as an agent's tool."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow, arguments_for, input_type, name_of
from subflows.graphs.graph import Interpreted
from subflows.tools.functions import ToolContext, site_of, tool
from subflows.workflows.saved import load


def as_tool(
    workflow: Workflow | str | os.PathLike[str], name: str | None = None, description: str | None = None
) -> Callable[..., Any]:
    """A tool that runs a workflow as a subflow of the job that calls it. The model writes its `input`.

    Args:
        workflow: A function, script or graph, or the path, id or name of one.
        name: The tool's name. Left out, the workflow's.
        description: What the model is told of it. Left out, the function's docstring.
    """
    if isinstance(workflow, str | os.PathLike):
        target = load(workflow)
        own_name = Path(workflow).stem if name_of(target) == "main" else name_of(target)
    else:
        target, own_name = workflow, name_of(workflow)
    arguments_for(target, None)
    agent = target if isinstance(target, Interpreted) and target.is_agent else None

    async def run(context: ToolContext, input: Any = None) -> Any:
        result = await site_of(context).run_subflow(target, input)
        return result if agent is None else agent.reply_in(result)

    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY)]
    if _takes_input(target):
        optional = agent is None and not arguments_for(target, None)
        default = None if optional else inspect.Parameter.empty
        parameters.append(inspect.Parameter("input", inspect.Parameter.KEYWORD_ONLY, default=default))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    takes = input_type(target) if agent is None else str
    run.__annotations__ = {"context": ToolContext, "input": takes}
    run.__name__ = name or re.sub(r"[^A-Za-z0-9_-]+", "_", own_name).strip("_")[:64] or "workflow"
    written = inspect.getdoc(target) if inspect.isroutine(target) else getattr(target, "description", None)
    run.__doc__ = description or written or f"Run the workflow {own_name}."
    return tool(run, once=False)  # a subflow is always entered again, and its own jobs are served


def _takes_input(workflow: Workflow) -> bool:
    try:
        return bool(arguments_for(workflow, ""))
    except UsageError:
        return False

"""What is stored of a run so that it can be started again. Nothing that the store names is ever imported."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from subflows.agents.registry import Registry
from subflows.core import values
from subflows.core.errors import GraphError, UsageError
from subflows.core.flows import Workflow, input_type, name_of
from subflows.core.limits import Limits, given
from subflows.graphs.graph import Graph, restore_graph, saved_id_of
from subflows.scripts import Script
from subflows.workflows.saved import SavedWorkflows


def define(workflow: Workflow, input: Any, limits: Limits | None, registry: Registry) -> dict[str, Any]:
    try:
        text = values.encode(input, input_type(workflow))
    except ValueError as error:
        raise UsageError(
            f"the input can't be stored as JSON ({values.explain(error)}). Pass plain data, and the rest as deps."
        ) from None
    return {"workflow": describe(workflow, registry), "input": text, "limits": given(limits), **model_of(registry)}


def model_of(registry: Registry) -> dict[str, Any]:
    """The model's name, and whether that name alone would lead to another server. Addresses are not stored."""
    model = registry.default.model.model
    return {"model": getattr(model, "name", None), "own_server": getattr(model, "own_server", False)}


def describe(workflow: Workflow, registry: Registry) -> dict[str, Any]:
    if isinstance(workflow, Script):
        return {"kind": "script", "source": workflow.source, "name": workflow.name}
    entries = registry.saved.entries() if isinstance(registry.saved, SavedWorkflows) else []
    saved = next((entry.id for entry in entries if entry.workflow is workflow), None)
    if isinstance(workflow, Graph):  # `sandbox` in the definition says whether a model wrote it
        saved = saved or saved_id_of(workflow)
        return {"kind": "graph", "definition": workflow.definition, "name": workflow.name, "saved": saved}
    return {"kind": "python", "name": name_of(workflow), "saved": saved}


def recall(id: str, stored: dict[str, Any], registry: Registry) -> Workflow:
    if stored["kind"] == "script":
        return Script(stored["source"], stored["name"])
    if stored["kind"] == "graph":
        return _recall_graph(id, stored, registry)
    if stored["kind"] == "python" and stored["saved"] is not None:
        with contextlib.suppress(UsageError):
            return registry.saved.find(stored["saved"])
    raise UsageError(f"{id} ran the Python workflow {stored['name']!r}, whose code is not stored. Pass it in again.")


def _recall_graph(id: str, stored: dict[str, Any], registry: Registry) -> Graph:
    """The stored definition. Its functions and hosts can only be those of the graph that the host has saved."""
    saved = None
    if stored["saved"] is not None:
        with contextlib.suppress(UsageError):
            saved = registry.saved.find(stored["saved"])
    try:
        return restore_graph(stored["definition"], stored["name"], stored["saved"], saved)
    except GraphError as error:
        raise UsageError(
            f"{id} ran a graph whose functions and allowed hosts are not stored. Pass it in again. {error}"
        ) from None


def rebuild_input(text: str, workflow: Workflow) -> Any:
    try:
        return values.decode(text, input_type(workflow))
    except ValueError:  # the first drive was not held to the annotation either
        return json.loads(text)

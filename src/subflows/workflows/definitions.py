"""What is stored of a run so that it can be started again. Nothing that the store names is ever imported."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import Any

from subflows.agents.overrides import GivenOverrides
from subflows.agents.registry import Registry
from subflows.core import values
from subflows.core.errors import GraphError, UsageError
from subflows.core.jobs.functions import Workflow, arguments_for, input_type, name_of
from subflows.core.limits import Limits, merge
from subflows.graphs.graph import Graph, Interpreted, restore_graph, saved_id_of
from subflows.graphs.http_secrets import without_secrets
from subflows.models.configs import NotStorable
from subflows.models.traits import ModelTraits, is_model
from subflows.scripts import Script
from subflows.store.rows import Definition, StoredFunction, StoredGraph, StoredModel, StoredScript, StoredWorkflow
from subflows.workflows.saved import SavedWorkflows


def define(workflow: Workflow, input: Any, limits: Limits, own_limits: Limits | None, registry: Registry) -> Definition:
    """A new run's. It has no model yet, because a worker uses its own."""
    arguments_for(workflow, input)  # refuses what is no workflow
    try:
        text = values.encode(input, input_type(workflow))
    except ValueError as error:
        raise UsageError(
            f"the input can't be stored as JSON ({values.explain(error)}). Pass plain data, and the rest as deps."
        ) from None
    return Definition(_stored_form(workflow, registry), text, limits, own_limits or Limits(), StoredModel())


def revise(
    stored: Definition, workflow: Workflow | None, session_limits: Limits, limits: Limits | None, registry: Registry
) -> Definition:
    """A resumed run's. The limits of earlier sessions hold unless this one sets others, and the run's own win."""
    own_limits = merge(stored.own_limits, limits)
    revised = replace(stored, limits=merge(stored.limits, session_limits, own_limits), own_limits=own_limits)
    if workflow is None:
        return revised
    return replace(revised, workflow=_stored_form(workflow, registry))


def with_overrides(definition: Definition, overrides: GivenOverrides | None) -> Definition:
    if overrides is None:
        return definition
    return replace(definition, overrides=stored_overrides(overrides))


def stored_overrides(overrides: GivenOverrides) -> dict[str, dict[str, Any]]:
    stored = {glob: dict(options) for glob, options in overrides.items()}
    for options in stored.values():
        if is_model(model := options.get("model")):
            options["model"] = {"name": ModelTraits.of(model).name}
    return stored


def recall_overrides(id: str, definition: Definition, registry: Registry) -> GivenOverrides:
    overrides = {glob: dict(options) for glob, options in definition.overrides.items()}
    for glob, options in overrides.items():
        if isinstance(model := options.get("model"), dict):
            if model["name"] not in registry.model_names:
                raise UsageError(
                    f"{id} gave {glob!r} a model as an object ({model['name'] or 'it has no name'}), which is not "
                    "stored. Pass its overrides in again, or give that model to Session(models=...)."
                )
            options["model"] = model["name"]
    return overrides


def model_of(registry: Registry) -> StoredModel:
    """The session's model. Its keys and addresses are not stored."""
    traits = registry.default.model.traits
    try:
        config = traits.config()
    except NotStorable as reason:
        return StoredModel(traits.name, traits.own_server, refusal=str(reason))
    if config is None:
        return StoredModel(traits.name, traits.own_server)
    return StoredModel(traits.name, traits.own_server, asdict(config))


def _stored_form(workflow: Workflow, registry: Registry) -> StoredWorkflow:
    if isinstance(workflow, Script):
        return StoredScript(workflow.name, workflow.source)
    entries = registry.saved.entries() if isinstance(registry.saved, SavedWorkflows) else []
    saved = next((entry.id for entry in entries if entry.workflow is workflow), None)
    if isinstance(workflow, Graph):  # `sandbox` in the definition says whether a model wrote it
        return StoredGraph(workflow.name, without_secrets(workflow.definition), saved or saved_id_of(workflow))
    if isinstance(workflow, Interpreted):
        return StoredGraph(workflow.name, workflow.definition, saved)
    return StoredFunction(name_of(workflow), saved)


def recall(id: str, stored: StoredWorkflow, registry: Registry) -> Workflow:
    if isinstance(stored, StoredScript):
        return Script(stored.source, stored.name)
    saved, fix = None, "Pass it in again."
    if stored.saved is not None:
        try:
            saved = registry.saved.find(stored.saved)
        except UsageError as error:
            fix = f"Pass it in again, or put this right: {error}"
    if isinstance(stored, StoredGraph):
        return _recall_graph(id, stored, saved)
    if saved is None:
        raise UsageError(f"{id} ran the Python workflow {stored.name!r}, whose code is not stored. {fix}")
    return saved


def _recall_graph(id: str, stored: StoredGraph, saved: Workflow | None) -> Workflow:
    """The stored definition. Its functions and hosts can only be those of the graph that the host has saved."""
    if "visualflow" in stored.document:
        from subflows.graphs.visualflow.flows import VisualFlow

        return VisualFlow.restore(stored.document, stored.name)
    try:
        return restore_graph(stored.document, stored.name, stored.saved, saved)
    except GraphError as error:
        raise UsageError(
            f"{id} ran a graph whose functions and allowed hosts are not stored. Pass it in again. {error}"
        ) from None


def rebuild_input(text: str, workflow: Workflow) -> Any:
    try:
        return values.decode(text, input_type(workflow))
    except ValueError:  # the first attempt was not held to the annotation either
        return json.loads(text)

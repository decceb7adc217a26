"""enki manifests."""

from __future__ import annotations

import graphlib
import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from subflows.core.errors import GraphError
from subflows.graphs import documents
from subflows.graphs.formats.literals import quoted, verbatim
from subflows.graphs.problems import Problems

_POLICIES = {"continue_best_effort": "continue", "fail_workflow": "fail", "pause_for_intervention": "pause"}
_TABLES = ("agent", "task", "workflow")
_FILE_LISTS = ("workflow_files", "workflow_paths", "workflow_tomls")
_TRANSFORMS = ("identity", "extract_content")


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    name: str | None = None
    description: str | None = None


class _Agent(_Table):
    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    system_prompt: str | None = None
    max_iterations: int | None = None
    capabilities: list[str] = []
    tools: list[str] = []


class _Policies(_Table):
    max_attempts: int | None = None
    failure_policy: Literal["continue_best_effort", "fail_workflow", "pause_for_intervention"] | None = None

    def native(self) -> dict[str, Any]:
        retry = None if self.max_attempts is None else {"max_attempts": max(self.max_attempts, 1)}
        found = {"name": self.name, "retry": retry, "failure": _POLICIES.get(self.failure_policy or "")}
        return {key: value for key, value in found.items() if value is not None}


class _Task(_Policies):
    agent: str | None = None
    capabilities: list[str] = []
    prompt: str | None = None
    input_bindings: dict[str, str] = {}
    input_transform: str | None = None
    output_transform: str | None = None
    output_key: str | None = None


class _Node(_Task):
    kind: Literal["task", "decision", "human_gate", "transform", "join"]
    task: str | None = None
    condition: str | None = None
    transform: str | None = None
    input_key: str | None = None


class _Edge(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str = Field(alias="from")
    to: str
    on: str = "success"
    condition: str | None = None


class _Workflow(_Policies):
    node: list[Any] = []
    edge: list[Any] = []


def fits(document: Any) -> bool:
    if not isinstance(document, dict) or "nodes" in document:
        return False
    return bool(document.keys() & {"project", *_FILE_LISTS}) or any(
        isinstance(document.get(table), list) for table in _TABLES
    )


def gather(manifest: dict[str, Any], path: Path | None, encoding: str | None = None) -> dict[str, list[Any]]:
    """Its tables, with those of its `workflow_files`."""
    project, parts = manifest.get("project"), [manifest]
    tables = [manifest, project] if isinstance(project, dict) else [manifest]
    names = []
    for given in [table[spelling] for table in tables for spelling in _FILE_LISTS if spelling in table]:
        names += given if isinstance(given, list) else [given]
    for name in names:
        if path is None or not (file := path.parent / str(name).replace("\\", "/")).is_file():
            raise GraphError(f"{path or 'graph'}: workflow_files lists {name!r}, which is not beside the manifest.")
        parts.append(documents.read(file, encoding))
    if not all(isinstance(part, dict) and isinstance(part.get(name, []), list) for part in parts for name in _TABLES):
        raise GraphError(f"{path or 'graph'}: write [[agent]], [[task]] and [[workflow]] with double brackets.")
    return {table: [each for part in parts for each in part.get(table, [])] for table in _TABLES}


def pick(tables: dict[str, list[Any]], id: str | None, origin: str) -> dict[str, list[Any]]:
    workflows = [each for each in tables["workflow"] if isinstance(each, dict)]
    found = [each for each in workflows if id in (None, each.get("id"))]
    ids = [str(each.get("id")) for each in workflows]
    if not workflows:
        raise GraphError(f"{origin} has no [[workflow]].")
    if len(found) > 1 and id is not None:
        raise GraphError(f"{origin}: duplicate workflow id {id!r}. Rename one of them.")
    if len(found) != 1:
        what = "several workflows" if id is None else f"no workflow {id!r}"
        raise GraphError(f"{origin} has {what}. Name one, as in {origin}:{ids[0]}; it has {', '.join(ids)}.")
    return {**tables, "workflow": found}


def translate(tables: dict[str, list[Any]], problems: Problems) -> dict[str, Any]:
    def read(model: Any, what: str, given: list[Any]) -> list[Any]:
        found = []
        for at, each in enumerate(given):
            id = each.get("id", at) if isinstance(each, dict) else at
            if table := problems.read(model, each, f"{what} {id!r}"):
                found.append(table)
        return found

    agents = {each.id: each for each in read(_Agent, "agent", tables["agent"])}
    tasks = {each.id: each for each in read(_Task, "task", tables["task"])}
    workflows = read(_Workflow, "workflow", tables["workflow"])
    if not workflows:
        problems.check()
    workflow = workflows[0]
    settings = {"id": workflow.id, "description": workflow.description, "failure": "continue", **workflow.native()}
    nodes = [_node(each, tasks, agents, problems) for each in read(_Node, "node", workflow.node)]
    edges = [_edge(each, problems) for each in read(_Edge, "edge", workflow.edge)]
    handled = {edge["from"] for edge in edges if edge.get("when") == "failure"}
    for node in nodes:
        if node["id"] in handled and node.get("failure", settings["failure"]) != "continue":
            node["policy_first"] = True
    keep_order(nodes, edges)
    return {**settings, "nodes": nodes, "edges": edges}


def _node(node: _Node, tasks: dict[str, _Task], agents: dict[str, _Agent], problems: Problems) -> dict[str, Any]:
    place, task = f"node {node.id!r}", tasks.get(node.task or "", node)
    key = node.output_key or task.output_key
    found = {"id": node.id, "type": "note", **task.native(), **node.native(), "output_key": key or node.id}
    needs = {"task": "prompt", "decision": "condition", "human_gate": "prompt", "transform": "transform"}.get(node.kind)
    if node.task is not None and node.task not in tasks:
        problems.unknown(place, "task", "task", node.task, tasks)
    elif node.task is not None and (node.agent or node.capabilities or node.prompt):
        problems.add(place, "task", "give either a task, or an agent or capabilities and a prompt.")
    elif needs and (getattr(task, needs) is None or not (node.kind == "task" or getattr(task, needs).strip())):
        problems.add(place, needs, f"a {node.kind} needs this key.")
    elif node.kind == "task":
        found |= _task(task, agents, place, problems)
    elif node.kind == "decision":
        found |= {"type": "switch", "transform": "{'matched': output == 'matched'}"}
        found["config"] = {"cases": [{"name": "matched", "expression": _condition(node.condition or "")}]}
    elif node.kind == "human_gate":
        found |= {"type": "ask", "config": {"prompt": verbatim(node.prompt or "")}}
        found["transform"] = "{'response': output, 'approved': truthy(output)}"
    elif node.kind == "join":
        found |= {"type": "join", "transform": "{'joined': output}"}
    else:
        value = "state" if node.input_key is None else _lookup(node.input_key)
        if node.transform == "extract_content":
            path = "content" if node.input_key is None else f"{node.input_key}.content"
            value = _lookup(path, value)
        if node.transform in _TRANSFORMS:
            found |= {"type": "set", "config": {"values": {found.pop("output_key"): value}}}
        else:  # enki's host registers its own
            found |= {"type": "function", "config": {"name": node.transform, "input": value}}
    if found.get("output_key") == node.id != "input":
        del found["output_key"]
    return found


def _task(task: _Task, agents: dict[str, _Agent], place: str, problems: Problems) -> dict[str, Any]:
    config: dict[str, Any] = {"prompt": _prompt(task)}
    wanted = {each.casefold() for each in task.capabilities}
    able = [each for each in agents.values() if wanted <= {have.casefold() for have in each.capabilities}]
    agent = agents.get(task.agent) if task.agent else next(iter(able), None)
    if bool(task.agent) == bool(wanted):
        problems.add(place, "agent", "a task needs either an agent or capabilities.")
    elif not agents:  # the session's profiles stand in for them
        config |= {"profile": task.agent} if task.agent else {"capabilities": task.capabilities}
    elif agent is None and task.agent:
        problems.unknown(place, "agent", "agent", task.agent, agents)
    elif agent is None:
        problems.add(place, "capabilities", f"no agent has all of {task.capabilities}.")
    else:
        config["system"] = agent.system_prompt and verbatim(agent.system_prompt)
        config["model"] = agent.model and agent.model.replace("::", "/", 1)
        if agent.tools:  # without any, it has but one turn
            config |= {"tools": agent.tools, "max_turns": agent.max_iterations}
    found = {"type": "agent", "config": {key: value for key, value in config.items() if value is not None}}
    if task.output_transform != "extract_content":
        who = agent.id if agent else task.agent
        found["transform"] = f"{{'content': output, 'agent_id': {quoted(who or '')}, 'attempt': attempt}}"
    if task.input_transform not in (None, *_TRANSFORMS):
        found["before"] = {"name": task.input_transform, "input": _bound(task.input_bindings)}
    if task.output_transform not in (None, *_TRANSFORMS):
        found["after"] = task.output_transform
    return found


def _bound(bindings: dict[str, str]) -> str:
    pairs = ", ".join(f"{quoted(alias)}: {_lookup(path)}" for alias, path in bindings.items())
    return f"{{{pairs}}}" if bindings else "input"


def _prompt(task: _Task) -> str:
    """`input` is the task's bindings if it has any, and what they lack is looked for in the run's input."""
    template, bindings = task.prompt or "", task.input_bindings
    extract = task.input_transform == "extract_content"
    is_prepared = task.input_transform not in (None, *_TRANSFORMS)
    root = bindings.get("content") if bindings else "input.content"

    def value(key: str) -> str:
        found, path = _lookup(key.removeprefix("context.")), key.removeprefix("input.")
        alias, dot, rest = path.partition(".")
        if path != key and is_prepared:
            return _lookup(f"prepared.{path}", found)
        if path != key and extract and root is not None:
            return _lookup(f"{root}.{path}", found)
        if path != key and alias in bindings:
            return _lookup(f"{bindings[alias]}.{rest}", found) if dot else _lookup(bindings[alias])
        return found

    if "{{" in template:
        pieces = re.split(r"\{\{(.*?)\}\}", template, flags=re.DOTALL)
        pieces[::2] = map(verbatim, pieces[::2])
        pieces[1::2] = [f"{{{{ {value(key.strip())} | text }}}}" for key in pieces[1::2]]
        return "".join(pieces)
    given = "prepared" if is_prepared else _bound(bindings)
    if extract and root is not None:
        given = _lookup(root) if bindings else _lookup(root, "input")
    gap = "\n\n" if template.strip() else ""
    return (
        f"{verbatim(template)}{{% set given = {given} %}}{{% if given is not none and given != {{}} %}}"
        f"{gap}Workflow input:\n{{{{ given | tojson(2) }}}}{{% endif %}}"
    )


def _lookup(path: str, default: str | None = None) -> str:
    return f"lookup({quoted(path)})" if default is None else f"lookup({quoted(path)}, {default})"


def _condition(text: str) -> str:
    def value(path: str) -> str:
        return _lookup(path.strip().removeprefix("context."))

    for operator in ("==", "!="):
        path, found, raw = (each.strip() for each in text.partition(operator))
        if not found:
            continue
        if len(raw) > 1 and raw[0] == raw[-1] and raw[0] in "'\"":
            return f"{value(path)} {operator} {quoted(raw[1:-1])}"
        if raw.lower() in ("true", "false", "null"):
            return f"{value(path)} {operator} {raw.lower()}"
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", raw, re.ASCII):
            return f"{value(path)} {operator} {quoted(raw)}"
        whole = re.fullmatch(r"[-+]?\d{1,18}", raw)  # to enki, 1 is not 1.0
        kind, number = ("int", int(raw)) if whole else ("double", float(raw))
        negation = "!" if operator == "!=" else ""
        return f"{negation}({value(path)} == {number} && type({value(path)}) == {kind})"
    text = text.strip()
    return f"!truthy({value(text[1:])})" if text.startswith("!") else f"truthy({value(text)})"


def _edge(edge: _Edge, problems: Problems) -> dict[str, Any]:
    found: dict[str, Any] = {"from": edge.source, "to": edge.to}
    on, _, condition = (each.strip() for each in edge.on.partition(":"))
    on = on.lower().removeprefix("on_")
    if on in ("failure", "always"):
        found["when"] = on
    elif on != "success" and not (on == "condition" and (condition or edge.condition)):
        choices = ["success", "failure", "always", "condition:<expression>"]
        problems.unknown(f"edge {edge.source!r} -> {edge.to!r}", "on", "transition", edge.on, choices)
    if condition := edge.condition or condition:
        found["condition"] = _condition(condition)
    return found


_READ = re.compile(r"lookup\('([^'.]*)")


def keep_order(nodes: list[dict[str, Any]], edges: list[dict[str, Any]]) -> None:
    """enki runs a node at a time, so one can read what another wrote with no edge between them. Make it wait."""
    by_id = {node["id"]: node for node in nodes}
    sources: dict[str, set[str]] = {id: set() for id in by_id}
    for edge in edges:
        if edge["from"] in by_id and edge["to"] in by_id:
            sources[edge["to"]].add(edge["from"])
    sorter, places, order = graphlib.TopologicalSorter(sources), {id: at for at, id in enumerate(by_id)}, []
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return
    while wave := sorted(sorter.get_ready(), key=places.__getitem__):
        order += wave
        sorter.done(*wave)
    conditions: dict[str, list[dict[str, Any]]] = {id: [] for id in by_id}
    for edge in edges:
        if "condition" in edge and edge["from"] in by_id and edge["to"] in by_id:
            conditions[edge["to"]].append(edge)
    before: dict[str, int] = {}
    writers: dict[str, list[str]] = {}

    def unseen(code: Any, seen: int, also: list[str]) -> list[str]:
        keys = [*_READ.findall(json.dumps(code, ensure_ascii=False)), *also]
        return [id for key in dict.fromkeys(keys) for id in writers.get(key, ()) if not seen >> places[id] & 1]

    for id in order:
        node, seen = by_id[id], 1 << places[id]
        for edge in conditions[id]:  # enki works these out when their target is due
            if late := unseen(edge["condition"], before[edge["from"]], []):
                nodes.append({"id": (relay := f"{edge['from']} to {id} ({len(nodes)})"), "type": "note"})
                edges += [{"from": each, "to": relay, "condition": "false"} for each in late]
                edges.append({"from": edge["from"], "to": relay, "when": edge.pop("when", "success")})
                edge["from"] = relay
        for source in sources[id]:
            seen |= before[source]
        config = node.get("config", {})
        written = list(config.get("values") or [node.get("output_key", id)])
        whole = any(
            re.fullmatch(r"(.*, )?state\)?", code)
            for code in [config.get("input", ""), *config.get("values", {}).values()]
        )
        keys = [*written, *writers] if whole else written
        only_waits = {"condition": "false"} if sources[id] else {"when": "always"}
        for other in unseen(config, seen, keys):
            edges.append({"from": other, "to": id, **only_waits})
            seen |= before[other]
        before[id] = seen
        writers.setdefault(written[0], []).append(id)

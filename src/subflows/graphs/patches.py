"""`patch_workflow`: how an agent changes the graph that it is part of.

Nothing is stored but the agent's conversation, from which a resumed run applies the accepted patches again.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import anyio

from subflows.agents.internal import Registry
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import GraphError, SubflowsError
from subflows.graphs.definition import Edge, Node
from subflows.graphs.http_secrets import lacks_secrets, put_secrets_back, without_secrets
from subflows.graphs.interpreter import Interpreter
from subflows.graphs.nodes import NodeTry
from subflows.graphs.offers import Grants, check_session, tools_of
from subflows.graphs.plans import Plan, as_document, can_patch, dump
from subflows.graphs.problems import Problems
from subflows.graphs.state import Moment, Progress
from subflows.scripts import messages
from subflows.tools.functions import BadArguments, BuiltIn

MAX_OPERATIONS = 200
_APPLIED = "The patch was applied."
_BESIDE = " Beside your branch, it changed: "


class RunningGraph(Protocol):
    """What patches need of the engine."""

    ctx: Context
    plan: Plan
    progress: dict[str, Progress]
    ended: bool

    def confine(self, host_nodes: int) -> None: ...
    def emit(self, type: str, **data: Any) -> None: ...
    def adopt(self, plan: Plan) -> None: ...
    def start_ready(self, ids: Iterable[str]) -> None: ...


@dataclass(frozen=True)
class Change:
    """A patch by ids and not by positions, so that it means the same after a patch from a branch beside it."""

    moment: Moment
    nodes: dict[str, Node | None]
    added: list[Edge]
    removed: set[Edge]

    def apply(self, nodes: dict[str, Node], edges: list[Edge]) -> tuple[dict[str, Node], list[Edge]]:
        kept = {id: node for id, node in (nodes | self.nodes).items() if node is not None}
        return kept, [edge for edge in edges if edge not in self.removed] + self.added


class Patches:
    """The patches of one run."""

    def __init__(self, engine: RunningGraph, grants: Grants, registry: Registry, interpreter: Interpreter) -> None:
        self._engine = engine
        self._base = engine.plan
        self._grants = grants
        self._registry = registry
        self._interpreter = interpreter
        self._limits = engine.ctx.limits
        self._changes: list[Change] = []
        self._turn = anyio.Lock()
        self._written = 0
        self.awaited: dict[str, set[str]] = defaultdict(set)
        """On resume, the nodes that must wait for these jobs' patches, since no edge makes them."""
        if any(map(can_patch, self._base.nodes.values())):
            for row in internal.earlier_rows(engine.ctx):
                for id in _changed_beside(row.details.messages or []):
                    self.awaited[id].add(row.path)

    def patcher(self, node_try: NodeTry) -> Patcher:
        return Patcher(self, node_try)

    def view(self, moment: Moment) -> tuple[dict[str, Node], list[Edge]]:
        """The graph as the nodes before this one left it, which is the same in every attempt."""
        nodes, edges = self._base.nodes, list(self._base.edges)
        for change in sorted(self._changes, key=lambda change: change.moment.stamp):
            if moment.saw(change.moment.number):
                nodes, edges = change.apply(nodes, edges)
        return nodes, edges

    def shown(self, moment: Moment) -> str:
        nodes, edges = self.view(moment)
        document = as_document(self._base.settings, nodes.values(), edges)
        return json.dumps(without_secrets(document, every_header=True), ensure_ascii=False)

    def release(self, path: str) -> None:
        for paths in self.awaited.values():
            paths.discard(path)
        free = [id for id, paths in self.awaited.items() if not paths]
        for id in free:
            del self.awaited[id]
        self._engine.start_ready(id for id in free if id in self._engine.progress)

    async def apply(self, node_try: NodeTry, operations: list[dict[str, Any]]) -> str:
        """Returns what the model is told. Raises a `SubflowsError` with the reason, and then nothing has changed."""
        engine, problems = self._engine, Problems("")
        async with self._turn:
            change = self._as_change(node_try.scope.moment, operations)
            seen, _ = self.view(node_try.scope.moment)
            for id in change.nodes:
                if seen.get(id) != engine.plan.nodes.get(id):
                    problems.add(f"node {id!r}", "", "another agent has just added or changed it. Use another id.")
            nodes, edges = change.apply(engine.plan.nodes, list(engine.plan.edges))
            plan = Plan(as_document(self._base.settings, nodes.values(), edges), problems)
            self._check_gains(plan, change, problems)
            self._grants.check(plan, problems)
            check_session(plan, self._base, self._registry, problems)
            await self._interpreter.check(plan, problems)
            # Nothing is awaited from here on, so no node can start between the check and the change.
            touched = self._check_progress(plan, change, problems)
            problems.check()
            if engine.ended:
                raise GraphError("the run has ended.")
            beside = sorted(touched - _downstream(engine.plan, node_try.node.id))
            self._changes.append(change)
            self._written += len(json.dumps(operations))
            engine.confine(len(self._base.nodes))
            document = without_secrets(plan.document())
            engine.emit(
                "graph.patched",
                node=node_try.node.id,
                operations=operations,
                nodes=document["nodes"],
                edges=document["edges"],
            )
            engine.adopt(plan)
        if beside:
            return _APPLIED + _BESIDE + json.dumps(beside)
        return _APPLIED

    def _as_change(self, moment: Moment, operations: list[dict[str, Any]]) -> Change:
        nodes, edges = self.view(moment)
        before = as_document(self._base.settings, nodes.values(), edges)
        problems = Problems("")
        # With the secrets in it, a `copy` or a `test` could read them.
        patched = self._patched(without_secrets(before, every_header=True), operations)
        put_secrets_back(patched, before)
        after = Plan(patched, problems)
        problems.check()
        if lacks_secrets(patched):
            raise GraphError("an http node keeps what is hidden of it only while it keeps its id or its url.")
        if dump(after.settings) != dump(self._base.settings):
            raise GraphError("only /nodes and /edges can change, and not the graph's settings or limits.")
        changed = {id: after.nodes.get(id) for id in nodes | after.nodes if nodes.get(id) != after.nodes.get(id)}
        known = set(edges)
        return Change(moment, changed, [edge for edge in after.edges if edge not in known], known - after.edges.keys())

    def _patched(self, document: Any, operations: list[dict[str, Any]]) -> dict[str, Any]:
        import jsonpatch
        import jsonpointer

        cap, size = self._limits.max_script_source, self._written + len(json.dumps(operations))
        if not 0 < len(operations) <= MAX_OPERATIONS:
            raise GraphError(f"a patch has 1 to {MAX_OPERATIONS} operations.")
        for index, operation in enumerate(operations):
            try:
                if operation.get("op") == "copy":  # a few of these could double the graph until memory ran out
                    size += len(json.dumps(jsonpointer.resolve_pointer(document, operation["from"])))
                if cap is not None and size > cap:
                    raise GraphError(f"a run's patches can add {cap:,} characters (max_script_source).")
                document = jsonpatch.apply_patch(document, [json.loads(json.dumps(operation))], in_place=True)
            except jsonpatch.JsonPatchTestFailed:
                raise GraphError(f"operations[{index}]: the test failed.") from None
            except (jsonpatch.InvalidJsonPatch, KeyError, TypeError, AttributeError, RecursionError) as error:
                raise GraphError(f"operations[{index}] is not an RFC 6902 operation ({str(error)[:100]}).") from None
            except (jsonpatch.JsonPatchException, jsonpointer.JsonPointerException, ValueError, IndexError):
                # The library's message quotes the whole document.
                raise GraphError(
                    f"operations[{index}]: its path is not in current_workflow. Add at /nodes/- or /edges/-, "
                    "and name a node by its position, as in /nodes/0/config/prompt."
                ) from None
        if not isinstance(document, dict):
            raise GraphError("only /nodes and /edges can change.")
        try:
            messages.check_nesting(document, self._limits.max_script_nesting or 100)
        except messages.TooDeep:
            raise GraphError("the patch is nested too deeply (max_script_nesting).") from None
        return document

    def _check_gains(self, plan: Plan, change: Change, problems: Problems) -> None:
        base = [node for _, _, node in self._base.nested()]
        tools = {tool for node in base for tool in tools_of(node, self._registry)}
        retries = [self._base.settings.retry, *(node.retry for node in base if node.retry)]
        attempts = max(retry.max_attempts for retry in retries)
        for id, outer in change.nodes.items():
            place, old = f"node {id!r}", self._base.nodes.get(id)
            if outer is None:
                continue
            for _, node in outer.nested():
                # A script can give its agents any of the session's tools.
                wanted = self._registry.tools if node.type == "script" else tools_of(node, self._registry)
                if gained := sorted(set(wanted) - tools):
                    problems.add(place, "", f"the graph would gain the tool {gained[0]!r}. It has: {sorted(tools)}.")
                if node.retry and node.retry.max_attempts > attempts:
                    problems.add(place, "retry", f"the graph's limit is {attempts}, and a patch can't raise it.")
            if old is not None:
                _check_node_limits(old, outer, problems)

    def _check_progress(self, plan: Plan, change: Change, problems: Problems) -> set[str]:
        """Returns the nodes that exist already, have never run, and change or get other edges."""
        progress, old = self._engine.progress, self._engine.plan
        edges = [*change.added, *change.removed]
        touched = {edge.source if edge.loop else edge.target for edge in edges} | change.nodes.keys()
        for id in sorted(touched & progress.keys()):
            status = progress[id].status
            rewired = any(edge.target == id and not edge.loop for edge in edges)
            if id in change.nodes:
                fixed = status != "pending" or progress[id].runs > 0
            else:  # a loop edge is looked at when its source ends
                fixed = status != "pending" and (rewired or status != "running")
            if fixed:
                problems.add(f"node {id!r}", "", "it has started, so it and the edges into it can't change.")
        for id, incoming in plan.incoming.items():
            if not incoming and (id not in old.incoming or old.incoming[id]):
                problems.add(f"node {id!r}", "", "it would be unreachable. Add an edge to it from current_node_id.")
        return {id for id in touched & progress.keys() if progress[id].status == "pending" and not progress[id].runs}


class Patcher:
    """What one job of a `can_patch` node is shown and given."""

    def __init__(self, patches: Patches, node_try: NodeTry) -> None:
        self._patches = patches
        self._node_try = node_try
        self._restored = anyio.Event()
        self.briefing = (
            f"\n\ncurrent_node_id: {json.dumps(node_try.node.id, ensure_ascii=False)}"
            f"\ncurrent_workflow: {patches.shown(node_try.scope.moment)}"
        )

        async def patch_workflow(operations: list[dict[str, Any]]) -> str:
            """Change current_workflow, the graph that you are a node of. The patch applies whole or not at all.

            A new node needs an edge that leads to it, usually from current_node_id. Nodes that have started can't
            change. Prompts are Jinja templates, in which {{ id }} is an earlier node's output; conditions are CEL.

            Args:
                operations: RFC 6902 operations, such as [{"op": "add", "path": "/nodes/-", "value": {"id": "check",
                    "type": "agent", "config": {"prompt": "..."}}}, {"op": "add", "path": "/edges/-", "value":
                    {"from": "<current_node_id>", "to": "check"}}].
            """
            if not self._restored.is_set():
                await self._restored.wait()
            try:
                return await patches.apply(node_try, operations)
            except SubflowsError as error:
                raise BadArguments(f"the patch was refused, and the graph is unchanged: {error}") from None

        self.tool = BuiltIn(patch_workflow)

    async def restore(self, messages: list[Any]) -> None:
        node_try = self._node_try
        for operations, _ in _accepted(messages):
            await self._patches.apply(node_try, operations)
        self._patches.release(internal.path_of(node_try.ctx, node_try.name))
        self._restored.set()


def _check_node_limits(old: Node, new: Node, problems: Problems) -> None:
    for limit in ("timeout", "max_turns"):
        was = getattr(old.config, limit, None)
        now = getattr(new.config, limit, None)
        if was is not None and (now is None or now > was):
            problems.add(f"node {old.id!r}", f"config.{limit}", f"its limit is {was:g}, and a patch can't raise it.")


def _accepted(conversation: Any) -> Iterator[tuple[list[dict[str, Any]], str]]:
    """The patches that were applied, and what the model was told."""
    replies = {message["tool_call_id"]: message["content"] for message in conversation if message["role"] == "tool"}
    for message in conversation:
        for call in message.get("tool_calls", ()):
            reply = replies.get(call["id"], "")
            if call["function"]["name"] == "patch_workflow" and reply.startswith(_APPLIED):
                yield json.loads(call["function"]["arguments"])["operations"], reply


def _changed_beside(conversation: Any) -> Iterator[str]:
    """The nodes outside an agent's own branch that its patches changed."""
    for _, reply in _accepted(conversation):
        if _BESIDE in reply:
            yield from json.loads(reply.partition(_BESIDE)[2])


def _downstream(plan: Plan, id: str) -> set[str]:
    seen, stack = {id}, [id]
    while stack:
        fresh = {edge.target for edge in plan.forward[stack.pop()]} - seen
        seen |= fresh
        stack += fresh
    return seen

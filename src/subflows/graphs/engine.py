"""One run of a graph: which node runs when."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from subflows.agents.internal import is_dry_run, registry_of
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import GraphError, LimitError, error_text
from subflows.graphs.definition import Edge, Node, Retry
from subflows.graphs.interpreter import Interpreter, Scope
from subflows.graphs.nodes import RESULT, Nodes, job_names
from subflows.graphs.offers import Grants
from subflows.graphs.patches import Patches
from subflows.graphs.plans import Plan
from subflows.graphs.state import FINISHED, HIDDEN, Progress, State
from subflows.graphs.task_groups import TaskGroup, run_tasks
from subflows_sandbox.shared.graphs.scopes import BadCode

_STATUS_FOR = {"success": "completed", "failure": "failed"}
_NOT_SPREAD = ("input", "request", "history", "query", "chat_history")
_ANSWERS = {"type": "string", "enum": ["retry", "skip", "continue", "fail"]}


class Engine:
    def __init__(
        self,
        ctx: Context,
        origin: str,
        plan: Plan,
        grants: Grants,
        interpreter: Interpreter,
        input: Any,
    ) -> None:
        self.ctx = ctx
        self.origin = origin
        self.plan = plan
        self.state = State(input)
        if plan.settings.spread_input and isinstance(input, dict):
            for key in [key for key in input if key and key[0] != HIDDEN and key not in _NOT_SPREAD]:
                self.state.write(self.state.start, key, input[key])
        self.progress = {id: Progress(at, job_names(id), self.state.start) for at, id in enumerate(plan.nodes)}
        self.ended = False
        self._interpreter = interpreter
        registry = registry_of(ctx)
        self._patches = Patches(self, grants, registry, interpreter)
        self._nodes = Nodes(origin, grants, registry, interpreter, self._patches.patcher)
        self._size = len(plan.nodes)
        self._dry = is_dry_run(ctx)
        self._running = 0
        self._loops: dict[str, tuple[list[str], Iterator[bool]]] = {}
        self._tasks: TaskGroup

    async def run(self) -> Any:
        if self.plan.settings.sandbox:
            self.confine(0)
        try:
            await run_tasks(self.ctx, self._begin)
        finally:
            self.ended = True
        end = self.state.end()
        found = self.state.read(end, [RESULT])
        return found[RESULT] if found else self.state.read(end)

    def _begin(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self.adopt(self.plan)

    def confine(self, host_nodes: int) -> None:
        """From now on a script's limits apply, on top of what has run and of the nodes that the host wrote."""
        self._nodes.confine(self.ctx, host_nodes)

    def emit(self, type: str, **data: Any) -> None:
        internal.emit(self.ctx, type, data)

    def adopt(self, plan: Plan) -> None:
        """Go on with this plan, which changes only nodes that are pending."""
        self.plan = plan
        known = self.progress
        self.progress = {
            id: known.get(id) or Progress(self._size, job_names(id), self.state.start) for id in plan.nodes
        }
        for id, progress in self.progress.items():
            progress.waiting = sum(self.progress[edge.source].status not in FINISHED for edge in plan.incoming[id])
        self.start_ready(plan.nodes)
        self._advance()

    def start_ready(self, ids: Iterable[str]) -> None:
        """Start those of these nodes that wait for nothing more."""
        for id in sorted(ids, key=lambda id: self.progress[id].place):
            progress = self.progress[id]
            if progress.status == "pending" and not progress.waiting and id not in self._patches.awaited:
                progress.status = "running"
                self._running += 1
                self._tasks.start(self._visit, self.plan.nodes[id], progress)

    async def _visit(self, node: Node, progress: Progress) -> None:
        edges = self.plan.incoming[node.id]
        before = [self.progress[edge.source].moment for edge in edges]
        progress.moment = self.state.after(before + progress.lap, progress.place, node.id)
        sources = [edge.source for edge in edges if await self._is_active(edge, self.progress[edge.source].status)]
        sources += progress.recalled_by
        progress.recalled_by, progress.lap = [], []
        targets = []
        if sources or not edges:
            status = await self._run(node, progress, list(dict.fromkeys(sources)))
            has_looped_enough = self._dry and progress.runs > 1  # invented answers may never end a loop
            if status != "skipped" and not has_looped_enough:
                loops = self.plan.loops.get(node.id, ())
                targets = [edge.target for edge in loops if await self._is_active(edge, status)]
        else:
            status = "skipped"
            self.emit("node.skipped", node=node.id)
        self._running -= 1
        if targets:
            progress.status = "looping"
            self._loops[node.id] = (targets, self._lap(node.id, targets))
        else:
            progress.status = status
            for edge in self.plan.forward[node.id]:
                self.progress[edge.target].waiting -= 1
            self.start_ready(edge.target for edge in self.plan.forward[node.id])
        self._advance()

    async def _is_active(self, edge: Edge, status: str) -> bool:
        """A condition sees the state as its source left it, whenever it is worked out."""
        if edge.when != "always" and status != _STATUS_FOR[edge.when]:
            return False
        scope = Scope(self.state, self.progress[edge.source].moment)
        try:
            return edge.condition is None or await self._interpreter.holds(edge.condition, scope)
        except BadCode as error:
            raise GraphError(f"{self.origin}: {edge}, condition: {error}") from None

    async def _run(self, node: Node, progress: Progress, sources: list[str]) -> str:
        cap = self.plan.settings.max_steps
        if progress.runs >= cap:
            raise LimitError(
                f"{self.origin}: node {node.id!r} has run {cap} times (max_steps). "
                "Give the loop a condition that ends it, or raise max_steps."
            )
        progress.runs += 1
        self.emit("node.started", node=node.id)
        try:
            status, keys, error = await self._settle(node, progress, sources)
        except Exception as raised:
            self.emit("node.ended", node=node.id, status="failed", keys=[], error=error_text(raised))
            raise
        except BaseException:
            self.emit("node.ended", node=node.id, status="cancelled", keys=[], error=None)
            raise
        if status == "skipped":
            self.emit("node.skipped", node=node.id)
        else:
            self.emit("node.ended", node=node.id, status=status, keys=keys, error=error)
        return status

    async def _settle(self, node: Node, progress: Progress, sources: list[str]) -> tuple[str, list[str], str | None]:
        """The node's status, the keys that it changed, and its error. Raises if it fails the run."""
        settings, scope = self.plan.settings, Scope(self.state, progress.moment)
        retry, policy = node.retry or settings.retry, node.failure or settings.failure
        if policy == "pause" and self._dry:
            policy = "fail"  # an invented answer could be `retry` for ever
        final = policy == "fail" and all(edge.condition is not None for edge in self._handlers(node))
        while True:
            node_try, output = await self._nodes.perform(self.ctx, node, scope, progress.names, retry, final, sources)
            if not isinstance(output, Exception):
                writes = node_try.writes | dict.fromkeys(node.output_keys(), output)
                for key, value in writes.items():
                    self.state.write(progress.moment, key, value)
                return "completed", [key for key in writes if key[0] != HIDDEN], None
            answer: str = policy
            if any([await self._is_active(edge, "failed") for edge in self._handlers(node)]):
                answer = "continue"
            elif policy == "pause":
                answer = await self._ask(node, node_try.name, output)
            if answer == "fail":
                raise output
            if answer == "skip":
                return "skipped", [], error_text(output)
            if answer != "retry":
                return "failed", [], error_text(output)
            retry = Retry()

    def _handlers(self, node: Node) -> list[Edge]:
        if node.policy_first:
            return []
        edges = (*self.plan.forward[node.id], *self.plan.loops.get(node.id, ()))
        return [edge for edge in edges if edge.when == "failure"]

    async def _ask(self, node: Node, name: str, error: Exception) -> str:
        question = f"Node {node.id!r} failed: {error_text(error)}\nAnswer retry, skip, continue or fail."
        handle = self.ctx.ask(f"{name}#failed", question, _ANSWERS)
        answer: str = (await handle).unwrap()
        # A `fail` that has taken effect once must not make the run impossible to resume.
        return "retry" if answer == "fail" and internal.was_served(handle) else answer

    def _lap(self, source: str, targets: list[str]) -> Iterator[bool]:
        """Yields until the branches beside a loop have finished this lap, so no race decides how often they run."""
        waited = True
        while waited:
            waited, stack, seen = False, list(targets), set(targets)
            while stack:
                if self.plan.follows(id := stack.pop(), source):
                    continue
                while id in self.progress and self.progress[id].status not in FINISHED:
                    waited = True
                    yield True
                fresh = {edge.target for edge in self.plan.forward.get(id, ())} - seen
                seen |= fresh
                stack += fresh

    def _advance(self) -> None:
        for source, (_, lap) in list(self._loops.items()):
            if not next(lap, False):
                self._reopen([source])
        if not self._running and self._patches.awaited:  # the run has gone another way, and those patches won't come
            self._patches.awaited.clear()
            self.start_ready(self.plan.nodes)
        if not self._running and self._loops:  # they wait for each other
            self._reopen(sorted(self._loops))

    def _reopen(self, sources: list[str]) -> None:
        taken = [(source, target) for source in sources for target in self._loops.pop(source)[0]]
        stack, lap = [target for _, target in taken], []
        while stack:
            progress = self.progress[id := stack.pop()]
            if progress.status in FINISHED:
                for edge in self.plan.forward[id]:
                    self.progress[edge.target].waiting += 1
                    stack.append(edge.target)
            if progress.status != "pending":
                progress.status = "pending"
                lap.append(progress.moment)
        for source, target in taken:
            self.progress[target].recalled_by.append(source)
            self.progress[target].lap = lap
        self.start_ready(target for _, target in taken)

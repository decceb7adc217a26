"""A VisualFlow file, with the files of its subflows, as a workflow."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from subflows.agents.internal import registry_of
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import SubflowsError, UsageError
from subflows.core.values import as_text
from subflows.graphs import documents
from subflows.graphs.graph import Interpreted
from subflows.graphs.problems import Problems
from subflows.graphs.visualflow.diagrams import Diagram
from subflows.graphs.visualflow.interpreter import Interpreter
from subflows.graphs.visualflow.offers import Offers
from subflows.graphs.visualflow.values import MISSING, Pins, as_object, at_path
from subflows.scripts.values import checked_input


class VisualFlow(Interpreted):
    """Making one raises `GraphError`, with every problem and its node.

    Args:
        find: Gives the document of the flow with an id, if there is one.
        sandbox: Run it under a script's limits.
    """

    def __init__(self, document: Any, find: Callable[[str], Any], origin: str, sandbox: bool) -> None:
        problems = Problems(origin)
        self._origin, self._sandbox = origin, sandbox
        self._main = main = Diagram(document, problems)
        self._document, self._documents = document, dict[str, Any]()
        self._diagrams = {main.id: main}
        unread = [main]
        while unread:
            for node in unread.pop().nodes.values():
                id = node.subflow_id
                if node.type != "subflow" or not (node.targets or node.sources or id) or id in self._diagrams:
                    continue
                if (found := find(id)) is None:
                    problems.add(f"node {node.id!r}", "subflowId", f"no file beside it holds the flow {id!r}.")
                    continue
                self._documents[id], self._diagrams[id] = found, Diagram(found, problems, f"subflow {id!r}")
                unread.append(self._diagrams[id])
        if main.is_agent:
            main.check_interface()
        problems.check()
        self.name = main.name or main.id or Path(origin).stem
        self.description = main.description
        self.is_agent = main.is_agent
        self._source = json.dumps([document, self._documents])

    @classmethod
    def from_file(cls, path: Path, document: Any, sandbox: bool, encoding: str | None = None) -> VisualFlow:
        @cache
        def neighbours() -> dict[str, Any]:
            found = {}
            for file in sorted(path.parent.iterdir()):
                with contextlib.suppress(SubflowsError):  # another program's file is no concern of this one
                    if file.suffix.lower() != ".json" or not file.is_file():
                        continue
                    other = as_object(documents.read(file, encoding))
                    if "nodes" in other and (other.get("id") not in found or file.stem == other["id"]):
                        found[str(other.get("id"))] = other
            return found

        return cls(document, lambda id: neighbours().get(id), str(path), sandbox)

    @classmethod
    def restore(cls, definition: dict[str, Any], name: str) -> VisualFlow:
        flow = cls(definition["visualflow"], definition["subflows"].get, name, definition["sandbox"])
        flow.name = name
        return flow

    @property
    def definition(self) -> dict[str, Any]:
        stored = {"visualflow": self._document, "subflows": self._documents, "sandbox": self._sandbox}
        return self._main.outline() | stored

    async def __call__(self, ctx: Context, input: Any = None) -> Any:
        if self._sandbox:
            internal.confine(ctx)
        registry = registry_of(ctx)
        offers = Offers(registry, self._origin, self._source)
        variables = self._variables(checked_input(input), list(registry.tools))
        return await Interpreter(ctx, self._main, self._diagrams, offers, variables).run()

    def _variables(self, input: Any, tools: list[str]) -> Pins:
        """Text, or a chat's `request` and `history`, become what the host of an agent flow passes."""
        if not isinstance(input, str | dict | None):
            raise UsageError(f"a flow's input is an object with its start's pins, or a prompt; got {input!r:.80}.")
        given = {"request": input, "history": []} if isinstance(input, str) else dict(input or {})
        if "request" in given and "prompt" not in given and (self.is_agent or "history" in given):
            context = {"task": given["request"], "messages": given.pop("history", [])}
            return {"prompt": given["request"], "tools": tools, "context": context} | given
        if self.is_agent and "prompt" in given:
            return {"request": given["prompt"]} | given
        return given

    def reply_in(self, result: Any) -> str:
        for path in ("response", "result.response", "result"):
            found = at_path(result, path)
            if found not in (MISSING, None, "") and (path != "result" or isinstance(found, str)):
                return as_text(found)
        return "" if self.is_agent else as_text(result)

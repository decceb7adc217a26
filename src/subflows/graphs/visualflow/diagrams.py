"""One VisualFlow file, read and checked: its nodes, and the edges of control and of data between them."""

from __future__ import annotations

import graphlib
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from subflows.graphs.problems import Problems
from subflows.graphs.visualflow.pure import PURE

AGENT_INTERFACE = "abstractcode.agent.v1"

STEPS = (
    "on_flow_start", "on_flow_end", "if", "sequence", "loop", "while", "for", "set_var", "set_vars", "set_var_property",
    "llm_call", "agent", "subflow", "tool_calls", "call_tool", "code", "answer_user", "ask_user", "wait_event",
    "wait_until", "emit_event", "add_message", "write_file",
)  # fmt: skip
UNREPEATABLE = ("get_random_element", "system_datetime")
"""Pure nodes that give another value each time. They run as jobs, so that a resume gets the same."""

_REFUSED = {
    "memory_": "it needs the memory that AbstractFramework keeps",
    "memact_": "it needs the memory that AbstractFramework keeps",
    "provider_models": "it asks a provider for its models. Give the list as a literal",
    "on_event": "triggers are the host's business. Start the flow from your own code",
    "on_schedule": "triggers are the host's business. Start the flow from your own code",
}


class _Loose(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


class Pin(_Loose):
    id: str
    type: str = "any"


class _Pins(_Loose):
    inputs: list[Pin] = []
    outputs: list[Pin] = []
    defaults: dict[str, Any] = Field(default={}, alias="pinDefaults")
    effect: dict[str, Any] = Field(default={}, alias="effectConfig")
    agent: dict[str, Any] = Field(default={}, alias="agentConfig")


class _Node(_Loose):
    id: str
    type: str
    data: dict[str, Any] = {}


class _Edge(_Loose):
    source: str
    source_pin: str = Field(alias="sourceHandle")
    target: str
    target_pin: str = Field(alias="targetHandle")


class _File(_Loose):
    id: str = ""
    name: str = ""
    description: str = ""
    interfaces: list[str] = []
    entry: str = Field(default="", alias="entryNode")
    nodes: list[_Node]
    edges: list[_Edge] = []


class Node:
    def __init__(self, id: str, type: str, data: dict[str, Any], pins: _Pins) -> None:
        self.id = id
        self.type = type
        self.data = data
        self.inputs = {pin.id: pin.type for pin in pins.inputs if pin.type != "execution"}
        self.outputs = [pin.id for pin in pins.outputs if pin.type != "execution"]
        self.handles = [pin.id for pin in pins.outputs if pin.type == "execution"]
        self.defaults = pins.defaults
        # An agent's system prompt counts only on its pin, as in the flow's own host.
        self.settings = pins.effect | {name: value for name, value in pins.agent.items() if name != "system"}
        has_control_pins = any(pin.type == "execution" for pin in (*pins.inputs, *pins.outputs))
        self.is_step = has_control_pins or (type in STEPS and type != "code")
        self.sources: dict[str, tuple[str, str]] = {}
        """For each wired input, the node and the pin that it comes from."""
        self.targets: dict[str, str] = {}
        """For each wired handle, the step that it leads to."""

    @property
    def subflow_id(self) -> str:
        return str(self.data.get("subflowId") or self.data.get("flowId") or "")


class Diagram:
    """Making one adds each of its problems. It may be run only if there were none."""

    def __init__(self, document: Any, problems: Problems, label: str = "") -> None:
        self._problems, self._label = problems, label
        file = problems.read(_File, document, label) or _File(nodes=[])
        self.id, self.name, self.description = file.id, file.name, file.description
        self.is_agent = AGENT_INTERFACE in file.interfaces
        self.nodes: dict[str, Node] = {}
        for each in file.nodes:
            if each.id in self.nodes:
                self._add(each.id, "another node has this id.")
            pins = problems.read(_Pins, each.data, self._place(each.id)) or _Pins()
            self.nodes[each.id] = Node(each.id, each.type, each.data, pins)
        wired = self._connect(file.edges)
        self.entry = self._entry(file.entry)
        for node in self.nodes.values():
            self._check_node(node, node.id in wired)
        self._check_cycles()

    def _place(self, id: str) -> str:
        return f"{self._label}, node {id!r}" if self._label else f"node {id!r}"

    def _add(self, id: str, message: str) -> None:
        self._problems.add(self._place(id), "", message)

    def _connect(self, edges: list[_Edge]) -> set[str]:
        wired = set()
        for edge in edges:
            source, target = self.nodes.get(edge.source), self.nodes.get(edge.target)
            if source is None or target is None:
                missing = edge.target if source else edge.source
                self._add(missing, "an edge names it, and there is no such node.")
                continue
            wired |= {source.id, target.id}
            origin = (source.id, edge.source_pin)
            if edge.target_pin == "exec-in":
                if source.targets.setdefault(edge.source_pin, target.id) != target.id:
                    self._add(source.id, f"two edges leave its {edge.source_pin!r}. Use a sequence.")
            elif target.sources.setdefault(edge.target_pin, origin) != origin:
                self._add(target.id, f"two edges lead into its {edge.target_pin!r}. Remove one.")
        return wired

    def _entry(self, named: str) -> Node | None:
        if named in self.nodes and self.nodes[named].is_step:
            return self.nodes[named]
        entered = {target for node in self.nodes.values() for target in node.targets.values()}
        return next((node for node in self.nodes.values() if node.is_step and node.id not in entered), None)

    def _check_node(self, node: Node, is_wired: bool) -> None:
        why = next((why for start, why in _REFUSED.items() if node.type.startswith(start)), None)
        is_known = node.type in STEPS if node.is_step else node.type in (*PURE, *UNREPEATABLE, "code")
        if not is_known and (is_wired or node is self.entry):
            self._add(node.id, f"{node.type!r} can't be run here: {why or 'it is no node type that is known'}.")
        memory = [node.defaults, node.settings, node.defaults.get("memory"), node.data.get("literalValue")]
        if any(isinstance(each, dict) and each.get("use_kg_memory") is True for each in memory):
            self._add(node.id, "use_kg_memory needs the knowledge graph that AbstractFramework keeps. Switch it off.")
        if is_wired and "'$ref': 'abstractsemantics:" in repr(node.data):
            self._add(node.id, "its schema refers to abstractsemantics, which only AbstractFramework has.")

    def _check_cycles(self) -> None:
        control = {node.id: node.targets.values() for node in self.nodes.values()}
        pure = [node for node in self.nodes.values() if not node.is_step]
        data = {node.id: [source for source, _ in node.sources.values()] for node in pure}
        for graph, what in ((control, "control. Use a loop node"), (data, "data. Keep the value in a variable")):
            try:
                graphlib.TopologicalSorter(graph).prepare()
            except graphlib.CycleError as error:
                self._add(error.args[1][0], f"it is in a cycle of {what}.")

    def check_interface(self) -> None:
        starts = [node for node in self.nodes.values() if node.type == "on_flow_start"]
        ends = [node for node in self.nodes.values() if node.type == "on_flow_end"]
        if not any({"prompt", "request"} & set(node.outputs) for node in starts):
            self._problems.add("", "interfaces", f"{AGENT_INTERFACE} needs an on_flow_start with the pin `prompt`.")
        if not any({"response", "result"} & node.inputs.keys() for node in ends):
            self._problems.add("", "interfaces", f"{AGENT_INTERFACE} needs an on_flow_end with the pin `response`.")

    def outline(self) -> dict[str, Any]:
        """Its steps and the order between them, in the shape of a graph. It is for drawing."""
        steps = [node for node in self.nodes.values() if node.is_step]
        edges = []
        for node in steps:
            for handle, target in node.targets.items():
                edges.append({"from": node.id, "to": target})
                if handle != "exec-out":
                    edges[-1]["condition"] = handle
        nodes = [{"id": node.id, "type": node.type, "name": str(node.data.get("label") or node.id)} for node in steps]
        return {"nodes": nodes, "edges": edges}

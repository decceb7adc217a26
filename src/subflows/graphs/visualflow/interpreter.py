"""One call of a flow: following its control edges, one step at a time, and reading its data edges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from anyio.lowlevel import checkpoint

from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import GraphError, LimitError, error_text
from subflows.core.results import cause_of
from subflows.graphs.visualflow.diagrams import Diagram, Node
from subflows.graphs.visualflow.effects import Effects
from subflows.graphs.visualflow.offers import Offers
from subflows.graphs.visualflow.pure import PURE, Given, context_of
from subflows.graphs.visualflow.values import MISSING, Pins, as_object, at_path, fresh, listed, text_of, with_path

MAX_LAPS = 10_000

_REPLACE_THE_CARRY = ("agent", "code")
_EMPTY = {"boolean": False, "number": 0, "string": ""}


class _Ended(BaseException):
    """An `on_flow_end` was reached, at whatever depth of loops."""

    def __init__(self, result: Pins) -> None:
        self.result = result


class Interpreter:
    """Invariant: no value is changed in place but `_variables` itself, so values are shared without copies."""

    def __init__(
        self, ctx: Context, diagram: Diagram, others: Mapping[str, Diagram], offers: Offers, input: Pins
    ) -> None:
        self._ctx = ctx
        self._diagram = diagram
        self._others = others
        self._offers = offers
        self._input = input
        self._variables = dict(input)
        self._effects = Effects(ctx, offers, self._variables)
        self._outputs: dict[str, Any] = {}  # the latest of each step
        self._carry: Pins = dict(input)
        self._last: Pins = {}

    async def run(self) -> Pins:
        try:
            await self._follow(self._diagram.entry)
        except _Ended as ended:
            return ended.result
        leftover = {pin: value for pin, value in self._last.items() if value is not None and pin != "result"}
        return {"success": True, "result": leftover}

    async def _follow(self, node: Node | None) -> None:
        """Until no edge leads on."""
        while node is not None:
            await checkpoint()
            internal.emit(self._ctx, "node.started", {"node": node.id})
            ending: Pins = {"node": node.id, "status": "completed", "keys": [], "error": None}
            try:
                handle = await self._step(node)
            except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
                ending |= {"status": "failed", "error": error_text(error)}
                raise self._failure(node, error) from error
            except Exception as error:
                ending |= {"status": "failed", "error": error_text(error)}
                raise
            except _Ended:
                raise
            except BaseException:
                ending["status"] = "cancelled"
                raise
            finally:
                internal.emit(self._ctx, "node.ended", ending)
            node = self._after(node, handle)

    def _after(self, node: Node, handle: str) -> Node | None:
        return self._diagram.nodes.get(node.targets.get(handle, ""))

    def _failure(self, node: Node, error: Exception) -> GraphError:
        return GraphError(f"flow {self._diagram.name or self._diagram.id!r}: node {node.id!r} ({node.type}): {error}")

    # Data

    async def _pins(self, node: Node) -> Pins:
        pins = {}
        for pin in dict.fromkeys([*node.inputs, *node.sources, *node.defaults]):
            if pin in node.sources:
                value = await self._read(*node.sources[pin])
            else:
                value = fresh(node.defaults.get(pin, MISSING))
            if value is not MISSING:
                pins[pin] = value
        return pins

    async def _read(self, id: str, pin: str) -> Any:
        source = self._diagram.nodes[id]
        output = self._outputs.get(id, MISSING) if source.is_step else await self._evaluate(source)
        if isinstance(output, dict) and pin in output:
            return output[pin]
        return output if pin in ("result", "output") else MISSING

    async def _evaluate(self, node: Node) -> Any:
        pins = await self._pins(node)
        if node.type not in PURE:
            return await getattr(self._effects, node.type)(node, pins)
        if node.inputs:  # an old default of a pin that is gone is no part
            pins = {pin: value for pin, value in pins.items() if pin in node.inputs or pin in node.sources}
        try:
            return PURE[node.type](Given(pins, node.data, self._variables))
        except (ValueError, TypeError, ArithmeticError, AttributeError) as error:
            raise self._failure(node, error) from error

    # Steps

    async def _step(self, node: Node) -> str:
        """Gives the handle that control leaves by."""
        if node.type == "while":
            return await self._while(node)
        pins = self._carry | await self._pins(node)
        match node.type:
            case "on_flow_start":
                self._outputs[node.id] = self._carry = self._start(node)
            case "on_flow_end":
                raise _Ended({"success": True} | ({pin: pins.get(pin) for pin in node.inputs} or pins))
            case "if":
                branch = "true" if pins.get("condition") else "false"
                self._outputs[node.id] = self._carry = {"branch": branch, "condition": branch == "true"}
                return branch
            case "sequence":
                for handle in sorted(node.targets, key=lambda handle: (len(handle), handle)):
                    await self._follow(self._after(node, handle))
                return ""
            case "loop":
                return await self._laps(node, "item", listed(pins.get("items")))
            case "for":
                return await self._laps(node, "i", _numbers(pins))
            case _:
                output = self._outputs[node.id] = self._last = await self._perform(node, pins)
                if node.type in _REPLACE_THE_CARRY:
                    self._carry = output
                if node.type == "code" and "exec-out" not in node.targets:
                    return text_of(output.get("branch")).lower()
        return "exec-out"

    def _start(self, node: Node) -> Pins:
        outputs = {pin: self._input.get(pin, fresh(node.defaults.get(pin))) for pin in node.outputs}
        return outputs or dict(self._input)

    async def _laps(self, node: Node, pin: str, items: list[Any]) -> str:
        for index, item in enumerate(items):
            await self._lap(node, {pin: item, "index": index, "total": len(items)})
        return "done"

    async def _while(self, node: Node) -> str:
        for index in itertools.count():
            if not (self._carry | await self._pins(node)).get("condition"):
                break
            if index == MAX_LAPS:
                raise LimitError(f"node {node.id!r} has run {MAX_LAPS:,} laps. Give it a condition that ends it.")
            await self._lap(node, {"index": index, "item": self._carry.get("item", self._carry)})
        return "done"

    async def _lap(self, node: Node, outputs: Pins) -> None:
        self._outputs[node.id] = outputs
        self._carry = self._carry | outputs
        await self._follow(self._after(node, "loop"))

    async def _perform(self, node: Node, pins: Pins) -> Pins:
        match node.type:
            case "set_var":
                return self._set(pins.get("name"), pins.get("value", _EMPTY.get(node.inputs.get("value", ""))))
            case "set_vars":
                updates = as_object(pins.get("updates"))
                for name, value in updates.items():
                    self._set(name, value)
                return {"updates": updates}
            case "set_var_property":
                old = at_path(self._variables, pins.get("name"))
                changed = with_path(as_object(old), text_of(pins.get("key")), pins.get("value"))
                return self._set(pins.get("name"), changed)
            case "subflow":
                return await self._subflow(node, pins)
        outputs: Pins = await getattr(self._effects, node.type)(node, pins)
        return outputs

    def _set(self, name: Any, value: Any) -> Pins:
        name = text_of(name).strip()
        if not name or name.startswith("_"):
            raise ValueError(f"a variable needs a name that does not begin with _; got {name!r}")
        self._variables.update(with_path(self._variables, name, value))
        return {"value": value}

    async def _subflow(self, node: Node, pins: Pins) -> Pins:
        given = {pin: pins[pin] for pin in node.inputs if pin in pins and pin != "inherit_context"}
        if isinstance(given.get("input"), dict):
            given = given.pop("input") | given
        if pins.get("inherit_context", node.settings.get("inherit_context")):
            own = context_of(given)
            given["context"] = own["context"] | {"messages": context_of(self._variables)["messages"] + own["messages"]}

        async def subflow(ctx: Context) -> Pins:
            return await Interpreter(ctx, self._others[node.subflow_id], self._others, self._offers, given).run()

        outcome = await self._ctx.workflow(self._effects.name_for(node), subflow)
        # A child's own broken node ends only that child, whose job shows as failed. A failed model call ends all.
        is_broken = isinstance(cause_of(outcome), GraphError)
        result = {"success": False, "error": outcome.error} if is_broken else outcome.unwrap()
        return _subflow_outputs(result.get("result", result), [pin for pin in node.outputs if pin != "output"])


def _subflow_outputs(whole: Any, pins: list[str]) -> Pins:
    if isinstance(whole, dict):
        return {"output": whole} | {pin: whole.get(pin) for pin in pins}
    if len(pins) == 1:
        return {"output": whole, pins[0]: whole}
    return {"output": whole} | dict.fromkeys(pins)


def _numbers(pins: Pins) -> list[float]:
    start, end = float(pins.get("start") or 0), float(pins.get("end") or 0)
    step = 1.0 if pins.get("step") is None else float(pins["step"])
    if not step:
        raise ValueError("its step can't be 0")
    count = max(math.ceil((end - start) / step), 0)
    if count > MAX_LAPS:
        raise ValueError(f"it has over {MAX_LAPS:,} laps")
    return [start + index * step for index in range(count)]

"""The steps that reach the world: models, tools, code, people and time. Each does so as a job with a stable name."""

from __future__ import annotations

import datetime
import json
import locale
import math
import random
from collections import Counter
from typing import Any

from subflows.agents.internal import start_one_turn, tool_calls_of
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import UsageError
from subflows.core.results import Result
from subflows.graphs.visualflow.diagrams import Node
from subflows.graphs.visualflow.offers import Offers
from subflows.graphs.visualflow.pure import context_of, element
from subflows.graphs.visualflow.values import Pins, as_object, compact, listed, parsed_if_text, text_of
from subflows.scripts import Script

_SECONDS = {"minutes": 60, "hours": 3600}
_MAX_ITERATIONS = 20
_BOUNDS = (
    "pattern", "minItems", "maxItems", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "multipleOf", "uniqueItems",
)  # fmt: skip


class Effects:
    """Those of one call of a flow. Each public method is named after a node type, and gives that node's outputs."""

    def __init__(self, ctx: Context, offers: Offers, variables: Pins) -> None:
        self._ctx = ctx
        self._offers = offers
        self._variables = variables
        self._runs: Counter[str] = Counter()

    def name_for(self, node: Node) -> str:
        """One thing runs at a time, so a node's nth run is the same one after a resume."""
        self._runs[node.id] += 1
        return node.id if self._runs[node.id] == 1 else f"{node.id}#{self._runs[node.id]}"

    # Models

    def _request(self, node: Node, pins: Pins) -> tuple[Pins, Any, Any]:
        """The node's settings, its schema, and the options of its agent."""
        given = node.settings | {name: value for name, value in pins.items() if value not in (None, "")}
        schema = given.get("resp_schema") or given.get("response_schema") or given.get("outputSchema")
        if isinstance(schema, dict) and "enabled" in schema:
            schema = schema.get("jsonSchema") if schema["enabled"] else None
        given["use_context"] = bool(given.get("use_context", given.get("include_context")))
        context = given.get("context")
        if not (isinstance(context, dict) and isinstance(context.get("messages"), list)):
            context = context_of(self._variables) if given["use_context"] else {"messages": []}
        turns = [each for each in context["messages"] if isinstance(each, dict)]
        systems = [given.get("system"), *(each.get("content") for each in turns if each.get("role") == "system")]
        temperature, seed = _number(given.get("temperature")), _number(given.get("seed"))
        sampling = {}
        if temperature is not None and temperature >= 0:
            sampling["temperature"] = temperature
        if seed is not None and seed >= 0:  # -1 means none
            sampling["seed"] = int(seed)
        options = {
            "system": "\n\n".join(filter(None, map(text_of, systems))),
            "model": self._offers.model(given.get("provider"), given.get("model")),
            "tools": self._offers.tools(given.get("tools")),
            "history": [_turn(each) for each in turns if each.get("role") != "system"],
            "sampling": sampling,
        }
        schema = _loosened(schema) if isinstance(schema, dict) else None
        return given, schema, {name: each for name, each in options.items() if each}

    def _remember(self, *messages: Pins) -> Pins:
        context = context_of(self._variables)
        self._variables["context"] = context["context"] | {"messages": [*context["messages"], *messages]}
        return context_of(self._variables)

    async def llm_call(self, node: Node, pins: Pins) -> Pins:
        given, schema, options = self._request(node, pins)
        name, prompt = self.name_for(node), text_of(given.get("prompt"))
        if schema is None and "tools" in options:
            result = await start_one_turn(self._ctx, name, prompt, options)
            whole = json.loads(result.unwrap())
        else:
            options.pop("tools", None)
            result = await self._ctx.agent(name, prompt, schema, **options)
            whole = {"content": result.unwrap(), "tool_calls": []}
        if schema is not None:
            whole = {"content": result.text, "data": result.output, "tool_calls": []}
        if given["use_context"]:
            self._remember({"role": "user", "content": prompt}, {"role": "assistant", "content": whole["content"]})
        response = whole["content"] if schema is None else compact(result.output)
        outputs = {"response": response, "data": whole.get("data"), "tool_calls": whole["tool_calls"]}
        return outputs | {"success": True, "meta": _meta(result), "result": whole}

    async def agent(self, node: Node, pins: Pins) -> Pins:
        """The schema goes with the agent's own requests, so no second one is paid to reformat its answer."""
        given, schema, options = self._request(node, pins)
        prompt = text_of(given.get("prompt"))
        if "task" in node.inputs and "prompt" not in node.inputs:  # older files name the pin so
            prompt = text_of(given.get("task", prompt))
        max_turns = max(int(_number(given.get("max_iterations")) or _MAX_ITERATIONS), 1)
        cap = self._ctx.limits.max_turns or math.inf
        name = self.name_for(node)
        failed_row = internal.earlier_row(self._ctx, name)
        handle = self._ctx.agent(name, prompt, schema, max_turns=int(min(max_turns, cap)), **options)
        if failed_row is not None and failed_row.status == "failed" and failed_row.error_kind != "budget":
            internal.repeat_failure(handle, failed_row)  # the flow has gone on from that failure
        result = await handle
        if result.error_kind in ("budget", "cancelled"):
            result.unwrap()
        data = result.output if schema is not None else None
        response = f"The agent failed: {result.error}"
        if result.ok:
            response = text_of(result.output).strip() if schema is None else compact(data)
        turn = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        if given["use_context"]:
            self._remember(*turn)
        steps = await tool_calls_of(handle) if "tools" in options else []
        scratchpad = {"task": prompt, "messages": [*options.get("history", ()), *turn], "steps": steps}
        outputs = {"response": response, "success": result.ok, "meta": _meta(result), "scratchpad": scratchpad}
        return outputs | {
            "data": data,
            "tool_calls": steps,
            "tool_results": steps,
            "result": outputs if data is None else data,
        }

    # Tools and code

    async def _call(self, node: Node, pins: Pins, call: Any) -> Pins:
        allowed = pins.get("allowed_tools", node.settings.get("allowed_tools"))
        call = as_object(call)
        name, arguments = text_of(call.get("name")), parsed_if_text(call.get("arguments")) or {}
        outcome = {"call_id": call.get("call_id") or "", "name": name, "success": False, "output": None}
        if isinstance(allowed, list) and name not in allowed:
            return outcome | {"error": f"the tool {name!r} is not allowed here"}
        if not self._offers.has_tool(name) or not isinstance(arguments, dict):
            return outcome | {"error": f"there is no tool {name!r} that takes these arguments"}
        try:
            handle = self._ctx.tool(self.name_for(node), name, self._offers.arguments(name, arguments))
        except UsageError as error:
            return outcome | {"error": str(error)}
        result = await handle
        return outcome | {"success": result.ok, "output": result.output, "error": result.error}

    async def tool_calls(self, node: Node, pins: Pins) -> Pins:
        results = [await self._call(node, pins, call) for call in listed(parsed_if_text(pins.get("tool_calls")))]
        return {"results": results, "success": all(each["success"] for each in results)}

    async def call_tool(self, node: Node, pins: Pins) -> Pins:
        outcome = await self._call(node, pins, parsed_if_text(pins.get("tool_call")))
        result = outcome["output"] if outcome["success"] else outcome["error"]
        return {"result": result, "success": outcome["success"]}

    async def write_file(self, node: Node, pins: Pins) -> Pins:
        content, path = pins.get("content"), text_of(pins.get("file_path"))
        if isinstance(content, dict | list):
            content = json.dumps(content, ensure_ascii=False, indent=2)
        text = text_of(content)
        if not self._offers.has_tool("write_file"):
            raise ValueError(f"the session can't write {path!r}. Give it file_tools(root, writable=True), or --write.")
        arguments = self._offers.arguments("write_file", {"file_path": path, "content": text})
        (await self._ctx.tool(self.name_for(node), "write_file", arguments)).unwrap()
        return {"file_path": path, "bytes": len(text.encode(errors="replace"))}

    async def code(self, node: Node, pins: Pins) -> Pins:
        function = text_of(node.data.get("functionName")).strip() or "transform"
        entry = f"async def main(unused_context, given):\n    return [{function}(given)]"
        script = Script(f"{text_of(node.data.get('code'))}\n\n\n{entry}\n", node.id)
        (value,) = (await self._ctx.workflow(self.name_for(node), script, pins)).unwrap()
        return {"output": value, "result": value, "success": True} | as_object(value)

    # People and time

    async def answer_user(self, node: Node, pins: Pins) -> Pins:
        message, level = text_of(pins.get("message")), pins.get("level") or node.settings.get("level") or "message"
        self._ctx.emit("answer_user", {"text": message, "level": level})
        return {"message": message}

    async def ask_user(self, node: Node, pins: Pins) -> Pins:
        question = text_of(pins.get("prompt")).strip() or text_of(pins.get("event_key")).strip() or "Please answer."
        choices, schema = list(map(text_of, listed(pins.get("choices")))), None
        if choices and node.settings.get("allowFreeText") is False:
            schema = {"type": "string", "enum": choices}
        elif choices:
            question += "".join(f"\n- {choice}" for choice in choices)
        return {"response": (await self._ctx.ask(self.name_for(node), question, schema)).unwrap()}

    async def wait_event(self, node: Node, pins: Pins) -> Pins:
        return {"event_data": await self.ask_user(node, pins)}

    async def wait_until(self, node: Node, pins: Pins) -> Pins:
        duration, unit = pins.get("duration", node.settings.get("duration")), node.settings.get("durationType")
        if unit == "timestamp":
            until = datetime.datetime.fromisoformat(text_of(duration))
            timer = self._ctx.sleep(self.name_for(node), until=until.replace(tzinfo=until.tzinfo or datetime.UTC))
        else:
            timer = self._ctx.sleep(self.name_for(node), max(_number(duration) or 0, 0) * _SECONDS.get(str(unit), 1))
        (await timer).unwrap()
        return {}

    async def emit_event(self, node: Node, pins: Pins) -> Pins:
        payload = pins.get("payload")
        if not isinstance(payload, dict):
            payload = {} if payload is None else {"value": payload}
        self._ctx.emit(text_of(pins.get("name") or node.settings.get("name")).strip() or "event", payload)
        return {}

    async def add_message(self, node: Node, pins: Pins) -> Pins:
        now = await self.system_datetime(node, pins)
        message = {"role": text_of(pins.get("role")) or "user", "content": text_of(pins.get("content"))}
        stamp = {"timestamp": now.get("iso"), "metadata": {"message_id": f"{node.id}-{self._runs[node.id]}"}}
        return {"message": message | stamp, **self._remember(message | stamp)}

    async def system_datetime(self, node: Node, pins: Pins) -> Pins:
        now: Pins = (await self._ctx.step(self.name_for(node), _now, key=internal.run_id_of(self._ctx))).unwrap()
        return now

    async def get_random_element(self, node: Node, pins: Pins) -> Pins:
        share = (await self._ctx.step(self.name_for(node), _draw, key=internal.run_id_of(self._ctx))).unwrap()
        return element(pins, share % 1 * len(listed(pins.get("array"))))


async def _now() -> dict[str, Any]:
    now = datetime.datetime.now().astimezone()
    minutes = (now.utcoffset() or datetime.timedelta()) // datetime.timedelta(minutes=1)
    return {
        "iso": now.isoformat(),
        "timezone": now.tzname(),
        "utc_offset_minutes": minutes,
        "locale": locale.getlocale()[0],
    }


async def _draw() -> float:
    return random.random()


def _loosened(schema: Any) -> Any:
    """A flow's own host holds an answer only to its types, keys and choices. Bounds are told to the model as text."""
    if not isinstance(schema, dict):
        return schema
    loose = {name: value for name, value in schema.items() if name not in _BOUNDS}
    if bounds := ", ".join(f"{name}: {compact(schema[name])}" for name in _BOUNDS if name in schema):
        loose["description"] = f"{text_of(schema.get('description'))} ({bounds})".strip()
    for name, inner in loose.items():
        if name in ("properties", "$defs", "definitions") and isinstance(inner, dict):
            loose[name] = {key: _loosened(each) for key, each in inner.items()}
        elif name in ("items", "additionalProperties", "anyOf", "oneOf", "allOf"):
            loose[name] = list(map(_loosened, inner)) if isinstance(inner, list) else _loosened(inner)
    return loose


def _number(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


def _turn(message: Pins) -> Pins:
    """A tool's result has no call here to belong to, so the user tells it."""
    role = "assistant" if message.get("role") == "assistant" else "user"
    return {"role": role, "content": text_of(message.get("content"))}


def _meta(result: Result[Any]) -> Pins:
    """Without its usage, which is nothing when a resume serves it, and would then change later prompts."""
    return {"schema": "abstractcode.agent.v1.meta", "version": 1, "job": result.name}

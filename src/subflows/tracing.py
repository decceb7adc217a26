"""Runs as OpenTelemetry spans, under the GenAI conventions. Needs the extra `traces`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from subflows.core.errors import ProviderError, UsageError, error_text, how_to_install
from subflows.core.jobs.tree import Job, Run
from subflows.core.usage import Usage
from subflows.models.protocol import Message, Reply, Request
from subflows.models.search import WEB_SEARCH

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

_PROVIDERS = {
    "azure": "azure.ai.openai", "azure_ai": "azure.ai.inference", "bedrock": "aws.bedrock", "gemini": "gcp.gemini",
    "ollama_chat": "ollama", "vertex_ai": "gcp.vertex_ai", "watsonx": "ibm.watsonx.ai", "xai": "x_ai",
    "cohere_chat": "cohere", "moonshot": "moonshot_ai", "vertex_ai_beta": "gcp.vertex_ai",
}  # fmt: skip
_FAMILIES = {"gpt-": "openai", "claude-": "anthropic", "local": "local"}
_FINISH_REASONS = {"refusal": "content_filter", "empty": "stop", "paused": "pause_turn"}
_NOTED = {
    "job.started",
    "job.retrying",
    "job.compacted",
    "run.paused",
    "run.continued",
    "output.rejected",
    "attachment.cut",
}

_Key = tuple[Job, str | None]
"""A job with `None` for its own span, `""` for its model call, or the id of a tool call."""


class Traces:
    """For `Session(traces=...)`: a span for each run, job, model call and tool call.

    Args:
        tracer_provider: Where spans go; by default, OpenTelemetry's global provider.
        content: Also record prompts, answers, tool arguments, log lines and the text of errors.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None, content: bool = False) -> None:
        if not find_spec("opentelemetry") or not find_spec("opentelemetry.trace"):
            raise UsageError(f"Traces needs OpenTelemetry. {how_to_install('traces')}")
        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise UsageError(f"Traces takes a TracerProvider; got {type(tracer_provider).__name__}.")
        if not isinstance(content, bool):
            raise UsageError(f"content must be True or False; got {content!r}.")
        from opentelemetry import context, trace

        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("subflows", version("subflows"), tracer_provider)
        self._content = content
        self._open: dict[Run, dict[_Key, Span]] = {}

    def observe(self, type: str, job: Job, time: float, data: Mapping[str, Any] | None) -> None:
        """The session calls this for each event. It is not part of the public API."""
        if type == "run.started":
            self._open[job.run] = {}
        if job.run in self._open:
            self._observe(type, job, int(time * 1e9), data or {})

    def _observe(self, type: str, job: Job, at: int, data: Mapping[str, Any]) -> None:
        spans = self._open[job.run]
        if type in ("run.started", "job.queued"):
            self._start_job(job, at)
        elif (own := spans.get((job, None))) is None:
            return
        elif type == "call.started":
            self._start_call(job, at, data["provider"], data["model"], data["request"])
        elif type == "tool.started":
            self._start_tool(job, at, data)
        elif type == "call.ended":
            self._enter(own)
            self._end_call(spans.pop((job, "")), at, data["reply"], data["error"])
        elif type == "tool.ended" and (span := spans.pop((job, data["call_id"]), None)) is not None:
            self._enter(own)
            self._end_tool(span, job, at, data)
        elif type in ("job.ended", "run.ended"):
            self._end_job(spans.pop((job, None)), job, at)
        elif type in _NOTED:
            own.add_event(f"subflows.{type}", timestamp=at)
        elif type == "log" and self._content:
            own.add_event("subflows.log", {"subflows.message": data["message"]}, at)
        if type in ("run.ended", "run.parked"):
            status = "paused" if type == "run.parked" else "cancelled"
            for span in reversed(self._open.pop(job.run).values()):
                span.set_attribute("subflows.status", status)
                span.end(at)

    def _start(self, key: _Key, parent: Job | None, name: str, at: int, attributes: dict[str, Any]) -> Span:
        job, part = key
        spans = self._open[job.run]
        above = None if parent is None else self._trace.set_span_in_context(spans[parent, None])
        kind = self._trace.SpanKind.CLIENT if part == "" else self._trace.SpanKind.INTERNAL
        attributes = {"subflows.run.id": job.run.id, "subflows.job.path": job.parent and job.path, **attributes}
        span = spans[key] = self._tracer.start_span(name, above, kind, _present(attributes), start_time=at)
        return span

    def _enter(self, span: Span) -> None:
        """Put the user's own spans under this one. A job's context ends with it, so nothing needs detaching."""
        self._context.attach(self._trace.set_span_in_context(span))

    def _fail(self, span: Span, type: str, message: str | None) -> None:
        if type == "cancelled":  # asked for, so not an error
            span.set_attribute("subflows.status", type)
        else:
            span.set_attribute("error.type", type)
            span.set_status(self._trace.StatusCode.ERROR, message if self._content else None)  # it may quote a model

    def _start_job(self, job: Job, at: int) -> None:
        attributes: dict[str, Any] = {"subflows.job.kind": job.kind}
        operation: str = job.kind
        if job.kind in ("agent", "workflow"):
            operation = f"invoke_{job.kind}"
            attributes["gen_ai.operation.name"] = operation
            attributes["gen_ai.agent.name"] = job.name
            attributes["gen_ai.conversation.id"] = job.id
        span = self._start((job, None), job.parent, f"{operation} {job.name}", at, attributes)
        if job.context is not None:
            job.context.run(self._enter, span)

    def _end_job(self, span: Span, job: Job, at: int) -> None:
        assert job.ending is not None
        result = job.ending
        span.set_attributes({"subflows.status": result.status, "subflows.reused": job.reused})
        if job.kind in ("agent", "workflow"):
            span.set_attributes(_usage(result.usage, "subflows"))  # under gen_ai, backends would count it twice
        if result.error_kind is not None:
            self._fail(span, result.error_kind, result.error)
        span.end(at)

    def _start_call(self, job: Job, at: int, provider: str | None, model: str | None, request: Request) -> None:
        if provider is None:
            provider, model = _split(model or request.model)
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": request.max_output_tokens,
            "gen_ai.output.type": "text" if request.output_schema is None else "json",
            "gen_ai.conversation.id": job.id,
        }
        name = f"chat {model}" if model else "chat"
        span = self._start((job, ""), job, name, at, attributes)
        if self._content and span.is_recording():
            span.set_attribute("gen_ai.input.messages", _json([_message(each) for each in request.messages]))
            if request.system:
                span.set_attribute("gen_ai.system_instructions", _json([_text(request.system)]))
            if tools := _tools(request):
                span.set_attribute("gen_ai.tool.definitions", _json(tools))
        self._enter(span)

    def _end_call(self, span: Span, at: int, reply: Reply | None, error: BaseException | None) -> None:
        if isinstance(reply, Reply):
            span.set_attribute("gen_ai.response.finish_reasons", [_finish_reason(reply)])
            if reply.provider_calls:
                span.set_attribute("subflows.provider_calls", [call.name for call in reply.provider_calls])
            if reply.usage is not None:
                span.set_attributes(_usage(reply.usage, "gen_ai"))
            if self._content and span.is_recording():
                span.set_attribute("gen_ai.output.messages", _json([_message(_as_message(reply))]))
        else:
            self._fail_call(span, error)
        span.end(at)

    def _fail_call(self, span: Span, error: BaseException | None) -> None:
        if not isinstance(error, ProviderError) or error.billed:  # else the model never began
            span.set_attribute("gen_ai.response.finish_reasons", ["error"])
        if isinstance(error, ProviderError):
            if error.usage is not None:
                span.set_attributes(_usage(error.usage, "gen_ai"))
            self._fail(span, str(error.status or type(error).__name__), error_text(error))
        elif isinstance(error, Exception):
            self._fail(span, type(error).__name__, error_text(error))
        else:
            self._fail(span, "cancelled", None)

    def _start_tool(self, job: Job, at: int, data: Mapping[str, Any]) -> None:
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.agent.name": job.name,
            "gen_ai.conversation.id": job.id,
            "gen_ai.tool.name": data["tool"],
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": data["call_id"],
            "gen_ai.tool.call.arguments": data["arguments"] if self._content else None,
        }
        self._enter(self._start((job, data["call_id"]), job, f"execute_tool {data['tool']}", at, attributes))

    def _end_tool(self, span: Span, job: Job, at: int, data: Mapping[str, Any]) -> None:
        if data["error"] == "cancelled":
            self._fail(span, "cancelled", None)
        elif data["error"] is not None:
            self._fail(span, "tool_error", data["error"])
        elif self._content:
            for message in reversed(job.details().messages or ()):
                if message.get("tool_call_id") == data["call_id"]:
                    span.set_attribute("gen_ai.tool.call.result", message["content"])
                    break
        span.end(at)


def _present(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def _split(name: str | None) -> tuple[str, str | None]:
    """A litellm name as the conventions' provider and model."""
    if name is None:
        return "custom", None
    provider, _, model = name.partition("/")
    if model and not name.startswith("local:"):
        return provider, model
    return next((maker for start, maker in _FAMILIES.items() if name.startswith(start)), "custom"), name


def _usage(usage: Usage, space: str) -> dict[str, Any]:
    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read.input_tokens": usage.cache_read_tokens or None,
        "cache_write.input_tokens": usage.cache_write_tokens or None,
        "reasoning.output_tokens": usage.reasoning_tokens or None,
    }
    tokens = {f"{space}.usage.{name}": count for name, count in counts.items()}
    return _present({**tokens, "subflows.usage.cost": usage.cost if usage.cost_known else None})


def _finish_reason(reply: Reply) -> str:
    if reply.tool_calls and reply.finish == "stop":
        return "tool_call"
    return _FINISH_REASONS.get(reply.finish, reply.finish)


def _tools(request: Request) -> list[dict[str, Any]]:
    """Only by name, since their schemas would be repeated in every span."""
    tools = [{"type": "function", "name": tool["function"]["name"]} for tool in request.tools]
    if request.web_search is not None:
        tools.append({"type": WEB_SEARCH, "name": WEB_SEARCH})
    return tools


def _as_message(reply: Reply) -> Message:
    calls = [{"id": call.id, "function": asdict(call)} for call in reply.tool_calls]
    return {
        "role": "assistant",
        "content": reply.text,
        "tool_calls": calls,
        "provider_calls": list(map(asdict, reply.provider_calls)),
        "citations": list(map(asdict, reply.citations)),
    }


def _message(message: Message) -> dict[str, Any]:
    content = message["content"]
    if message["role"] == "tool":
        response = content if isinstance(content, str) else _parts(content)
        answer = {"type": "tool_call_response", "id": message["tool_call_id"], "response": response}
        return {"role": "tool", "parts": [answer]}
    parts = [part for call in message.get("provider_calls", ()) for part in _provider_call(call)]
    if content:
        parts += _parts(content)
        if citations := message.get("citations"):  # the conventions have no part for them, but let a part have more
            parts[-1]["citations"] = citations
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], _parsed(call["function"]["arguments"])
        parts.append({"type": "tool_call", "id": call["id"] or None, "name": name, "arguments": arguments})
    return {"role": message["role"], "parts": parts}


def _parts(content: str | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [_text(content)]
    return list(map(_part, content))


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    """An image or a PDF is without its content, which would be megabytes of base64."""
    if part["type"] == "text":
        return _text(part["text"])
    return {"type": "blob", "modality": "image" if part["type"] == "image_url" else "document"}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _provider_call(call: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    details = {"type": call["name"], "arguments": _parsed(call["arguments"])}
    yield {"type": "server_tool_call", "name": call["name"], "server_tool_call": details}
    if call["error"] is not None:
        outcome = {"type": call["name"], "error": call["error"]}
        yield {"type": "server_tool_call_response", "server_tool_call_response": outcome}


def _parsed(arguments: str) -> Any:
    """As the model wrote them, if they can't be written again as JSON."""
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return arguments
    return value


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()

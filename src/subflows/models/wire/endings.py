"""Whether a reply that has ended is an answer: its finish reason, its content, and the prompt that it was given."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Literal

from subflows.core.errors import ProviderError
from subflows.core.usage import Usage
from subflows.models.pricing.counts import Counts
from subflows.models.protocol import Reply, Request
from subflows.models.wire.failures import StreamError
from subflows.models.wire.tool_calls import is_json_object

ENDED_EARLY = "the stream ended before the model did"
NO_CALL_CAME = "the model stopped to call a tool, and no call came"

# Every provider's finish reasons, in lower case.
_STOPS = {"stop", "end_turn", "stop_sequence", "tool_use", "tool_call", "tool_calls", "complete", "completed"}
_LENGTHS = {"length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
_REFUSALS = {
    "blocklist", "content_filter", "content_filtered", "error_toxic", "guardrail_intervened", "image_recitation",
    "image_prohibited_content", "image_safety", "language", "model_armor", "prohibited_content", "recitation",
    "refusal", "safety", "sensitive", "spii",
}  # fmt: skip
_FAILURES = re.compile(
    r"error|fail|abort|cancel|timeout|malformed|invalid|missing|unexpected|insufficient|too_many|overload|interrupt"
    r"|incomplete|repetition|pause_turn|^other$"
)
_CONTEXT_STEP = 1024  # a context's size, and half of it, are multiples of this
_CONTEXT_SLACK = 8  # tokens that a server keeps from the start, or leaves free


def finish(reason: str, *, is_closed_set: bool = False) -> Literal["stop", "length", "refusal"]:
    """Raises `StreamError` for a reason that says that there is no reply.

    Servers of the chat format have many words for "stop". In a provider's own format, which `is_closed_set`, a reason
    that we don't know is a failure.
    """
    word = reason.lower()
    if word in _REFUSALS:
        return "refusal"
    if word in _LENGTHS:
        return "length"
    if word not in _STOPS and (is_closed_set or _FAILURES.search(word)):
        raise StreamError(f"the model stopped with {reason}")
    return "stop"


def is_plain_stop(reason: str) -> bool:
    word = reason.lower()
    return word not in _REFUSALS and word not in _LENGTHS and not _FAILURES.search(word)


def recover_answer(reply: Reply, request: Request, reasoning: str, count: Callable[[], Counts | None]) -> None:
    """Deal with a reply that reasoned and then said nothing.

    A server that holds the model to a schema from its first token may file all of the JSON under reasoning.
    """
    if reply.finish != "stop" or reply.tool_calls or reply.text.strip():
        return
    if request.output_schema is not None and is_json_object(reasoning):
        reply.text, reply.extra = reasoning.strip(), None
    elif reasoning or reply.extra or ((counts := count()) and counts.reasoning):
        reply.finish = "empty"


def check_prompt_was_read(request: Request, usage: Usage | None, model: str, *, is_ollama: bool) -> None:
    """Ollama cuts a prompt to its context and answers anyway. That shows as fewer tokens than the prompt has words."""
    if usage is None or usage.input_tokens < _CONTEXT_STEP - _CONTEXT_SLACK:
        return
    fills_a_context = (usage.input_tokens + _CONTEXT_SLACK) % _CONTEXT_STEP <= 2 * _CONTEXT_SLACK
    if not is_ollama and (usage.cache_read_tokens or not fills_a_context):
        return
    if _fewest_tokens(request) > usage.input_tokens * 1.1:
        raise ProviderError(
            f"the server cut the prompt for {model} to {usage.input_tokens:,} tokens, so its answer is not used. "
            "Shorten the prompt, or give the model a longer context (in Ollama, num_ctx or OLLAMA_CONTEXT_LENGTH).",
            retry=False,
            usage=usage,
        )


def _fewest_tokens(request: Request) -> int:
    texts = [request.system or ""]
    for message in request.messages:
        content = message.get("content") or ""
        texts += [content] if isinstance(content, str) else [part.get("text", "") for part in content]
    text = "\n".join(texts)
    unspaced = len(text) - len(text.encode("ascii", "ignore"))  # Chinese, say, has no words to count
    return max(len(text.split()), unspaced // 6)

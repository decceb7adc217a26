"""A high estimate of a request's input tokens, with no tokenizer."""

from __future__ import annotations

import json
import string
from collections.abc import Iterable

from subflows.models.protocol import Message, Request

_CHEAP = (string.ascii_lowercase + " ").encode()
_TOOL_PREAMBLE = 400  # what a provider adds to teach its model tools or JSON


def text_tokens(text: str) -> int:
    """Lower-case letters and spaces go three to a token, and every other byte counts as one."""
    data = text.encode("utf-8", "surrogatepass")
    dear = len(data.translate(None, _CHEAP))
    return dear + (len(data) - dear + 2) // 3


def message_tokens(messages: Iterable[Message]) -> int:
    """Images and PDFs are counted with the attachments."""
    total = 0
    for message in messages:
        total += 8
        for field, value in message.items():
            if field == "content" and isinstance(value, list):
                total += sum(text_tokens(part.get("text", "")) for part in value)
            elif field != "role" and value:
                total += text_tokens(value if isinstance(value, str) else json.dumps(value, default=str))
    return total


def request_tokens(request: Request, preamble: bool = True) -> int:
    total = 8 + text_tokens(request.system or "") + message_tokens(request.messages)
    if preamble and (request.tools or request.output_schema is not None):
        total += _TOOL_PREAMBLE + text_tokens(json.dumps([list(request.tools), request.output_schema]))
    return total


def likely_tokens(text: str) -> float:
    """A middling guess for a forecast, which does not read the text."""
    return len(text) / 4 if text.isascii() else len(text) / 2.5

"""A failed call as an error that names the provider, the status and the fix, and holds no key."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from subflows.core.errors import ProviderError

_SECRET_NAME = re.compile(r"key|token|secret|password|credential|auth|headers", re.IGNORECASE)
_URL_SECRET = re.compile(r"://[^/@\s]*?([^/@\s:]+)@|[?&][\w-]*(?:key|token|secret|sig)=([^&\s]+)", re.IGNORECASE)
_SHORTEST_SECRET = 6  # below this it is a placeholder, and hiding it would shred the message
_LONGEST_DETAIL = 500

_FIXES = {
    401: "Check the API key.",
    402: "Check the account's billing.",
    403: "Check that the API key may use this model.",
    404: "Check the model's name, and api_base if you set one.",
    408: "Try again, or raise the model's timeout.",
    413: "Shorten the prompt.",
    429: "Lower max_concurrency, or check the account's quota.",
}


def rejected(provider: str, model: str, status: int, detail: str, fix: str | None = None) -> ProviderError:
    """The error for an HTTP status. `detail` has been through `redact`."""
    fix = fix or _FIXES.get(status) or ("Try again later." if status >= 500 else "Check the request and its options.")
    return ProviderError(f"{provider} answered {status} for {model}: {detail}. {fix}", status=status)


def message_in(body: str) -> str:
    """The message in an error's JSON body, else the body."""
    try:
        found = json.loads(body)
    except ValueError:
        return body
    for field in ("error", "message"):
        if isinstance(found, dict):
            found = found.get(field, found)
    return found if isinstance(found, str) else body


def redact(text: str, options: Mapping[str, Any]) -> str:
    """Someone else's text as a short clause, without any secret of the options or the environment."""
    secrets = {secret for secret in (*_secrets(options), *_secrets(os.environ)) if len(secret) >= _SHORTEST_SECRET}
    for secret in sorted(secrets, key=len, reverse=True):
        for spelling in (secret, json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")):
            text = text.replace(spelling, "[redacted]")
    text = " ".join(text.split()).rstrip(".") or "no reason given"
    return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "…"


def _secrets(value: object, named_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in list(value.items()):
            yield from _secrets(item, named_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item, named_secret)
    elif isinstance(value, str):
        if named_secret:
            yield value.strip()
            yield value.strip().rpartition(" ")[2]  # the token of "Bearer <token>"
        for match in _URL_SECRET.finditer(value):
            yield match[1] or match[2]

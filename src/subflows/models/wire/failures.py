"""A failed call as an error that names the provider, the status and the fix, and holds no key."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from subflows.core.errors import ProviderError
from subflows.core.scheduling.tasks import SYSTEM_CLOCK
from subflows.core.secrets.values import Secrets
from subflows.models.wire.streams import MAX_REPLY, ErrorEvent, ReplyTooLarge, StreamError

_LONGEST_DETAIL = 500

_FIXES = {
    401: "Check the API key.",
    402: "Check the account's billing.",
    403: "Check that the API key may use this model.",
    404: "Check the model's name, and the address if you set one.",
    408: "Try again later.",
    413: "Shorten the prompt.",
    429: "Lower max_concurrency, or set the model's requests_per_minute.",
}

# What a status hides, as (words in the body, fix, lasting). None of these passes with another try. Gemini says
# "exceeded your current quota" of a limit per minute too, so only the quota's id tells the two apart.
_CAUSES = (
    (r"API_KEY_INVALID|invalid_api_key|API key (not valid|expired)|Incorrect API key", _FIXES[401], True),
    (
        r"insufficient_quota|billing_(hard_limit_reached|not_active)|credit balance is too low|monthly spend limit"
        r'|spend_limit_(reached|exceeded)|reached your [\w ]*API usage limits|"quotaId": *"\w*PerDay|, limit: 0\b',
        "Check the account's quota and billing.",
        True,
    ),
    (
        r"context_length_exceeded|exceed_context_size|maximum context length|exceeds? (the )?context (limit|window)"
        r"|exceeds the (available context|maximum number of tokens)|(prompt|input) is too long|Request too large for",
        _FIXES[413],
        False,
    ),
    (
        r'"(code|type)": *"(content_filter|content_policy_violation|invalid_prompt)"|requires moderation',
        "A content filter stopped it: reword the prompt.",
        False,
    ),
    (
        r"input length exceeds the context length",
        "Shorten the prompt, or give the model a longer context with num_ctx.",
        False,
    ),
    (
        r"(support|accept) (image|vision|multimodal)|image(_url| input)s? (is |are )?(not|only) supported"
        r"|not a multimodal model|unknown variant `image_url`",
        "Choose a model that can see images.",
        False,
    ),
    (r"stopped with MISSING_THOUGHT_SIGNATURE", "Continue a conversation on the model that began it.", False),
    (r"No endpoints found that", "Choose a model that takes this request.", False),
)
# The model wrote something that the server could not parse. Another try may work, and each one is paid for.
_GARBLED = re.compile(
    r'"code": *"(tool_use_failed|json_validate_failed|output_parse_failed)"|"failed_generation"'
    r"|(error parsing|failed to parse) (the )?tool call|Model produced invalid sequence",
    re.IGNORECASE,
)
# A 4xx that passes by itself.
_PASSING = re.compile(
    r"in[_-]flight[_ ](budget|requests)|rate[_ ]limit(ed|_error|[_ ]exceeded|[_ ]reached)|overloaded"
    r"|too many (concurrent )?requests|(at|over|insufficient) capacity|temporarily unavailable"
    r"|(try again|retry) (later|shortly)|model is (still |currently )?loading",
    re.IGNORECASE,
)
# The status that an error's `code`, `type` or `status` stands for, when it comes inside a 200.
_STATUSES = {
    400: ("invalid_request_error", "invalid_request", "bad_request", "badrequesterror", "invalid_argument",
          "failed_precondition", "validationexception", "invalid_image", "invalid_image_format", "image_too_large"),
    401: ("authentication_error", "unauthenticated"),
    402: ("billing_error", "payment_required"),
    403: ("permission_error", "permission_denied"),
    404: ("not_found_error", "not_found", "model_not_found"),
    413: ("request_too_large",),
    429: ("rate_limit_error", "rate_limit_exceeded", "too_many_requests", "resource_exhausted", "throttlingexception",
          "slow_down"),
    500: ("api_error", "server_error", "internal_error", "internal_server_error", "internal"),
    503: ("unavailable", "service_unavailable", "service_unavailable_error", "server_is_overloaded"),
    504: ("timeout_error", "deadline_exceeded"),
    529: ("overloaded_error",),
}  # fmt: skip
_STATUS_OF = {name: status for status, names in _STATUSES.items() for name in names}
_RETRY_DELAY = re.compile(r'"retryDelay": *"(\d+(?:\.\d+)?)s"')


@dataclass(frozen=True, slots=True, repr=False)
class Failures:
    """The errors of one model. Whatever someone else wrote is given raw, and loses its secrets here."""

    provider: str
    model: str
    options: Mapping[str, Any]

    def rejected(self, status: int, body: str, headers: Mapping[str, str]) -> ProviderError:
        """An HTTP error. `headers` ignores letter case."""
        said = f"{self.provider} answered {status} for {self.model}: {self._clause(body)}."
        return _classed(said, status, body, headers, billed=False)

    def inside(self, error: object, *, began: bool) -> ProviderError:
        """An error inside a 200, as its event's JSON or text. `began` says that some of the reply came before it."""
        body = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
        status = _status_in(body)
        if status is None and not _GARBLED.search(body):
            return self.broken(body, began=began)
        code = status or "an error"
        said = f"{self.provider} broke off its reply for {self.model} with {code}: {self._clause(body)}."
        return _classed(said, status, body, {}, billed=began)

    def of_stream(self, error: StreamError | ReplyTooLarge, *, began: bool) -> ProviderError:
        if isinstance(error, ReplyTooLarge):
            return self.too_large()
        if isinstance(error, ErrorEvent):
            return self.inside(error.args[0], began=began)
        return self.broken(str(error), began=began)

    def too_large(self) -> ProviderError:
        said = f"{self.provider} sent a reply for {self.model} that passed the size cap of {MAX_REPLY >> 20} MiB."
        return ProviderError(f"{said} Check that the server honours max_output_tokens.", retry=False)

    def broken(self, why: str, *, began: bool = False) -> ProviderError:
        """A connection that dropped, or a stream that ended early or with an error."""
        said = f"{self.provider} broke off its reply for {self.model}: {self._clause(why)}."
        if cause := _cause(why):
            return ProviderError(f"{said} {cause[0]}", lasting=cause[1], billed=began)
        return ProviderError(f"{said} Try again.", retry=True)

    def stalled(self) -> ProviderError:
        fix = "Try again; the host sets the model's stall_timeout."
        return ProviderError(f"{self.provider} timed out on {self.model}: it went silent. {fix}", retry=True)

    def unreachable(self, why: str) -> ProviderError:
        said = f"{self.provider} could not be reached for {self.model}: {self._clause(why)}."
        retry = "CERTIFICATE_VERIFY_FAILED" not in why
        return ProviderError(f"{said} Check the network, and the address if you set one.", retry=retry, billed=False)

    def unsent(self, why: str) -> ProviderError:
        said = f"{self.provider} could not be called for {self.model}: {self._clause(why)}."
        return ProviderError(f"{said} Check the model's credentials and options.", billed=False)

    def _clause(self, text: str) -> str:
        """Someone else's text as a short clause, without any secret of the options or the environment."""
        text = Secrets(self.options, os.environ, wary=True).hide(_message_in(text))
        text = " ".join(text.split()).rstrip(".") or "no reason given"
        return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "…"


def worth_another_try(refusal: ProviderError) -> ProviderError:
    """For a request that will be written differently the next time."""
    return ProviderError(str(refusal), status=refusal.status, retry=True, billed=False)


def _classed(said: str, status: int | None, body: str, headers: Mapping[str, str], *, billed: bool) -> ProviderError:
    """What the body says counts for more than the status."""
    if _GARBLED.search(body):  # first, since it quotes the model, which may have written anything
        return ProviderError(f"{said} Try again.", status=status, retry=True, lasting=False, billed=True)
    if cause := _cause(body):
        return ProviderError(f"{said} {cause[0]}", status=status, retry=False, lasting=cause[1], billed=billed)
    after = _retry_after(body, headers)
    is_passing = status in (400, 402, 409) and bool(_PASSING.search(body))
    if status is None or status >= 500 or is_passing or (status == 402 and after is not None):
        said = f"{said} Try again later."
        return ProviderError(said, status=status, retry=True, retry_after=after, lasting=False, billed=billed)
    fix = _FIXES.get(status, "Check the request and its options.")
    lasting = status in (401, 402, 403, 404)
    return ProviderError(f"{said} {fix}", status=status, retry_after=after, lasting=lasting, billed=billed)


def _status_in(body: str) -> int | None:
    error = _error_in(body)
    if isinstance(error, dict):
        for field in ("code", "status", "status_code", "http_status_code", "type"):
            value = str(error.get(field)).lower()
            if re.fullmatch(r"[45]\d\d", value):
                return int(value)
            if value in _STATUS_OF:
                return _STATUS_OF[value]
    return None


def _error_in(body: str) -> object:
    """The innermost error object of a JSON body."""
    try:
        found = json.loads(body)
    except (ValueError, RecursionError):
        return None
    if isinstance(found, list) and found:
        found = found[0]
    for field in ("response", "error"):
        if isinstance(found, dict) and isinstance(found.get(field), dict):
            found = found[field]
    return found


def _cause(body: str) -> tuple[str, bool] | None:
    return next(((fix, lasting) for words, fix, lasting in _CAUSES if re.search(words, body, re.IGNORECASE)), None)


def _retry_after(body: str, headers: Mapping[str, str]) -> float | None:
    delay = _RETRY_DELAY.search(body)
    after = headers.get("retry-after", "")
    for text, unit in ((headers.get("retry-after-ms", ""), 0.001), (after, 1), (delay[1] if delay else "", 1)):
        with suppress(ValueError):
            if 0 <= float(text) < math.inf:
                return float(text) * unit
    with suppress(ValueError, OverflowError):
        if then := parsedate_tz(after):
            now = parsedate_tz(headers.get("date", ""))  # the server's clock, since ours may be off
            return max(0.0, mktime_tz(then) - (mktime_tz(now) if now else SYSTEM_CLOCK.time()))
    return None


def _message_in(body: str) -> str:
    """The message in an error's JSON body, else the body."""
    found = _error_in(body)
    for field in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(field, found)
    return found if isinstance(found, str) else body

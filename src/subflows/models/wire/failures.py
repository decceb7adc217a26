"""What can go wrong with a call, as errors that name the provider, the status and the fix, and hold no key."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from subflows.core.errors import ProviderError
from subflows.core.scheduling.tasks import SYSTEM_CLOCK
from subflows.core.secrets.values import Secrets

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
        r"|exceeds the (available context|maximum number of tokens)|(prompt|input) (is )?too long|Request too large for"
        r"|too_many_prompt_tokens|Input Tokens Exceeded",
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
    (
        r'"(code|type)": *"(model_not_found|invalid_model|unknown_model)"|Model not found|Model Not Exist'
        r"|model identifier is invalid|supported API model names|is not a valid model ID|Invalid model name",
        _FIXES[404],
        True,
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
# Exceptions by the names of their classes, in aiohttp, httpx and httpx2. Importing all three would take long.
_UNREACHABLE = {
    "ClientConnectorError", "ClientHttpProxyError", "ConnectError", "ConnectionTimeoutError", "ConnectTimeout",
    "ProxyError",
}  # fmt: skip
_BROKEN = {
    "ClientError", "ConnectionError", "HttpProcessingError", "NetworkError", "RemoteProtocolError", "TimeoutError",
    "TimeoutException",
}  # fmt: skip


class WireError(Exception):
    """A call failed. The text may be someone else's and quote a key, so only `Failures.explain` shows it."""


class Unanswered(WireError):
    """No response came. Its cause is the error of the library that was to send the request."""


class Rejected(WireError):
    def __init__(self, status: int, body: str, headers: Mapping[str, str]) -> None:
        self.status = status
        self.body = body
        self.headers = headers


class WebPage(WireError):
    """The address leads to no API."""


class Stalled(WireError):
    """The reply did not grow for the model's `stall_timeout`."""


class ReplyTooLarge(WireError):
    """Its one argument is the cap."""


class StreamError(WireError):
    """The response held no whole reply."""


class ErrorEvent(StreamError):
    """The server sent an error in place of the rest. Its one argument is that event's data."""


@dataclass(frozen=True, slots=True, repr=False)
class Failures:
    """The errors of one model. Whatever someone else wrote is given raw, and loses its secrets here."""

    provider: str
    model: str
    options: Mapping[str, Any]

    def explain(self, error: WireError, *, began: bool) -> ProviderError:
        """`began` says that some of the reply came before the error."""
        match error:
            case Unanswered():
                return self._unanswered(error)
            case Rejected():
                return self.rejected(error.status, error.body, error.headers)
            case WebPage():
                fix = "Check its address, which usually ends in /v1."
                return ProviderError(f"{self.provider} answered with a web page. {fix}", lasting=True)
            case Stalled():
                fix = "Try again; the host sets the model's stall_timeout."
                return ProviderError(f"{self.provider} timed out on {self.model}: it went silent. {fix}", retry=True)
            case ReplyTooLarge():
                cap = f"the size cap of {error.args[0] >> 20} MiB"
                said = f"{self.provider} sent a reply for {self.model} that passed {cap}."
                return ProviderError(f"{said} Check that the server honours max_output_tokens.", retry=False)
            case ErrorEvent():
                return self.inside(error.args[0], began=began)
        return self._broken(str(error), began=began)

    def _unanswered(self, error: Unanswered) -> ProviderError:
        causes = list(_causes(error.__cause__))
        if response := next(filter(None, map(_rejection_in, causes)), None):
            return self.rejected(response.status, response.body, response.headers)
        why = reason_for(error)
        if is_unreachable(error):
            said = f"{self.provider} could not be reached for {self.model}: {self._clause(why)}."
            fix = "Check the network, and the address if you set one."
            return ProviderError(f"{said} {fix}", retry="CERTIFICATE_VERIFY_FAILED" not in why, billed=False)
        if "InvalidURL" in _class_names(error):  # its text is the address, which may hold a password
            return self.unsent("its address, or the proxy's, is not valid")
        if _class_names(error) & _BROKEN:
            return self._broken(why)
        return self.unsent(why)

    def rejected(self, status: int, body: str, headers: Mapping[str, str]) -> ProviderError:
        """An HTTP error. `headers` ignores letter case."""
        said = f"{self.provider} answered {status} for {self.model}: {self._clause(body)}."
        return _classed(said, status, body, headers, billed=False)

    def inside(self, error: object, *, began: bool) -> ProviderError:
        """An error inside a 200, as its event's JSON or text. `began` says that some of the reply came before it."""
        body = error if isinstance(error, str) else json.dumps(error, ensure_ascii=False)
        status = _status_in(body)
        if status is None and not _GARBLED.search(body):
            return self._broken(body, began=began)
        code = status or "an error"
        said = f"{self.provider} broke off its reply for {self.model} with {code}: {self._clause(body)}."
        return _classed(said, status, body, {}, billed=began)

    def _broken(self, why: str, *, began: bool = False) -> ProviderError:
        """A connection that dropped, or a stream that ended early or with an error."""
        said = f"{self.provider} broke off its reply for {self.model}: {self._clause(why)}."
        if cause := _cause(why):
            return ProviderError(f"{said} {cause[0]}", lasting=cause[1], billed=began)
        return ProviderError(f"{said} Try again.", retry=True)

    def unsent(self, why: str) -> ProviderError:
        said = f"{self.provider} could not be called for {self.model}: {self._clause(why)}."
        return ProviderError(f"{said} Check the model's credentials and options.", billed=False)

    def _clause(self, text: str) -> str:
        """Someone else's text as a short clause, without any secret of the options or the environment."""
        text = Secrets(self.options, os.environ, wary=True).hide(_message_in(text))
        text = " ".join(text.split()).rstrip(".") or "no reason given"
        return text if len(text) <= _LONGEST_DETAIL else text[:_LONGEST_DETAIL] + "…"


def is_unreachable(error: WireError) -> bool:
    return isinstance(error, Unanswered) and bool(_class_names(error) & _UNREACHABLE)


def reason_for(error: BaseException) -> str:
    """The text of the innermost error that has one. Libraries wrap each other's."""
    causes = list(_causes(error))
    return next(filter(None, map(str, reversed(causes))), type(causes[-1]).__name__)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while isinstance(error, Exception) and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}


def _rejection_in(error: BaseException) -> Rejected | None:
    """The response that an SDK or httpx raised an error for. litellm's own errors carry a made-up one."""
    kind = type(error)
    is_real = kind.__name__.endswith("HTTPStatusError") or kind.__module__.startswith(("anthropic", "openai"))
    response = getattr(error, "response", None)
    if not is_real or response is None:
        return None
    try:
        return Rejected(response.status_code, response.text, response.headers)
    except RuntimeError:  # a streamed body that was never read
        return Rejected(response.status_code, str(error), response.headers)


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

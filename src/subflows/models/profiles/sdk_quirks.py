"""What each of Anthropic's and OpenAI's models takes, from the makers' SDKs and model pages.

The first row whose pattern is found in a name applies. A name that is newer than its table gets the rules of the latest
models, which are the strictest, with limits that every current model has.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar


@dataclass(frozen=True, slots=True)
class Quirks:
    context_tokens: int | None
    max_output_tokens: int | None
    images: bool = True
    pdfs: bool = True
    takes_schema: bool = True
    takes_tools: bool = True
    can_be_forced: bool = True
    """It can be made to call a tool."""


@dataclass(frozen=True, slots=True)
class ClaudeQuirks(Quirks):
    thinking: Literal["budget", "adaptive", "always"] = "adaptive"
    """It thinks within a number of tokens, by an effort, or by an effort and with no way to turn it off."""
    binds_thinking: bool = False
    """See `bound_thinking.py`."""
    takes_sampling: bool = False
    efforts: Mapping[str, str] = field(default_factory=lambda: {"minimal": "low"})
    """The nearest effort that it has, for each that it lacks."""


@dataclass(frozen=True, slots=True)
class GptQuirks(Quirks):
    reasoning: Literal["never", "on request", "by default"] = "by default"
    """It takes sampling options only while it does not reason."""
    least_output_tokens: int = 16
    has_strict_tools: bool = True
    reports_cut_offs: bool = True
    has_responses: bool = True
    """Without it, the model is served only as chat completions."""


Q = TypeVar("Q", bound=Quirks)

_END = r"(?![-.]\d\b)"  # no minor version follows, though a date may
_BUDGET = ClaudeQuirks(200_000, 64_000, thinking="budget", takes_sampling=True)
_ADAPTIVE = ClaudeQuirks(1_000_000, 128_000)
_LATEST = replace(_ADAPTIVE, thinking="always", binds_thinking=True, can_be_forced=False)
# In this API, llama.cpp ignores a schema, and says that a reply which it cut off is completed.
_UNLISTED = GptQuirks(
    None,
    None,
    takes_schema=False,
    reasoning="on request",
    least_output_tokens=1,
    has_strict_tools=False,
    reports_cut_offs=False,
)

CLAUDE: Sequence[tuple[str, ClaudeQuirks]] = (
    (r"claude-3-7", replace(_BUDGET, takes_schema=False)),
    (r"claude-3", replace(_BUDGET, max_output_tokens=4096, takes_schema=False)),
    (rf"claude-(opus|sonnet)-4(-[01])?{_END}", replace(_BUDGET, max_output_tokens=32_000, takes_schema=False)),
    (r"claude-\w+-4[-.]5\b", _BUDGET),
    (r"claude-\w+-4[-.]6\b", replace(_ADAPTIVE, takes_sampling=True, efforts={"minimal": "low", "xhigh": "high"})),
    (rf"claude-opus-4[-.][78]\b|claude-(opus|sonnet)-5\b{_END}", _ADAPTIVE),
    (rf"claude-(fable|mythos)-(5\b{_END}|preview)", replace(_ADAPTIVE, thinking="always")),
    (r"claude-haiku-5[-.]5\b", replace(_ADAPTIVE, binds_thinking=True)),
    (r"claude-(fable|mythos)-5[-.][12]\b|claude-(opus|sonnet)-5[-.][56]\b", _LATEST),
    (r"claude", replace(_LATEST, context_tokens=200_000, max_output_tokens=64_000)),
    # Another maker's model, or a gateway's own name for one.
    (r"", replace(_BUDGET, context_tokens=None, max_output_tokens=None, takes_schema=False, can_be_forced=False)),
)

GPT: Sequence[tuple[str, GptQuirks]] = (
    (r"search-(preview|api)|audio|realtime|instruct|^o1-(mini|preview)", GptQuirks(None, None, has_responses=False)),
    (r"gpt-3\.5", GptQuirks(16_385, 4096, images=False, pdfs=False, takes_schema=False, reasoning="never")),
    (r"gpt-4-turbo|gpt-4o-2024-05", GptQuirks(128_000, 4096, takes_schema=False, reasoning="never")),
    (r"gpt-4o", GptQuirks(128_000, 16_384, reasoning="never")),
    (r"gpt-4\.1", GptQuirks(1_047_576, 32_768, reasoning="never")),
    (r"gpt-4", GptQuirks(8192, 4096, images=False, pdfs=False, takes_schema=False, reasoning="never")),
    (r"^o3-mini", GptQuirks(200_000, 100_000, images=False, pdfs=False)),
    (r"^(ft:)?o\d", GptQuirks(200_000, 100_000)),
    (r"gpt-5.*-chat", GptQuirks(128_000, 16_384)),
    (r"gpt-5\.[45]-pro", GptQuirks(1_050_000, 128_000, takes_schema=False)),
    (r"gpt-5.*-(pro|codex|cyber)", GptQuirks(272_000, 128_000)),
    (r"gpt-5\.[12]\b|gpt-5\.4-(mini|nano)", GptQuirks(272_000, 128_000, reasoning="on request")),
    (r"gpt-5\.4\b", GptQuirks(1_050_000, 128_000, reasoning="on request")),
    (r"gpt-5\.5\b", GptQuirks(1_050_000, 128_000)),
    (r"gpt-5\.6\b|gpt-6(\.[12])?-", GptQuirks(922_000, 128_000)),
    (r"gpt-\d|daybreak|^chat-latest", GptQuirks(272_000, 128_000)),
    # Another maker's model, or a deployment's own name for one.
    (r"", _UNLISTED),
)


def quirks_of(name: str, table: Sequence[tuple[str, Q]]) -> Q:
    return next(quirks for pattern, quirks in table if re.search(pattern, name, re.IGNORECASE))

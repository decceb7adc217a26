"""How servers of the chat format differ. Shared code names none of them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

from subflows.core.errors import ProviderError


@dataclass(frozen=True, slots=True)
class Server:
    """The defaults are for a server that the table doesn't know."""

    provider: str | None = None
    """litellm's name for it."""
    domains: tuple[str, ...] = ()
    reasoning: Literal["as received", "reasoning", "reasoning_content"] | None = "as received"
    """The field of a past assistant message in which it wants the model's reasoning back, if it does."""
    needs_reasoning: bool = False
    """With tools, it refuses a past assistant message that lacks that field."""
    no_reasoning: str = ""
    """What stands in that field for a message that had none."""
    takes_details: bool = True
    """It takes `reasoning_details` back, which hold the signatures of the provider behind a gateway."""
    takes_schema: bool = True
    """It has a JSON Schema mode."""
    needs_reply_to_results: bool = False
    """It refuses a user's message straight after a tool's."""
    is_openai: bool = False
    """It has strict tools, combines them with a schema, and shows that schema to the model."""


_SERVERS = (
    Server("openai", ("api.openai.com",), None, takes_details=False, is_openai=True),
    Server("azure", ("openai.azure.com",), None, takes_details=False, is_openai=True),
    Server("cerebras", ("cerebras.ai",), "reasoning", takes_details=False),
    Server("deepseek", ("deepseek.com",), "reasoning_content", True, takes_details=False, takes_schema=False),
    Server("fireworks_ai", ("fireworks.ai",), "reasoning_content", takes_details=False),
    Server("groq", ("groq.com",), "reasoning", takes_details=False),
    Server("mistral", ("mistral.ai",), None, takes_details=False, needs_reply_to_results=True),
    Server("moonshot", ("moonshot.ai", "moonshot.cn"), "reasoning_content", True, " ", takes_details=False),
    Server("openrouter", ("openrouter.ai",), "reasoning"),
    Server("zai", ("z.ai", "bigmodel.cn"), "reasoning_content", takes_details=False, takes_schema=False),
)

_REFUSED = r"unsupported|not (supported|permitted|allowed|a field)|unavailable|unknown|unrecognized|extra inputs"
_WANTS_REASONING = r"reasoning_content.{0,60}((passed|sent) back|is (missing|required))|missing\W+reasoning_content"


def server_at(host: str) -> Server:
    for server in _SERVERS:
        if any(host == domain or host.endswith(f".{domain}") for domain in server.domains):
            return server
    return Server()


def server_of(provider: str, host: str | None) -> Server:
    """For a litellm name. `openai/...` with an address of its own may be any server."""
    if provider == "openai" and host:
        return server_at(host)
    return next((server for server in _SERVERS if server.provider == provider), Server())


def adapted(server: Server, error: ProviderError, *, sent_schema: bool) -> Server | None:
    """The server as this refusal shows it to be, if it wants a field that a request can add or do without."""
    said = str(error)
    if error.status not in (400, 422):
        return None
    if not server.needs_reasoning and re.search(_WANTS_REASONING, said, re.IGNORECASE):
        return replace(server, reasoning="reasoning_content", needs_reasoning=True, no_reasoning=" ")
    if not re.search(_REFUSED, said, re.IGNORECASE):
        return None
    if server.takes_details and "reasoning_details" in said:
        return replace(server, takes_details=False)
    if server.reasoning and re.search(r"reasoning_content|(assistant\.|property ')reasoning\b", said):
        return replace(server, reasoning=None, needs_reasoning=False)
    is_about_mode = re.search(r"response_format\W+type|json_schema", said) and "Invalid schema" not in said
    if server.takes_schema and sent_schema and is_about_mode:
        return replace(server, takes_schema=False)
    return None

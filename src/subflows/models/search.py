"""The web search that a provider runs for its model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from subflows.core.errors import UsageError
from subflows.core.limits import check_flag

WEB_SEARCH = "web_search"

_DOMAIN = re.compile(r"[^\s/:@*,]+(/\S*)?")


@dataclass(frozen=True, slots=True)
class WebSearch:
    """The tool `web_search`, which the model's provider runs. Give it to the session, and name it like any other.

    An agent whose model can't search as this says fails before any request.

    Args:
        max_uses: The most searches in one request. A budget reserves for all of them, and for the input that they add.
            Gemini takes no such cap, so there it only sizes the reservation.
        allowed_domains: Search only these, such as `["python.org"]`.
        blocked_domains: Search all but these.
        once: For `reuse`. `True` lets an earlier run's answer stand. With `False`, each new run searches again.
    """

    max_uses: int = 5
    allowed_domains: Sequence[str] = ()
    blocked_domains: Sequence[str] = ()
    _: KW_ONLY
    once: bool | None = None

    def __post_init__(self) -> None:
        if type(self.max_uses) is not int or self.max_uses < 1:
            raise UsageError(f"max_uses must be a whole number of 1 or more; got {self.max_uses!r}.")
        check_flag("once", self.once)
        for option in ("allowed_domains", "blocked_domains"):
            object.__setattr__(self, option, _domains(option, getattr(self, option)))
        if self.allowed_domains and self.blocked_domains:
            raise UsageError("give allowed_domains or blocked_domains, not both. All that is not allowed is blocked.")


def _domains(option: str, given: object) -> tuple[str, ...]:
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, list | tuple):
        raise UsageError(f"{option} must be a list of domains, such as ['python.org']; got {given!r}.")
    for domain in given:
        if not isinstance(domain, str) or not _DOMAIN.fullmatch(domain):
            raise UsageError(f"{option} has {domain!r}. Write each domain alone and bare, such as 'python.org'.")
    return tuple(given)

"""What a model's refusals have shown of it, where no table knew, so that the next try is written differently."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from subflows.core.errors import ProviderError
from subflows.models.profiles.efforts import EFFORTS
from subflows.models.protocol import Request
from subflows.models.wire.requests import Exchange

_TOO_COMPLEX = re.compile(
    r"schema is too complex|compiled grammar is too large|contains too many (optional )?parameters"
    r"|schema produces a constraint that has too many states",
    re.IGNORECASE,
)
_HAS_EFFORTS = re.compile(r"Supported (?:values are|levels):([^.]*)")


@dataclass(slots=True)
class Refusals:
    efforts: tuple[str, ...] = ()
    """Those that it said that it has."""
    of_forcing: bool = False
    """It refused to be made to call a tool."""
    _schemas: set[str] = field(default_factory=set)

    def has_schema_of(self, request: Request) -> bool:
        """Whether its schema mode found this one too complex. The limit is not published."""
        return bool(self._schemas) and json.dumps(request.output_schema) in self._schemas

    def learn(self, error: ProviderError, exchange: Exchange) -> bool:
        """Whether it refused something that we chose, and that the request can do without."""
        if error.status not in (400, 422) or error.retry:
            return False
        said = str(error)
        if exchange.mode == "native" and _TOO_COMPLEX.search(said):
            self._schemas.add(json.dumps(exchange.request.output_schema))
            return True
        if exchange.is_forced and re.search(r"tool_?choice", said, re.IGNORECASE):
            self.of_forcing = True
            return True
        listed = _HAS_EFFORTS.search(said)
        if listed and exchange.effort in EFFORTS and f"'{exchange.effort}'" in said[: listed.start()]:
            efforts = tuple(word for word in re.findall(r"\w+", listed[1]) if word in EFFORTS)
            if efforts and exchange.effort not in efforts and "verbosity" not in said:
                self.efforts = efforts
                return True
        return False

"""An answer that a person has typed."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NoReturn

from subflows.core.errors import UsageError
from subflows.session import Session

_BOOLEANS = dict.fromkeys(("y", "yes", "true"), True) | dict.fromkeys(("n", "no", "false"), False)


async def answer_with_text(session: Session, id: str, name: str, text: str, reason: str | None = None) -> Any:
    """Give the first reading that fits: as JSON, as text, as yes or no. Returns it, or raises the first refusal."""
    readings: list[Any] = [text]
    with contextlib.suppress(ValueError, RecursionError):
        readings.insert(0, json.loads(text, parse_constant=_not_json))
    if (word := text.strip().lower()) in _BOOLEANS:
        readings.append(_BOOLEANS[word])
    refusals = []
    for value in readings:
        try:
            await session.answer(id, name, value, reason)
        except UsageError as refusal:
            refusals.append(refusal)
        else:
            return value
    raise refusals[0]


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)

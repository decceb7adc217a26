"""Makes up a value that fits a JSON Schema, for fake models and dry runs."""

from __future__ import annotations

from typing import Any

from subflows.core.errors import UsageError
from subflows_sandbox.shared.schemas import invent as inventor


def invent(json_schema: dict[str, Any] | bool) -> Any:
    """A JSON value that fits the schema, the same each time. Raises `UsageError` if it finds none."""
    try:
        return inventor.invent(json_schema)
    except inventor.CannotInvent as error:
        raise UsageError(str(error)) from None

"""Dry runs: a workflow's own code runs, and every answer is invented."""

from __future__ import annotations

import json
from typing import Any

from subflows.schemas.compiler import compile_schema
from subflows.schemas.invent import invent
from subflows.session import Session
from subflows.testing import FakeModel


def dry_session(like: Session) -> Session:
    """A root session with this one's profiles, tools, saved workflows and limits, that pays for and writes nothing."""
    limits, owner, *_ = like._settings
    dry = Session(FakeModel(), limits=limits, owner=owner)
    dry._registry = like._registry.rehearsal(dry._registry.models.default, _invent)
    return dry


def _invent(annotation: Any) -> Any:
    if annotation is Any or annotation is type(None):
        return None
    schema = compile_schema(annotation)
    return schema.validate(json.dumps(invent(schema.json_schema))).value

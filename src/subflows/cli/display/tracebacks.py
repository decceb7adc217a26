"""A workflow's exception, with the user's frames and none of ours."""

from __future__ import annotations

import asyncio
import os
import traceback

import anyio

import subflows
from subflows.core.errors import ProviderError, UsageError

_OURS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (subflows, anyio, asyncio))


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    pending, seen = [report], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            each.stack[:] = [frame for frame in each.stack if not frame.filename.startswith(_OURS)]
            pending += [linked for linked in (each.__cause__, each.__context__, *(each.exceptions or ())) if linked]
    if isinstance(error.__cause__, ProviderError):  # its message is already in the job's
        report.__cause__ = None
    return "".join(report.format()).replace("subflows.core.errors.", "").rstrip()


def is_complaint(error: BaseException) -> bool:
    """Whether the workflow itself raised `UsageError`, to tell its user that the input was wrong."""
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, UsageError) and bool(frames) and not frames[-1].filename.startswith(_OURS)

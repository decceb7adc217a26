"""The errors that a script can catch. They mirror the host's, which a child can't import."""

from __future__ import annotations

from typing import Any


class SubflowsError(Exception):
    pass


class UsageError(SubflowsError):
    pass


class LimitError(SubflowsError):
    pass


class JobError(SubflowsError):
    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


ERRORS: dict[str, type[Exception]] = {each.__name__: each for each in (UsageError, LimitError, JobError, SubflowsError)}

"""Every error that subflows raises.

SubflowsError
├── UsageError      a mistake in a workflow or in a call to the session
├── LimitError      a cap was reached, or a run timed out
├── JobError        `unwrap()` on a result that is not ok
├── ScriptError     a script was refused, or raised an exception of its own
├── GraphError      a graph is not valid, or one of its templates or expressions failed
├── StoreError      the store could not be opened, read or written
├── RunCancelled    a foreground run was cancelled through its session
└── ProviderError   a model call failed; a workflow meets it only as a `JobError`'s cause
    └── SetupError  the model lacks a key, a package or its files
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subflows.core.usage import Usage


class SubflowsError(Exception):
    """The base of every error that subflows raises."""


class UsageError(SubflowsError):
    """A call was wrong. It changed nothing."""


class LimitError(SubflowsError):
    """One of the `Limits` was reached."""


class ScriptError(SubflowsError):
    """A script was refused, or failed. `line` and `column` count from 1 in its source, and `hint` says what to do."""

    def __init__(
        self, message: str, line: int | None = None, column: int | None = None, hint: str | None = None
    ) -> None:
        text = message
        if line is not None and column is not None:
            text = f"line {line}, column {column}: {text}"
        elif line is not None:
            text = f"line {line}: {text}"
        if hint:
            text += f"\nHint: {hint}"
        super().__init__(text)
        self.message = message
        self.line = line
        self.column = column
        self.hint = hint


class GraphError(SubflowsError):
    """A graph is not valid, or one of its templates or expressions failed. Each of `problems` names its place."""

    def __init__(self, message: str, problems: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems) or [message]


class StoreError(SubflowsError):
    """The store could not be opened, read or written. What it held before is intact."""


class RunCancelled(SubflowsError):
    """The run was cancelled, and its caller was not."""


class ProviderError(SubflowsError):
    """A model call failed.

    Args:
        message: Names the provider, the status and the fix, and holds no key.
        status: The HTTP status, if there was one. The other arguments follow from it unless they are given.
        retry: The same request may well succeed later.
        retry_after: Seconds that the provider asked us to wait.
        lasting: No request to this model can succeed for now, as with a bad key or an exhausted quota.
        billed: The provider may charge for the call, as it may for a stream that broke off.
        usage: What the failed call used, if the provider said.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retry: bool | None = None,
        retry_after: float | None = None,
        lasting: bool | None = None,
        billed: bool | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(message)
        if lasting is None:
            lasting = status in (401, 402) or isinstance(self, SetupError)
        if retry is None:
            is_transient = status is not None and (status in (408, 429) or status >= 500)
            retry = is_transient and not lasting
        if billed is None:
            billed = status is None and not lasting
        self.usage = usage
        self.status = status
        self.lasting = lasting
        self.retry = retry
        self.retry_after = retry_after
        self.billed = billed


class SetupError(ProviderError):
    """No call to this model can work until the user acts. The message is one sentence, with the fix."""


def error_text(error: BaseException) -> str:
    """An exception as a line for a record."""
    try:
        text = str(error)
    except Exception:
        text = ""
    if isinstance(error, SubflowsError) and text:
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def how_to_install(extra: str) -> str:
    """From a clone, because the name `subflows` on PyPI is not this project's."""
    return f'In your clone of subflows, run: pip install ".[{extra}]"'


def unknown(what: str, value: object, choices: Iterable[str], hint: str = "") -> UsageError:
    """The error for a value that is not among its choices."""
    listed = ", ".join(map(repr, choices))
    options = f"Choose from {listed}." if listed else f"There are none. {hint}".rstrip()
    return UsageError(f"unknown {what} {value!r}. {options}")


def traceback_text(error: BaseException) -> str:
    """As Python prints it, from the first frame that is not ours or the event loop's."""
    import traceback
    from pathlib import Path

    shown = traceback.TracebackException.from_exception(error)
    ours = [
        place for place, frame in enumerate(shown.stack) if frame.filename.startswith(str(Path(__file__).parents[1]))
    ]
    del shown.stack[: max(ours, default=-1) + 1]
    return "".join(shown.format())

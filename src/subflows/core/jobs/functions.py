"""A workflow's function: its name, and the input that it takes."""

from __future__ import annotations

import inspect
import json
import types
from collections.abc import Awaitable, Callable
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.values import annotation_of, decode

Workflow = Callable[..., Awaitable[Any]]


def name_of(workflow: object) -> str:
    name = getattr(workflow, "__name__", None) or getattr(workflow, "name", None)
    return name if isinstance(name, str) else type(workflow).__name__


def arguments_for(workflow: Workflow, input: Any) -> tuple[Any, ...]:
    """What follows `ctx` in the call."""
    if type(workflow) is types.FunctionType and not workflow.__defaults__ and workflow.__code__.co_argcount == 2:
        return (input,)
    if not callable(workflow):
        hint = " Pass the function without calling it." if inspect.iscoroutine(workflow) else ""
        raise UsageError(f"a workflow is an `async def name(ctx, input)`; got {type(workflow).__name__}.{hint}")
    try:
        signature = inspect.signature(workflow, follow_wrapped=False)
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
            signature = inspect.signature(workflow)
    except ValueError:
        return (input,)
    for arguments in ((), (None,)) if input is None else ((input,),):
        if _accepts(signature, 1 + len(arguments)):
            return arguments
    if _accepts(signature, 1):
        raise UsageError(f"workflow {name_of(workflow)!r} takes no input. Add a parameter after ctx, or pass none.")
    raise UsageError(f"workflow {name_of(workflow)!r} must take (ctx) or (ctx, input), not {signature}.")


def input_type(workflow: Workflow) -> Any:
    """The annotation of the parameter after `ctx`."""
    try:
        parameters = list(inspect.signature(workflow).parameters)
    except ValueError:
        return Any
    return annotation_of(workflow, parameters[1]) if len(parameters) > 1 else Any


def typed_input(workflow: Workflow, value: Any) -> Any:
    """Plain JSON as the type of the workflow's input parameter. Raises `ValueError` if it does not fit."""
    if not arguments_for(workflow, value):
        return None
    annotation = input_type(workflow)
    return value if annotation is Any else decode(json.dumps(value), annotation)


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True

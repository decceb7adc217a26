"""Compiles a script and starts it."""

from __future__ import annotations

import ast
import sys
import warnings
from collections.abc import Callable, Coroutine
from types import CodeType
from typing import Any

from . import bodies
from .enums import guard_members
from .modules import Importer
from .namespaces import namespace
from .ownership import SCRIPT
from .policy import CHECK_MEMORY, Policy
from .refusals import Refusal
from .sources import Source, parse
from .trees import bound_names, too_deep

_FLATTEN = "Split long expressions and deep blocks into variables and functions."


class Compiled:
    """A script that passed the policy. `modules` names the modules that it imports."""

    filename = SCRIPT

    def __init__(self, code: CodeType, source: Source, modules: frozenset[str], unimported: frozenset[str]) -> None:
        self.code = code
        self.source = source
        self.modules = modules
        self.unimported = unimported


def compile_script(source: str, max_nesting: int | None) -> Compiled:
    """Checks and compiles the source without running any of it. Raises `Refusal`."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 3000))  # the policy takes six frames for each `elif` of a chain
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for "\d", which works as its author meant
            return _compile(*parse(source), max_nesting)
    except (RecursionError, MemoryError):  # the parser reports a full stack as the latter
        raise Refusal("the script is nested too deeply or too large to compile", 1, 1, _FLATTEN) from None
    finally:
        sys.setrecursionlimit(limit)


def _compile(source: Source, tree: ast.Module, max_nesting: int | None) -> Compiled:
    if max_nesting is not None and (node := too_deep(tree, max_nesting)):
        raise source.refusal(node, f"the script is nested too deeply (max nesting {max_nesting})", _FLATTEN)
    tree.body = bodies.with_result(tree.body, source)
    policy = Policy(source, bound_names(ast.walk(tree)))
    module = bodies.as_module(policy.block(tree.body))
    try:
        code = compile(module, SCRIPT, "exec", dont_inherit=True, optimize=0)
    except SyntaxError as error:
        raise source.syntax_refusal(error, parsed=True) from None
    return Compiled(code, source, frozenset(policy.modules), frozenset(policy.unimported))


def entry(
    compiled: Compiled,
    provided: dict[str, object],
    modules: dict[str, object],
    check_memory: Callable[[], None] = lambda: None,
) -> Callable[[Any, Any], Coroutine[Any, Any, Any]]:
    """The script as a workflow. Each call runs it from its first line, with globals of its own.

    `provided` are further globals. The public attributes of each of `modules` can be imported under its name.
    `check_memory` is called before any handler could see a `MemoryError`, and is to end the process if there is one.
    """
    guard_members()

    async def run(ctx: Any, input: Any) -> Any:
        importer = Importer(modules, compiled.modules)
        scope = namespace(importer)
        scope.update(provided, ctx=ctx, input=input)
        scope.update({"<ctx>": ctx, "<input>": input, CHECK_MEMORY: check_memory})
        scope.update({name: importer(name) for name in compiled.unimported})
        exec(compiled.code, scope)
        return await scope[bodies.BODY]()

    return run

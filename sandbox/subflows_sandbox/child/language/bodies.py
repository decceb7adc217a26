"""Turns each shape of script that models write into one: the body of an async function that returns the result."""

from __future__ import annotations

import ast

from .advice import SHAPE
from .sources import Source
from .trees import bound_names, in_scope

BODY, FINISH = "<body>", "<finish>"

Function = ast.FunctionDef | ast.AsyncFunctionDef


def with_result(body: list[ast.stmt], source: Source) -> list[ast.stmt]:
    """The script's statements, ending in a call of its main function if it has one."""
    if not body:
        raise source.refusal(ast.Pass(), "the script is empty", SHAPE)
    for node in in_scope(body):
        if isinstance(node, ast.Yield | ast.YieldFrom):
            raise source.refusal(node, "'yield' outside a function", "Use `return` for the script's result.")
    body = [inner for statement in _without_trial(body) for inner in _without_main_guard(statement)]
    body = [_AwaitRuns().visit(statement) for statement in body]
    main = _main(body)
    if main is not None:
        main.body = [_AwaitRuns().visit(statement) for statement in main.body]
    if isinstance(main, ast.FunctionDef) and any(isinstance(node, ast.Await) for node in in_scope(main.body)):
        index = body.index(main)
        main = body[index] = ast.copy_location(ast.AsyncFunctionDef(**dict(ast.iter_fields(main))), main)
    if main is None:
        if all(isinstance(node, Function | ast.ClassDef | ast.Import | ast.ImportFrom) for node in body):
            functions = [node for node in body if isinstance(node, Function)]
            if functions:
                raise source.refusal(functions[0], "the script has no `main` function", SHAPE)
        return body
    returns = any(isinstance(node, ast.Return) for node in in_scope(body))
    for index, statement in enumerate(body):
        for call in in_scope([statement]):
            if isinstance(call, ast.Call) and _is_name(call.func, main.name):
                if _passes_ctx(call) or not _parameters(main):
                    return _returning(body, index, call, returns)
                # It is started with made-up arguments, as if for a trial outside the sandbox.
                return [*body[:index], _call_main(main, source)]
    return body if isinstance(body[-1], ast.Return) else [*body, _call_main(main, source)]


def _without_main_guard(statement: ast.stmt) -> list[ast.stmt]:
    """A script is the main program, so what `if __name__ == "__main__":` holds is part of it."""
    if isinstance(statement, ast.If) and _is_main_guard(statement.test):
        return statement.body
    return [statement]


def _is_main_guard(test: ast.expr) -> bool:
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False


def _without_trial(body: list[ast.stmt]) -> list[ast.stmt]:
    """Drops a `__main__` block that only tries `main(ctx)` out, with imports and mocks that a sandbox lacks."""
    main = _main(body)
    if main is None or not _parameters(main):
        return body
    return [node for node in body if not (isinstance(node, ast.If) and _is_main_guard(node.test) and _is_trial(node))]


def _is_trial(guard: ast.If) -> bool:
    nodes = list(in_scope(guard.body))
    return "ctx" in bound_names(nodes) or not any(isinstance(node, ast.Call) and _passes_ctx(node) for node in nodes)


class _AwaitRuns(ast.NodeTransformer):
    """At the top level and in `main`, where a loop is running already, `asyncio.run(x)` means `await x`."""

    def visit(self, node: ast.AST) -> ast.stmt:
        if isinstance(node, Function | ast.ClassDef | ast.Lambda):
            return node  # type: ignore[return-value]
        match self.generic_visit(node):
            case ast.Call(
                ast.Attribute(ast.Name("asyncio"), "run") | ast.Attribute(attr="run_until_complete"), [awaited]
            ):
                node = ast.copy_location(ast.Await(awaited), node)
        return node  # type: ignore[return-value]


def _main(body: list[ast.stmt]) -> Function | None:
    """`main`, or else the only function that takes `ctx` and that no other function uses."""
    functions = {node.name: node for node in body if isinstance(node, Function)}
    if "main" in functions:
        return functions["main"]
    candidates = [node for node in functions.values() if _parameters(node)[:1] == ["ctx"]]
    if not candidates or any(isinstance(node, ast.Return) for node in in_scope(body)):
        return None
    used = {
        node.id
        for function in functions.values()
        for node in ast.walk(function)
        if isinstance(node, ast.Name) and node.id != function.name
    }
    candidates = [node for node in candidates if node.name not in used]
    uses_ctx = any(isinstance(node, ast.Attribute) and _is_name(node.value, "ctx") for node in in_scope(body))
    return candidates[0] if len(candidates) == 1 and not uses_ctx else None


def _returning(body: list[ast.stmt], index: int, call: ast.Call, returns: bool) -> list[ast.stmt]:
    """The script calls its main function itself. Unless it returns something else, that call gives the result."""
    inner = ast.copy_location(ast.Call(call.func, call.args, call.keywords), call)
    statement = body[index]
    if isinstance(statement, ast.Expr | ast.Assign | ast.Return) and statement.value is call:
        statement.value = _finished(inner)
        call = inner
    if returns:
        return body
    result = "<result>"
    for node in list(in_scope([statement])):
        if isinstance(node, ast.Await) and any(part is call for part in ast.walk(node)):
            kept = ast.NamedExpr(ast.Name(result, ast.Store()), ast.Await(node.value))
            node.value = ast.Call(ast.Name(FINISH, ast.Load()), [kept], [])
            return [*body, ast.copy_location(ast.Return(ast.Name(result, ast.Load())), statement)]
    return [*body[:index], ast.copy_location(ast.Return(_finished(inner)), statement)]


def _call_main(main: Function, source: Source) -> ast.stmt:
    names = _parameters(main)
    required = len(names) - len(main.args.defaults)
    if required > 2:
        raise source.refusal(main, f"{main.name}() takes {required} arguments, but gets only ctx and input", SHAPE)
    given = ["input", "ctx"] if names[:1] == ["input"] or names[1:2] == ["ctx"] else ["ctx", "input"]
    args: list[ast.expr] = [
        ast.Name(f"<{name}>", ast.Load()) for name in given[: 2 if main.args.vararg else len(names)]
    ]
    named = [arg.arg for arg in main.args.kwonlyargs if arg.arg in given]
    keywords = [ast.keyword(name, ast.Name(f"<{name}>", ast.Load())) for name in named]
    return ast.copy_location(ast.Return(_finished(ast.Call(ast.Name(main.name, ast.Load()), args, keywords))), main)


def _finished(call: ast.expr) -> ast.expr:
    return ast.Await(ast.Call(ast.Name(FINISH, ast.Load()), [call], []))


def _parameters(function: Function) -> list[str]:
    return [arg.arg for arg in function.args.posonlyargs + function.args.args]


def _passes_ctx(call: ast.Call) -> bool:
    return any(_is_name(node, "ctx") for node in [*call.args, *(keyword.value for keyword in call.keywords)])


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def as_module(body: list[ast.stmt]) -> ast.Module:
    """Wraps the statements in a function whose variables are still globals, as they would be in a file.

    Those that a nested function declares `nonlocal` stay local: a bare body is just as often meant as a function's.
    """
    top = list(in_scope(body))
    everything = [node for statement in body for node in ast.walk(statement)]
    declared = {name for node in everything if isinstance(node, ast.Global) for name in node.names}
    enclosed = {name for node in everything if isinstance(node, ast.Nonlocal) for name in node.names} - declared
    names = {name for name in bound_names(top) - enclosed if name.isidentifier()}
    for node in top:
        if isinstance(node, ast.AnnAssign):
            node.simple = 0  # a global can't be annotated inside a function, unless it counts as an expression
        elif isinstance(node, ast.Global):
            node.names = ["<unused>"]  # it would come after the name's first use
    module = ast.parse("async def body(): pass")
    function = module.body[0]
    assert isinstance(function, ast.AsyncFunctionDef)
    function.name = BODY
    function.body = [ast.Global(sorted(names)), *body] if names else body
    return ast.fix_missing_locations(module)

"""The RestrictedPython policy: which syntax a script may use, and where guards go.

Syntax that neither this class nor its base names is refused, so a new Python version opens nothing by itself.
"""

from __future__ import annotations

import ast
from typing import Any, NoReturn

from RestrictedPython.transformer import RestrictingNodeTransformer

from . import advice
from .attributes import INTERNALS, INTERNALS_HINT, is_dunder, is_guarded, is_private
from .modules import MOSTLY_REFUSED, PERMITTED, STAND_INS, exports
from .sources import Source

# No script can spell these names, so none can rebind them.
READ, READ_PRIVATE, WRITABLE, ATTRIBUTES = "<read>", "<read private>", "<writable>", "<attributes>"
PRIVATE_ATTRIBUTES, PATTERN, ANNOTATION = "<private attributes>", "<pattern>", "<annotation>"
MEMORY_ERROR, CHECK_MEMORY = "<memory error>", "<check memory>"

_INTERNAL_NAMES = frozenset({"__builtins__", "__build_class__", "__import__", "__loader__", "__spec__"})

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Policy(RestrictingNodeTransformer):
    def __init__(self, source: Source, bound: set[str]) -> None:
        super().__init__()
        self.source = source
        self.bound = bound
        self.modules: set[str] = set()
        self.unimported: set[str] = set()
        self.text_annotations = False
        self.class_name = ""
        self.in_class_body = False
        self.import_may_fail = False
        self.patterns: list[ast.stmt] = []

    def refuse(self, node: ast.AST, message: str, hint: str) -> NoReturn:
        raise self.source.refusal(node, message, hint)

    def error(self, node: ast.AST, info: str) -> None:
        self.refuse(node, info, "Write this with plainer Python.")

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        if name in _INTERNAL_NAMES:
            self.refuse(node, f"{name!r} is not available in a script", advice.for_module("importlib"))

    def allow(self, node: ast.AST) -> Any:
        return self.node_contents_visit(node)

    # The base class refuses these, or wraps them in guards for items, iteration and printing that nothing here needs.
    visit_Assign = visit_Call = visit_Subscript = visit_For = visit_comprehension = allow
    visit_Await = visit_AsyncFor = visit_Nonlocal = visit_Module = allow
    visit_match_case = visit_MatchSingleton = visit_MatchSequence = visit_MatchOr = allow
    visit_TypeAlias = visit_TypeVar = visit_ParamSpec = visit_TypeVarTuple = allow

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        self.check_name(node, node.id)
        if node.id in advice.BUILTINS and node.id not in self.bound:
            self.refuse(node, f"{node.id!r} is not available in a script", advice.BUILTINS[node.id])
        return node

    def mangled(self, name: str) -> str:
        owner = self.class_name.lstrip("_")
        return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

    def visit_Attribute(self, node: ast.Attribute, *, updated: bool = False) -> Any:
        name = self.mangled(node.attr)
        if name in INTERNALS:
            self.refuse(node, f"attribute {name!r} is not available in a script", INTERNALS_HINT)
        self.note_module(node)
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load):
            guard = READ_PRIVATE if is_private(name) else READ
            return _call(guard, node, node.value, ast.Constant(name)) if is_guarded(name) else node
        if is_dunder(name) or (updated and is_guarded(name)):
            guard = PRIVATE_ATTRIBUTES if is_private(name) else ATTRIBUTES
            item = ast.Subscript(_call(guard, node, node.value), ast.Constant(name), node.ctx)
            return ast.copy_location(item, node)
        node.value = _call(WRITABLE, node, node.value)
        return node

    def note_module(self, node: ast.Attribute) -> None:
        """`json.loads(...)` without `import json` can mean only one thing."""
        name = node.value.id if isinstance(node.value, ast.Name) else ""
        if name not in self.bound and (name in PERMITTED or name in STAND_INS):
            self.modules.add(name)
            self.unimported.add(name)
        is_imported = name in self.modules and name in self.bound
        is_missing = is_imported and name in MOSTLY_REFUSED and node.attr not in exports(name)
        if is_missing and not self.import_may_fail:
            self.refuse(node, f"{name}.{node.attr} is not available in a script", advice.for_member(name, node.attr))

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if isinstance(node.target, ast.Attribute):
            node.target = self.visit_Attribute(node.target, updated=True)
        else:
            node.target = self.visit(node.target)
        node.value = self.visit(node.value)
        return node

    def annotation(self, node: ast.expr, *, forgiving: bool) -> Any:
        """Models annotate with names that they never imported, such as `Context`. That is no reason to fail."""
        text = ast.copy_location(ast.Constant(ast.unparse(node)), node)
        if self.text_annotations:
            return text
        if not forgiving or isinstance(node, ast.Starred):
            return self.visit(node)
        return _call(ANNOTATION, node, _thunk(self.visit(node)), text)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = node.annotation and self.annotation(node.annotation, forgiving=True)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.target = self.visit(node.target)
        node.annotation = self.annotation(node.annotation, forgiving=not self.in_class_body)
        node.value = node.value and self.visit(node.value)
        return node

    def definition(self, node: Function | ast.ClassDef) -> None:
        """Visits a definition: its head belongs to the scope around it, and its body to its own."""
        self.check_name(node, node.name)
        body, node.body = node.body, []
        self.allow(node)
        outer = self.class_name, self.in_class_body
        self.in_class_body = isinstance(node, ast.ClassDef)
        self.class_name = node.name if self.in_class_body else self.class_name
        node.body = self.block(body)
        self.class_name, self.in_class_body = outer

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.node_contents_visit(ast.Module(body, [])).body

    def visit_FunctionDef(self, node: Function) -> ast.AST:
        returns, node.returns = node.returns, None
        as_text = self.text_annotations
        # Python 3.12 allows no lambda in the annotations of a generic method.
        self.text_annotations |= self.in_class_body and bool(getattr(node, "type_params", None))
        self.definition(node)
        node.returns = returns and self.annotation(returns, forgiving=True)
        self.text_annotations = as_text
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self.definition(node)
        # A metaclass supplies the namespace of a class body, and could answer for the guards' names.
        guards = ast.Global(
            [READ, READ_PRIVATE, WRITABLE, ATTRIBUTES, PRIVATE_ATTRIBUTES, ANNOTATION, MEMORY_ERROR, CHECK_MEMORY]
        )
        node.body.insert(ast.get_docstring(node) is not None, ast.copy_location(guards, node))
        return node

    def visit_Match(self, node: ast.Match) -> list[ast.stmt]:
        outer, self.patterns = self.patterns, []
        self.allow(node)
        prepared, self.patterns = self.patterns, outer
        return [*prepared, node]

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        self.check_dotted(node.cls)
        node.patterns = [self.visit(pattern) for pattern in node.patterns]
        node.kwd_patterns = [self.visit(pattern) for pattern in node.kwd_patterns]
        if node.patterns or any(map(is_guarded, node.kwd_attrs)):
            if self.in_class_body:
                self.refuse(node, "this pattern can't be used directly in a class body", "Move it into a method.")
            name = f"<pattern {self.gen_tmp_name()}>"
            keywords = ast.Tuple([ast.Constant(keyword) for keyword in node.kwd_attrs], ast.Load())
            pattern = _call(PATTERN, node, _thunk(node.cls), ast.Constant(len(node.patterns)), keywords)
            self.patterns.append(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], pattern), node))
            node.cls = ast.Attribute(ast.Name(name, ast.Load()), "cls", ast.Load())
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        self.check_dotted(node.value)
        return node

    def visit_MatchMapping(self, node: ast.MatchMapping) -> ast.AST:
        for key in node.keys:
            self.check_dotted(key)
        self.check_name(node, node.rest)
        node.patterns = [self.visit(pattern) for pattern in node.patterns]
        return node

    def visit_MatchAs(self, node: ast.MatchAs | ast.MatchStar) -> Any:
        self.check_name(node, node.name)
        return self.allow(node)

    visit_MatchStar = visit_MatchAs

    def check_dotted(self, node: ast.expr) -> None:
        """The grammar leaves no room for a guard in a pattern's dotted name."""
        while isinstance(node, ast.Attribute):
            if is_guarded(node.attr):
                hint = "Compare in a guard instead: `case value if value == ...`."
                self.refuse(node, f"attribute {node.attr!r} can't be used in a pattern", hint)
            self.note_module(node)
            node = node.value
        self.visit(node)

    def visit_Try(self, node: ast.Try | ast.TryStar) -> ast.AST:
        caught = {name.id for h in node.handlers if h.type for name in ast.walk(h.type) if isinstance(name, ast.Name)}
        self.with_optional_imports(node, bool(caught & {"ImportError", "ModuleNotFoundError"}))
        if node.handlers:
            node.handlers.insert(0, _memory_handler(node))
        if node.finalbody:
            node.finalbody.insert(0, _memory_check(node.finalbody[0]))
        return node

    def visit_TryStar(self, node: Any) -> ast.AST:
        return self.visit_Try(node)

    def visit_With(self, node: ast.With | ast.AsyncWith) -> ast.AST:
        """An `__exit__` is a handler too, for the block, for the later items and for the assignment to its target."""
        self.allow(node)
        body = node.body
        for item in reversed(node.items):
            if not isinstance(item.optional_vars, ast.Name | None):
                name = f"__<with {self.gen_tmp_name()}>__"  # a dunder, so that no enum takes it for a member
                assign = ast.Assign([item.optional_vars], ast.Name(name, ast.Load()))
                body = [ast.copy_location(assign, item.optional_vars), *body]
                item.optional_vars = ast.Name(name, ast.Store())
            guarded = ast.copy_location(ast.Try(body, [_memory_handler(node)], [], []), node)
            body = [ast.copy_location(type(node)([item], [guarded]), node)]
        return body[0]

    visit_AsyncWith = visit_With

    def visit_If(self, node: ast.If) -> ast.AST:
        name = getattr(node.test, "id", None) or getattr(node.test, "attr", None)
        return self.with_optional_imports(node, name == "TYPE_CHECKING")

    def with_optional_imports(self, node: ast.Try | ast.TryStar | ast.If, optional: bool) -> ast.AST:
        """An import that the script can do without is left to fail if it is reached."""
        outer = self.import_may_fail
        self.import_may_fail = outer or optional
        body, node.body = self.block(node.body), []
        self.import_may_fail = outer
        self.allow(node)
        node.body = body
        return node

    def check_module(self, node: ast.AST, name: str, alias: str = "") -> None:
        wants_the_rest = name == "os" and alias and f"{alias}.path" not in self.source.text
        if (name in PERMITTED or name in STAND_INS) and not wants_the_rest:
            self.modules.add(name.partition(".")[0])
        elif not self.import_may_fail:
            self.refuse(node, f"module {name!r} is not available in a script", advice.for_module(name))

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            self.check_module(node, alias.name, alias.asname or alias.name)
            self.check_name(alias, alias.asname)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        module = "." * node.level + (node.module or "")
        if module == "__future__":
            self.text_annotations |= any(alias.name == "annotations" for alias in node.names)
            return ast.copy_location(ast.Pass(), node)
        self.check_module(node, module)
        if node.names[0].name == "*":
            if module not in PERMITTED:
                self.refuse(node, f"can't import * from {module!r}", f"Write `import {module}`.")
            node.names = [ast.alias(name) for name in exports(module)]
        for alias in node.names:
            self.check_name(alias, alias.asname)
            missing = module in PERMITTED and alias.name not in exports(module) and not self.import_may_fail
            if missing or is_guarded(alias.name):
                message = f"{module}.{alias.name} is not available in a script"
                self.refuse(alias, message, advice.for_member(module, alias.name))
        return node


def _call(guard: str, where: ast.AST, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(guard, ast.Load()), list(args), []), where)


def _memory_check(where: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_call(CHECK_MEMORY, where)), where)


def _memory_handler(where: ast.AST) -> ast.ExceptHandler:
    handler = ast.ExceptHandler(ast.Name(MEMORY_ERROR, ast.Load()), None, [_memory_check(where), ast.Raise()])
    return ast.copy_location(handler, where)


def _thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)

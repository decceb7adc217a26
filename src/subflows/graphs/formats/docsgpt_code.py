"""A DocsGPT code node, which reads `state.json` and prints its result, as a script."""

from __future__ import annotations

import ast

from subflows_sandbox.shared.modules import MODULES

_BEFORE = """\
import json as staged_json
import re as staged_re

staged_state = {key: value for key, value in input.items() if key not in ("chat_history", "input")}
staged_lines = []


class StateFile:
    def __init__(self, *arguments, **options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def read(self):
        return staged_json.dumps(staged_state)

    def close(self):
        pass


def staged_print(*values, sep=" ", end="\\n", flush=False):
    staged_lines.append(sep.join(f"{value}" for value in values) + end)

"""
_RETURN_STATUS = """
return {"artifacts": [], "status": "ok"}"""
_RETURN_PRINTED = """
staged_text = "".join(staged_lines).strip()
try:
    return staged_json.loads(staged_text)
except ValueError:
    staged_part = staged_re.search(r"(?s)```(?:json)?(.*?)```", staged_text)
    staged_part = staged_part or staged_re.search(r"(?s)(\\{.*\\}|\\[.*\\])", staged_text)
    return staged_json.loads(staged_part[1] if staged_part else staged_text)"""
_RENAMED = {"open": "StateFile", "print": "staged_print", "main": "staged_main", "ctx": "staged_ctx"}


def as_script(code: str, has_schema: bool) -> str:
    """Raises `ValueError` with the reason if the sandbox can't do what it does."""
    try:
        tree = ast.parse(code)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not valid Python: {error}.") from None
    if not tree.body:
        raise ValueError("it has no code.")
    reads = [part.func for part in ast.walk(tree) if isinstance(part, ast.Call) and _reads_state(part)]
    for part in ast.walk(tree):
        if isinstance(part, ast.Import | ast.ImportFrom):
            for module in [part.module or "."] if isinstance(part, ast.ImportFrom) else [a.name for a in part.names]:
                if module.partition(".")[0] not in MODULES:
                    raise ValueError(f"line {part.lineno} needs the package {module!r}, which scripts don't have.")
        elif isinstance(part, ast.Name):
            if part.id == "open" and part not in reads:
                raise ValueError(f"line {part.lineno} needs files, and a script can only read state.json.")
            part.id = "'__main__'" if part.id == "__name__" else _RENAMED.get(part.id, part.id)
        elif isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef):
            part.name = _RENAMED[part.name] if part.name == "main" else part.name
        elif isinstance(part, ast.arg | ast.keyword) and part.arg == "ctx":
            part.arg = _RENAMED["ctx"]
    return _BEFORE + ast.unparse(tree) + (_RETURN_PRINTED if has_schema else _RETURN_STATUS)


def _reads_state(call: ast.Call) -> bool:
    modes = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "mode")]
    given = [each.value if isinstance(each, ast.Constant) else None for each in (*call.args[:1], *modes)]
    return given[:1] in (["state.json"], ["./state.json"]) and all(mode in ("r", "rt", "rb") for mode in given[1:])

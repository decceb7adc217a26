"""DocsGPT workflows. Its engine follows one edge at a time from the start node."""

from __future__ import annotations

import ast
import json
import re
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from subflows.core.errors import GraphError
from subflows.graphs.formats.literals import quoted, verbatim
from subflows.graphs.problems import Problems
from subflows_sandbox.shared.graphs.evaluator import Evaluator
from subflows_sandbox.shared.graphs.scopes import BadCode
from subflows_sandbox.shared.modules import MODULES

TYPES = ("start", "note", "agent", "state", "condition", "code", "end")
_NAMESPACES = ("agent", "artifacts", "system", "source", "tools", "passthrough")
_START = {
    "query": "type(input) == map || input == null ? lookup('input.request', lookup('input.query', '')) : string(input)",
    "chat_history": "lookup('input.history', lookup('input.chat_history', []))",
}
_PROVIDERS = {"google": "gemini", "docsgpt": "", "openai_compatible": ""}
"""Where DocsGPT's `llm_name` is not the start of our name for a model."""
_HANDLE = AliasChoices("sourceHandle", "source_handle")


class _Loose(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Step(_Loose):
    expression: str | None = None
    target_variable: str | None = None
    handle: str | None = Field(default=None, validation_alias=_HANDLE)


class _Settings(_Loose):
    system_prompt: str | None = None
    prompt_template: str | None = None
    output_template: str | None = None
    output_variable: str | None = None
    model_id: str | None = None
    llm_name: str | None = None
    stream_to_user: bool | None = True
    input_documents: list[str] | None = None
    json_schema: dict[str, Any] | None = None
    tools: list[str] | None = None
    operations: list[_Step] = []
    cases: list[_Step] = []
    code: str | None = None
    timeout: float | None = None


class _Node(_Loose):
    id: str
    type: str
    title: str | None = None
    data: dict[str, Any] | None = None
    config: dict[str, Any] | None = None


class _Edge(_Loose):
    source: str = Field(validation_alias=AliasChoices("source", "source_id"))
    target: str = Field(validation_alias=AliasChoices("target", "target_id"))
    handle: str | None = Field(default=None, validation_alias=_HANDLE)


def fits(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        return False
    return "workflow" in document or any(isinstance(node, dict) and "data" in node for node in document["nodes"])


def unwrapped(document: Any, origin: str) -> Any:
    """The workflow in an answer of DocsGPT's API, or in its export of an agent. Anything else stays as it is."""
    if isinstance(document, dict) and "success" in document and isinstance(document.get("data"), dict):
        document = document["data"]
    spec = document.get("spec") if isinstance(document, dict) else None
    if not isinstance(spec, dict) or "docsgpt" not in str(document.get("apiVersion", "docsgpt")):
        return document
    workflow = spec.get("workflow")
    if not isinstance(workflow, dict):
        if "apiVersion" not in document:
            return document
        raise GraphError(f"{origin}: this DocsGPT agent has no workflow. Export one whose agent_type is workflow.")
    about = heading(spec) | heading(workflow)
    return {**workflow, "workflow": about, "tools": spec.get("tools")}


def _tool_name(reference: str, listed: list[Any], is_counted_from_one: bool) -> str:
    """An export names a tool `tool-N`, and describes it in `spec.tools`."""
    tools = [each for each in listed if isinstance(each, dict)]
    found = next((each for each in tools if reference in (each.get("ref"), each.get("id"), each.get("key"))), None)
    if found is None and (number := re.fullmatch(r"tool-(\d{1,6})", reference)):
        found = dict(enumerate(tools, is_counted_from_one)).get(int(number[1]))
    if not found:
        return reference
    names = [str(found[key]) for key in ("name", "type") if found.get(key)]
    return next((name for name in names if re.fullmatch(r"[\w-]+", name)), reference)


def _name_tools(nodes: list[dict[str, Any]], listed: Any) -> None:
    configs = [node["config"] for node in nodes if "tools" in node.get("config", ())]
    if not isinstance(listed, list):
        listed = []
    last = f"tool-{len(listed)}"
    is_counted_from_one = any(last in config["tools"] for config in configs)
    for config in configs:
        config["tools"] = [_tool_name(reference, listed, is_counted_from_one) for reference in config["tools"]]


def heading(document: dict[str, Any]) -> dict[str, Any]:
    about = document["workflow"] if isinstance(document.get("workflow"), dict) else document
    return {key: str(about[key]) for key in ("id", "name", "description") if about.get(key)}


def translate(document: dict[str, Any], problems: Problems) -> dict[str, Any]:
    nodes = [node for at, each in enumerate(document["nodes"]) if (node := problems.read(_Node, each, f"nodes[{at}]"))]
    given = document.get("edges") or []
    if not isinstance(given, list):
        given = [given]
    kinds = {node.id: node.type for node in nodes}
    followed: dict[str, dict[str | None, str]] = {id: {} for id in kinds}
    for at, each in enumerate(given):
        if edge := problems.read(_Edge, each, f"edges[{at}]"):
            for id in {edge.source, edge.target} - kinds.keys():
                problems.unknown(f"edge {edge.source!r} -> {edge.target!r}", "", "node", id, kinds)
            kind = kinds.get(edge.source, "end")
            if kind != "end" and edge.target in kinds and (kind != "condition" or edge.handle):
                handle = edge.handle if kind == "condition" else None
                followed[edge.source].setdefault(handle, edge.target)
    start = next((node.id for node in nodes if node.type == "start"), None)
    if start is None:
        problems.add("", "nodes", "a DocsGPT workflow needs a start node.")
    reached, loops = _walk(start, followed)
    edges: list[dict[str, Any]] = []
    for source in reached:
        for handle, target in followed[source].items():
            edges.append({"from": source, "to": target})
            if (source, target) in loops:
                edges[-1]["loop"] = True
            if handle is not None:
                edges[-1]["condition"] = f"lookup({quoted(f'node_{source}_case')}) == {quoted(handle)}"
    _check_loops(start, followed, loops, problems)
    translated = [_node(node, node.id == start, node.id in reached, problems) for node in nodes]
    _name_tools(translated, document.get("tools"))
    return {
        **heading(document),
        "strict": False,
        "spread_input": True,
        "nodes": translated,
        "edges": edges,
    }


def _walk(
    start: str | None, followed: dict[str, dict[str | None, str]], avoid: str | None = None
) -> tuple[dict[str, bool], set[tuple[str, str]]]:
    """The nodes that can be reached, and the edges that lead back."""
    if start is None or start == avoid:
        return {}, set()
    on_path, loops, stack = {start: True}, set(), [(start, iter(followed[start].values()))]
    while stack:
        source, targets = stack[-1]
        if (target := next(targets, None)) is None:
            on_path[stack.pop()[0]] = False
        elif on_path.get(target):
            loops.add((source, target))
        elif target not in on_path and target != avoid:
            on_path[target] = True
            stack.append((target, iter(followed[target].values())))
    return on_path, loops


def _check_loops(
    start: str | None, followed: dict[str, dict[str | None, str]], loops: set[tuple[str, str]], problems: Problems
) -> None:
    """An edge into the middle of a loop stays active on later laps, which matters only if a lap can pass it by."""
    for source, target in sorted(loops):
        if source in (outside := _walk(start, followed, target)[0]):
            id, seen = target, {target}
            while id not in outside and None in followed[id] and (id := followed[id][None]) not in seen:
                seen.add(id)
            if id not in outside:
                why = "this loop branches, and can be entered at two places. Lead all edges into it to one node."
                problems.add(f"edge {source!r} -> {target!r}", "", why)


def _node(node: _Node, is_start: bool, reached: bool, problems: Problems) -> dict[str, Any]:
    place, given = f"node {node.id!r}", node.data or node.config or {}
    given = given.get("config", given)
    found: dict[str, Any] = {"id": node.id, "type": "note", "name": node.title}
    if node.type not in TYPES:
        problems.unknown(place, "type", "node type", node.type, TYPES)
    if is_start:
        return found | {"type": "set", "config": {"values": _START}}
    if not reached and node.type != "note":
        return found | {"description": f"A {node.type} node that nothing leads to, so it never runs."}
    if node.type in ("start", "note") or (settings := problems.read(_Settings, given, place)) is None:
        return found
    for field in ("sources", "inputs"):
        if given.get(field):
            problems.add(place, field, "it needs documents that are kept in DocsGPT. Give an agent a tool for them.")
    config: dict[str, Any] = {}
    if node.type in ("agent", "code"):
        found["output_key"] = list(filter(None, (f"node_{node.id}_output", settings.output_variable)))
        schema = settings.json_schema
        if schema and isinstance(schema.get("schema"), dict):
            schema = schema["schema"]
        config["output_schema"] = schema
    if node.type == "agent":
        config["prompt"] = _template(settings.prompt_template or "{{ query }}", place, problems)
        config["system"] = verbatim(settings.system_prompt or "") or None
        config |= {"model": _model(settings), "tools": settings.tools or None, "history": "lookup('chat_history', [])"}
        config["attachments"] = " + ".join(map(_documents, settings.input_documents or ())) or None
        config["in_reply"] = settings.stream_to_user is not False
        found["type"] = "agent"
        found["transform"] = None if settings.json_schema else "output.trim()"
    elif node.type == "code":
        try:
            config["source"] = as_script(settings.code or "", settings.json_schema is not None)
        except ValueError as error:
            problems.add(place, "code", str(error))
            return found
        found["type"] = "script"
        if settings.timeout and settings.timeout > 0:
            config["timeout"] = settings.timeout
    elif node.type == "state":
        steps = [each for each in settings.operations if each.expression and each.target_variable]
        found["type"], config["values"] = "set", [{each.target_variable: each.expression} for each in steps]
    elif node.type == "condition":
        cases = [each for each in settings.cases if _compiles(each.expression or "")]
        if broken := [each.expression for each in settings.cases if each.expression and each not in cases]:
            found["description"] = f"These cases are not valid CEL, so they never match: {broken}"
        config["cases"] = [{"name": each.handle or "else", "expression": each.expression} for each in cases]
        found |= {"type": "switch", "output_key": f"node_{node.id}_case"}
    elif node.type == "end":
        found["type"] = "end"
        if settings.output_template:
            config["output"] = _template(settings.output_template, place, problems)
    return found | {"config": {key: value for key, value in config.items() if value is not None}}


def _model(settings: _Settings) -> str | None:
    name = (settings.llm_name or "").lower()
    provider = _PROVIDERS.get(name, name)
    if not settings.model_id or not provider or settings.model_id.startswith(f"{provider}/"):
        return settings.model_id or None
    return f"{provider}/{settings.model_id}"


def _documents(variable: str) -> str:
    """A list of what a state variable holds: one document, several, or none."""
    name = "input_documents" if variable.strip() == "*" else variable.strip()
    value = f"lookup({quoted(name)}, [])"
    return f"(type({value}) == list ? {value} : [{value}])"


def _compiles(expression: str) -> bool:
    try:
        Evaluator(False).names("expression", expression)
    except BadCode:
        return False
    return True


def _template(source: str, place: str, problems: Problems) -> str:
    import jinja2

    try:  # DocsGPT drops the white space around a {% block %}, and sends a broken template as it is
        tokens = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True).lex(source)
        text = "".join(value.removesuffix("\n") if kind.endswith("_end") else value for _, kind, value in tokens)
        names, _ = Evaluator(False).names("template", text)
    except (jinja2.TemplateSyntaxError, BadCode):
        return verbatim(source)
    for name in sorted({"system", "artifacts"}.intersection(names)):
        problems.add(
            place, "", f"its template reads {json.dumps(name)}, which only DocsGPT has. Set it in a state node."
        )
    given = {f"agent_{name}": f"state.{name}" for name in _NAMESPACES} | {"agent": "state", "source": "{}"}
    return "".join(f"{{% set {name} = {value} %}}" for name, value in given.items() if name in names) + text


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
            modules = [part.module or "."] if isinstance(part, ast.ImportFrom) else [each.name for each in part.names]
            for module in modules:
                if module.partition(".")[0] not in MODULES:
                    raise ValueError(f"line {part.lineno} needs the package {module!r}, which scripts don't have.")
        elif isinstance(part, ast.Name):
            if part.id == "open" and part not in reads:
                raise ValueError(f"line {part.lineno} needs files, and a script can only read state.json.")
            part.id = "'__main__'" if part.id == "__name__" else _RENAMED.get(part.id, part.id)
        elif isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef) and part.name == "main":
            part.name = _RENAMED["main"]
        elif isinstance(part, ast.arg | ast.keyword) and part.arg == "ctx":
            part.arg = _RENAMED["ctx"]
    ending = _RETURN_PRINTED if has_schema else _RETURN_STATUS
    return _BEFORE + ast.unparse(tree) + ending


def _reads_state(call: ast.Call) -> bool:
    modes = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "mode")]
    given = [each.value if isinstance(each, ast.Constant) else None for each in (*call.args[:1], *modes)]
    return given[:1] in (["state.json"], ["./state.json"]) and all(mode in ("r", "rt", "rb") for mode in given[1:])

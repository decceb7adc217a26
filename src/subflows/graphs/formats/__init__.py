"""Other systems' formats, known by their shape and translated once. The engine knows only the native one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from subflows.core.errors import GraphError
from subflows.graphs import documents
from subflows.graphs.formats import docsgpt, enki, enki_json
from subflows.graphs.problems import Problems

_KNOWN = (
    "a subflows graph (`nodes` and `edges`), an enki manifest or JSON definition, a DocsGPT workflow or export, "
    "and a VisualFlow file"
)


def is_visualflow(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("nodes"), list):
        return False
    nodes = [node for node in document["nodes"] if isinstance(node, dict)]
    settings = [node.get("data") for node in nodes]
    has_pins = any(isinstance(each, dict) and "outputs" in each and "inputs" in each for each in settings)
    has_start = any(node.get("type") in ("on_flow_start", "on_flow_end") for node in nodes)
    has_docsgpt_start = any(node.get("type") == "start" for node in nodes)
    return has_start or "entryNode" in document or (has_pins and not has_docsgpt_start)


def _check_format(document: Any, path: Path) -> None:
    nodes = document.get("nodes") if isinstance(document, dict) else None
    if isinstance(nodes, list) and nodes:
        from subflows.graphs.definition import NODE_TYPES

        types = {str(node.get("type")) for node in nodes if isinstance(node, dict)}
        has_foreign_keys = any(isinstance(node, dict) and node.keys() & {"data", "parameters"} for node in nodes)
        if types & {*NODE_TYPES, *docsgpt.TYPES} or not has_foreign_keys:
            return
    elif isinstance(document, dict) and document.keys() & {"nodes", "edges"}:
        return
    raise GraphError(f"{path} is in no format that is known. Those are {_KNOWN}.")


def read(path: Path, id: str | None, encoding: str | None = None) -> Any:
    """What a file holds, for one of its workflows if it has several."""
    document = documents.read(path, encoding)
    if enki.fits(document):
        return enki.pick(enki.gather(document, path, encoding), id, str(path))
    if not is_visualflow(document):
        document = docsgpt.unwrapped(document, str(path))
        _check_format(document, path)
    if id is not None and not (isinstance(document, dict) and str(document.get("id")) == id):
        raise GraphError(f"{path} holds one graph, so leave out :{id}.")
    return document


def listing(path: Path, encoding: str | None = None) -> list[dict[str, Any]]:
    """The `id`, `name` and `description` of each graph in a file, as far as it has them. `part` is for `read`."""
    document = documents.read(path, encoding)
    if enki.fits(document):  # without a project or agents, it is a part of another manifest
        if "project" not in document and "agent" not in document:
            return []
        whole = enki.gather(document, path, encoding)
        return [{**each, "part": each.get("id")} for each in whole["workflow"] if isinstance(each, dict)]
    if is_visualflow(document):
        return [document]
    document = docsgpt.unwrapped(document, str(path))
    if docsgpt.fits(document):
        return [docsgpt.heading(document)]
    return [document] if isinstance(document, dict) and "nodes" in document else []


def native(document: dict[str, Any], problems: Problems) -> dict[str, Any]:
    if is_visualflow(document):
        raise GraphError(f"{problems.origin} is a VisualFlow, which runs as it is. Give its file to subflows.load.")
    document = docsgpt.unwrapped(document, problems.origin)
    if enki_json.fits(document):
        document = enki.translate(enki_json.as_tables(document, problems.origin), problems)
    elif enki.fits(document):
        document = enki.translate(enki.pick(enki.gather(document, None), None, problems.origin), problems)
    elif docsgpt.fits(document):
        document = docsgpt.translate(document, problems)
    return document

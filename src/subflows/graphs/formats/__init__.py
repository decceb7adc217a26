"""Other systems' formats, known by their shape and translated once. The engine knows only the native one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from subflows.core.errors import GraphError
from subflows.graphs import documents
from subflows.graphs.formats import docsgpt, enki
from subflows.graphs.problems import Problems


def read(path: Path, id: str | None) -> Any:
    """What a file holds, for one of its workflows if it has several."""
    document = documents.read(path)
    if enki.fits(document):
        return enki.pick(enki.gather(document, path), id, str(path))
    if id is not None and not (isinstance(document, dict) and str(document.get("id")) == id):
        raise GraphError(f"{path} holds one graph, so leave out :{id}.")
    return document


def listing(path: Path) -> list[dict[str, Any]]:
    """The `id`, `name` and `description` of each graph in a file, as far as it has them. `part` is for `read`."""
    document = documents.read(path)
    if enki.fits(document):  # without a project or agents, it is a part of another manifest
        whole = enki.gather(document, path) if "project" in document or "agent" in document else {"workflow": []}
        return [{**each, "part": each.get("id")} for each in whole["workflow"] if isinstance(each, dict)]
    if docsgpt.fits(document):
        return [docsgpt.heading(document)]
    return [document] if isinstance(document, dict) and "nodes" in document else []


def native(document: dict[str, Any], problems: Problems) -> dict[str, Any]:
    if enki.fits(document):
        document = enki.translate(enki.pick(enki.gather(document, None), None, problems.origin), problems)
    elif docsgpt.fits(document):
        document = docsgpt.translate(document, problems)
    return document

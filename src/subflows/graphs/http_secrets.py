"""An `http` node's secrets are in the host's graph and in the request. All else has `[hidden]` in their place."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from typing import Any

from subflows.core.secrets.values import HIDDEN, Secrets, may_be_secret_name

Json = dict[str, Any]

_TAG = re.compile(r"\{\{[^{}]*\}\}|\{%[^{}]*%\}")
_ONLY_A_SCHEME = re.compile(r"\s*((bearer|basic|token|bot|key|apikey)\s+)?", re.IGNORECASE)
_WITHHELD = "(hidden)"  # it is in the prompts of agents that patch, and so in their stored fingerprints
_MARKS = (HIDDEN, _WITHHELD)


def without_secrets(document: Json, *, every_header: bool = False) -> Json:
    shown = copy.deepcopy(document)
    for _, config in _requests_in(shown):
        config["url"] = _shown_url(config["url"])
        headers = config.get("headers", {})
        for name, template in headers.items():
            if every_header:
                headers[name] = _WITHHELD
            elif _holds_a_secret(name, template):
                headers[name] = HIDDEN
    return shown


def put_secrets_back(document: Json, whole: Json) -> None:
    """Each node gets those of the node in `whole` that has its id, or else of the only one that has its URL."""
    lenders = [(id, _shown_url(config["url"]), config) for id, config in _requests_in(whole)]
    for id, config in _requests_in(document):
        found = [each for each in lenders if each[0] == id] or [each for each in lenders if each[1] == config["url"]]
        if len(found) != 1:
            continue
        _, shown_url, lender = found[0]
        if config["url"] == shown_url:
            config["url"] = lender["url"]
        headers = config.get("headers")
        for name, template in lender.get("headers", {}).items():
            if isinstance(headers, dict) and headers.get(name) in _MARKS:
                headers[name] = template


def lacks_secrets(document: Json) -> bool:
    """For a valid graph."""
    configs = [config for _, config in _requests_in(document)]
    has_marked_header = any(value in _MARKS for config in configs for value in config.get("headers", {}).values())
    return has_marked_header or any(HIDDEN in config["url"] for config in configs)


def _requests_in(document: Json) -> Iterator[tuple[object, Json]]:
    """The config of each `http` node, with its id or that of its map. A patched document may have any shape."""
    nodes = document.get("nodes")
    if not isinstance(nodes, list):
        return
    for outer in nodes:
        node = outer
        while isinstance(node, dict) and isinstance(config := node.get("config"), dict):
            if node.get("type") == "http" and isinstance(config.get("url"), str):
                yield outer.get("id"), config
            node = config.get("node")


def _shown_url(template: str) -> str:
    return Secrets(_TAG.sub("&", template).replace(":&@", "@")).hide(template)


def _holds_a_secret(name: str, template: str) -> bool:
    """One such as `Bearer {{ token }}` only says where its secret comes from."""
    written = _TAG.sub("", template)
    if _ONLY_A_SCHEME.fullmatch(written):
        return False
    return may_be_secret_name(name) or bool(Secrets(written))

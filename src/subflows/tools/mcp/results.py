"""The result of an MCP server's tool as text and images, with each thing in it once.

The protocol has a server repeat its structured content in the unstructured one. Some only sum it up there, and others
repeat it inside a wrapper, or beside fields of its own. So the structured content is shown for what it adds.
"""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from mcp import types

from subflows.tools.outputs import image_type

Hide = Callable[[str], str]

_REPEATED = "[as above]"
_LONG = 100  # characters; a shorter value is cheaper to repeat than to refer to
_START_SHOWN = 40  # characters of a repeated text, which tell which one it is
_MOST_SEARCHES = 1000  # through a text, for as much structured content


def as_text(result: types.CallToolResult, hide: Hide) -> str:
    return hide("\n".join([*map(_text, result.content), *_added_data(result, hide)]))


def as_value(result: types.CallToolResult, hide: Hide) -> str | list[str | bytes]:
    """Text, or if there are images, a list of texts and images."""
    pieces = [_image(block) or _text(block) for block in result.content] + _added_data(result, hide)
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return hide("\n".join(texts)) or "[The tool succeeded, and returned nothing.]"
    return [hide(piece) if isinstance(piece, str) else piece for piece in pieces]


def _text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[A link to {block.name}: {block.uri}]"
    if isinstance(block, types.EmbeddedResource):
        if isinstance(block.resource, types.TextResourceContents):
            return block.resource.text
        return f"[Left out: {block.resource.uri}, which is not text.]"
    return f"[Left out: {block.mime_type}, which is not text.]"


def _image(block: types.ContentBlock) -> bytes | None:
    """Its content decides, since a provider refuses an image that is not of its stated type."""
    holder = block.resource if isinstance(block, types.EmbeddedResource) else block
    if not isinstance(holder, types.ImageContent | types.BlobResourceContents):
        return None
    encoded = holder.data if isinstance(holder, types.ImageContent) else holder.blob
    try:
        content = base64.b64decode(encoded.rpartition(",")[2] + "==")  # some send a data URL, or no padding
    except ValueError:
        return None
    return content if image_type(content) else None


def _added_data(result: types.CallToolResult, hide: Hide) -> list[str]:
    data = result.structured_content
    if data is None:
        return []
    if result.content:
        shown = _Shown([_payload(block.model_dump(mode="json")) for block in result.content], hide)
        if shown.holds(data):
            return []
        data = shown.without_repeats(data)
    return [json.dumps(data, ensure_ascii=False)]


def _payload(value: Any) -> Any:
    """What a content block carries. Any other value stays as it is."""
    match value:
        case (
            {"type": "text", "text": str(carried)}
            | {"type": "image" | "audio", "data": str(carried)}
            | {"type": "resource", "resource": {"text": str(carried)} | {"blob": str(carried)}}
            | {"type": "resource_link", "uri": str(carried)}
        ):
            return carried
    return value


class _Shown:
    """The unstructured content, in each form in which the structured one may have it."""

    def __init__(self, payloads: list[str], hide: Hide) -> None:
        self._hide = hide
        self._text = "\n".join(payloads)
        self._payloads = set(payloads)
        values = list(map(_as_json_if_any, payloads))
        self._forms = [self._text, payloads, values, *payloads, *values]

    def holds(self, data: Any) -> bool:
        """Also if it is the only member of a wrapper, whatever that calls it."""
        while data not in self._forms and _payload(data) not in self._forms:
            if isinstance(data, list):
                return list(map(_payload, data)) in self._forms
            if not isinstance(data, dict) or len(data) != 1:
                return False
            (data,) = data.values()
        return True

    def without_repeats(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return self._shortened(data)
        return {key: self._member(member) for key, member in data.items()}

    def _member(self, member: Any) -> Any:
        if isinstance(member, list | dict) and self.holds(member) and len(json.dumps(member)) >= _LONG:
            return _REPEATED
        return self._shortened(member)

    def _shortened(self, data: Any) -> Any:
        if isinstance(data, list):
            return list(map(self._shortened, data))
        if isinstance(data, dict):
            return {key: self._shortened(member) for key, member in data.items()}
        if not isinstance(data, str) or len(data) < _LONG:
            return data
        is_worth_a_search = len(data) * _MOST_SEARCHES >= len(self._text)
        if data in self._payloads or (is_worth_a_search and data in self._text):
            return f"{self._hide(data)[:_START_SHOWN]}... {_REPEATED}"  # half a key would not be recognised
        return data


def _as_json_if_any(text: str) -> Any:
    """The value that a text is, or that it has after a heading or inside a fence. Else the text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if opening := re.search(r"[{\[]", text):
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, opening.start())[0]
    return text

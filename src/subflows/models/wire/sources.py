"""What every format's reader needs for the tools that a provider ran, and for the sources that a reply cites."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from subflows.core.results import Citation
from subflows.models.protocol import ProviderCall

Source = tuple[object, object, object]
"""A citation's address, title and text, as the provider sent them."""


def citations(sources: Iterable[Source]) -> tuple[Citation, ...]:
    """Each once, in order. Those with no web address, such as places in an attachment, are left out."""
    found = (
        Citation(url, _text(title), _text(text))
        for url, title, text in sources
        if isinstance(url, str) and url.lower().startswith(("http://", "https://"))
    )
    return tuple(dict.fromkeys(found))


def annotated(annotations: object, text: str) -> Iterator[Source]:
    """The sources in OpenAI's annotations of `text`. The chat format nests each one's fields."""
    for annotation in objects_in(annotations):
        nested = annotation.get("url_citation")
        fields = nested if isinstance(nested, dict) else annotation
        start, end = fields.get("start_index"), fields.get("end_index")
        citing = text[start:end] if isinstance(start, int) and isinstance(end, int) else ""
        yield fields.get("url"), fields.get("title"), fields.get("content") or citing


def objects_in(value: object) -> list[dict[str, Any]]:
    """The objects in a list. A reply is paid for, so an odd note beside it is passed over."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def provider_call(name: object, arguments: object = None, error: object = None) -> ProviderCall:
    return ProviderCall(str(name), _json(arguments or {}), _json(error) if error else None)


def paid_uses(calls: Iterable[ProviderCall], free: Collection[str] = ()) -> Counter[str]:
    """A call that failed is not billed."""
    return Counter(call.name for call in calls if call.error is None and call.name not in free)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

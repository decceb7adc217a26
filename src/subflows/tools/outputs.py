"""What a tool has returned, as data. An object's `repr` is none: it tells a model nothing, and may hold a key."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from subflows.core import values
from subflows.core.errors import UsageError
from subflows.core.jobs.calls import call
from subflows.core.jobs.tree import Job

MAX_ITEMS = 100_000
"""That a tool may yield."""
IMAGE_TYPES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
}
"""Those that providers take, and how each begins."""


async def call_for_value(job: Job, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call a tool, and collect what it yields. A generator's body runs in a thread, as a sync tool does."""
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        value = await call(job, function, *args, **kwargs)
    else:

        def collect() -> Any:
            value = function(*args, **kwargs)
            return _listed(value) if isinstance(value, Iterator) else value  # a cursor works only in its own thread

        collect.__name__ = getattr(function, "__name__", "a tool")
        value = await call(job, collect)
    if not isinstance(value, AsyncIterator):
        return value
    items = []
    try:
        async for item in value:
            items.append(item)
            _check_count(items)
    finally:
        if inspect.isasyncgen(value):
            await value.aclose()
    return items


def image_type(content: bytes) -> str | None:
    return next((kind for kind, start in IMAGE_TYPES.items() if re.match(start, content, re.DOTALL)), None)


def as_data(value: Any) -> str:
    """Text as it is, and all else as compact JSON."""
    return value if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str:
    try:
        return values.as_json(value, _items_of)
    except ValueError as error:
        raise UsageError(f"the tool ran, but its result can't be shown as JSON ({str(error)[:200]}).") from None


def _items_of(value: Any) -> list[Any]:
    if not isinstance(value, Iterable):
        raise UsageError(f"the tool ran, but its result has a {type(value).__name__}, which is neither text nor data.")
    return _listed(value)


def _listed(source: Iterable[Any]) -> list[Any]:
    items = list(itertools.islice(source, MAX_ITEMS + 1))
    _check_count(items)
    return items


def _check_count(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise UsageError(f"the tool gave over {MAX_ITEMS:,} items, and was stopped. Ask it for less.")

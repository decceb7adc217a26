"""Attachments as one model takes them: images and PDFs as they are where it can, and otherwise text."""

from __future__ import annotations

import base64
import dataclasses
import json
import logging
import math
import re
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import PurePosixPath
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from subflows.agents.attachments.office import from_office
from subflows.agents.attachments.text import Extract, Reading, fair_share, from_text, unreadable
from subflows.agents.store_reads import read_content
from subflows.core.errors import UsageError
from subflows.core.jobs.tree import Run
from subflows.core.sessions.state import session_of
from subflows.models.client.estimates import likely_tokens, most_text_tokens, most_tokens
from subflows.models.profiles.pictures import PAGE, Size, size_of
from subflows.models.profiles.table import profile_of
from subflows.models.protocol import Message, ModelInfo, Request

PDF = "application/pdf"
UNSEEN_IMAGE = "This is an image, which this model can't see."
MAX_NATIVE_PAGES = 100  # Anthropic's limit for a request, and the lowest
MAX_IMAGES = 100  # the same
MAX_BYTES = 20 * 2**20  # of one job's together; in base64 that still fits the 32 MB that Anthropic allows a request

_FULL_PAGE_TOKENS = 3000  # for the text of a page that could not be read in time
_EXTRACTS_KEPT = 64
_CHARACTERS_KEPT = 2**25
_ROOM_FOR_ANSWER = 4096  # tokens, or a tenth of a small context
_UNSEEN = Extract("", "Say so if the task depends on it.", (UNSEEN_IMAGE,))
_CROWDED_OUT = Extract(
    "", "", (f"This image is left out, since a request holds {MAX_IMAGES} images and {MAX_BYTES // 2**20} MB.",)
)
_TEXT, _HTML = "text/plain", "text/html"
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)?<(!doctype\s+)?html", re.IGNORECASE)


class _Native(dict[str, Any]):
    """A content part. What budgets need to know is an attribute, because providers refuse keys of ours."""

    pictures = 1
    size: Size = PAGE
    pdf: dict[str, Any] | None = None
    """Its reference."""
    beside = Extract("")
    """What the PDF holds apart from its pages."""


# Requests in flight share one encoded copy, which goes with the last of them.
_natives: weakref.WeakValueDictionary[tuple[str, str], _Native] = weakref.WeakValueDictionary()
_reader: RunVar[tuple[anyio.Lock, dict[object, Extract]]] = RunVar("subflows_extracts")


async def expand(request: Request, run: Run, info: ModelInfo, may_cut: bool) -> tuple[Request, list[tuple[str, str]]]:
    """The request as it is sent, and an attachment's name and a note for each thing that the model is not shown.

    A message's content stays a string unless it holds an image or a PDF.
    """
    messages: list[Message] = []
    cuts: list[tuple[str, str]] = []
    pages = MAX_NATIVE_PAGES if info.pdfs else 0
    crowded_out = _crowded_out(request.messages)
    for place, message in enumerate(request.messages):
        if "attachments" in message:
            message = dict(message)
            references = message.pop("attachments")
            shown: list[_Native | Extract] = []
            for reference in references:
                is_image = _is_image(reference)
                if is_image and not info.images:
                    shown.append(_UNSEEN)
                elif place in crowded_out:
                    shown.append(_CROWDED_OUT)
                elif is_image:
                    shown.append(await _native(run, reference, 1))
                elif pages and 0 < (count := await _pages(run, reference)) <= pages:
                    pages -= count
                    shown.append(await _native(run, reference, count))
                else:
                    shown.append(await _extract(run, reference))
            if info.context_tokens and message["role"] != "tool":
                # Later turns don't count, so that each request has the same start.
                so_far = dataclasses.replace(request, messages=[*messages, message])
                shown = await _fit(shown, so_far, info.context_tokens, may_cut)
            for reference, each in zip(references, shown, strict=True):
                extract = each.beside if isinstance(each, _Native) else each
                cuts += [(reference["name"], cut) for cut in extract.cuts]
            message["content"] = _compose(references, shown, message["content"])
        messages.append(message)
    return dataclasses.replace(request, messages=messages), cuts


def _crowded_out(messages: Sequence[Message]) -> set[int]:
    """The places of the tools' results whose images leave no room for those of the prompts and of later results."""
    places = [place for place, message in enumerate(messages) if "attachments" in message]
    results = [place for place in places if messages[place]["role"] == "tool"]
    sizes = {place: [each["size"] for each in messages[place]["attachments"] if _is_image(each)] for place in places}
    count, size = sum(map(len, sizes.values())), sum(map(sum, sizes.values()))
    left_out = set()
    for place in results:
        if count <= MAX_IMAGES and size <= MAX_BYTES:
            break
        left_out.add(place)
        count, size = count - len(sizes[place]), size - sum(sizes[place])
    return left_out


def _is_image(reference: dict[str, Any]) -> bool:
    return str(reference["media_type"]).startswith("image/")


async def tokens(messages: Sequence[Message], model: str | None, run: Run | None) -> int:
    """A high estimate for the images and PDFs in expanded messages.

    A provider bills a picture of each page, and its text too. That text is read and counted if `run` is given.
    """
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    total = 0
    for part in parts:
        if isinstance(part, _Native):
            total += part.pictures * math.ceil(profile_of(model or "").image_tokens(part.size))
            if part.pdf is not None and run is not None:
                extract = await _extract(run, part.pdf)
                total += await most_text_tokens([extract.text], model)
                total += _FULL_PAGE_TOKENS * max(0, part.pictures - extract.text.count("[Page "))
    return total


async def _fit(shown: list[_Native | Extract], rest: Request, context: int, may_cut: bool) -> list[_Native | Extract]:
    """Cuts the longest texts if they and the `rest` of the request leave no room for an answer."""
    texts = [each.text for each in shown if isinstance(each, Extract)]
    whole = dataclasses.replace(rest, messages=[*rest.messages, *({"content": text} for text in texts)])
    room = context - min(_ROOM_FOR_ANSWER, context // 10)
    needed = await most_tokens(whole, None, negligible=room)
    if needed > room and not may_cut:  # a bound would refuse much that fits, and a provider refuses what doesn't
        needed = await likely_tokens(whole)
    if needed <= room:
        return shown
    sizes = [len(text.encode()) for text in texts]
    taken = await likely_tokens(rest)
    fitting = sum(sizes) * max(room - taken, 0) // max(needed - taken, 1)
    # At three bytes a token, this leaves half of the context for the rest of the conversation.
    share = fair_share(sizes, min(fitting, context * 3 // 2))
    why = f"It is too long for this model's context of {context:,} tokens."
    return [each.within(share, why) if isinstance(each, Extract) else each for each in shown]


def _compose(
    references: list[dict[str, Any]], shown: list[_Native | Extract], prompt: str
) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for reference, each in zip(references, shown, strict=True):
        tag = f"attachment-{reference['sha256'][:8]}"  # which the content can't hold, and so can't close
        name = json.dumps(reference["name"], ensure_ascii=False)
        if isinstance(each, _Native):
            parts += [{"type": "text", "text": f"Attachment {name}:"}, each]
            each = each.beside
            if not each.text and not each.cuts:
                continue
        parts.append({"type": "text", "text": f"<{tag} name={name}>\n{each.with_notes()}\n</{tag}>"})
    if prompt.strip():
        parts.append({"type": "text", "text": prompt})
    if any(isinstance(each, _Native) for each in shown):
        return parts
    return "\n\n".join(part["text"] for part in parts)


async def _content(run: Run, reference: dict[str, Any]) -> bytes:
    content = await read_content(run, reference["sha256"])
    if content is None:
        raise UsageError(f"attachment {reference['name']!r} is no longer kept. Attach it to a new agent.")
    return content


async def _native(run: Run, reference: dict[str, Any], pictures: int) -> _Native:
    key = reference["sha256"], reference["name"]
    if (part := _natives.get(key)) is None:
        content = await _content(run, reference)
        encoded = base64.b64encode(content).decode()
        url = f"data:{reference['media_type']};base64,{encoded}"
        if reference["media_type"] == PDF:
            name = reference["name"].rpartition("/")[2]
            if not name.lower().endswith(".pdf"):
                name += ".pdf"
            part = _Native(type="file", file={"filename": name, "file_data": url})
            part.pdf, part.beside = reference, await _extract(run, reference, beside_file=True)
        else:
            part = _Native(type="image_url", image_url={"url": url})
            part.size = size_of(content)
        part.pictures = pictures
        part = _natives.setdefault(key, part)
    return part


async def _pages(run: Run, reference: dict[str, Any]) -> int:
    return (await _extract(run, reference, beside_file=True)).pages if reference["media_type"] == PDF else 0


async def _extract(run: Run, reference: dict[str, Any], beside_file: bool = False) -> Extract:
    if (reader := _reader.get(None)) is None:
        _reader.set(reader := (anyio.Lock(), {}))
    turn, extracts = reader
    encoding = session_of(run).services.encoding
    key = reference["sha256"], _suffix(reference), beside_file, encoding
    extract = extracts.get(key)
    if extract is None:
        content = await _content(run, reference)
        media_type = _HTML if _is_page(reference, content) else reference["media_type"]
        if media_type == _TEXT:
            extract = from_text(content, encoding)
        else:
            async with turn:  # the readers hold the GIL, so this loses nothing, and a fan-out reads its file once
                extract = extracts[key] = extracts.get(key) or await run.tasks.in_thread(
                    _read, media_type, content, encoding, beside_file, abandon_on_cancel=True
                )
    extracts.pop(key, None)
    extracts[key] = extract  # the most recently used is last
    while len(extracts) > 1 and _are_too_many(extracts):
        del extracts[next(iter(extracts))]
    return extract


def _are_too_many(extracts: dict[object, Extract]) -> bool:
    return len(extracts) > _EXTRACTS_KEPT or sum(len(each.text) for each in extracts.values()) > _CHARACTERS_KEPT


def _suffix(reference: dict[str, Any]) -> str:
    return PurePosixPath(reference["name"]).suffix.lower()


def _is_page(reference: dict[str, Any], content: bytes) -> bool:
    """Whether a text is read as HTML. Its reference says `text/plain` either way, as stored fingerprints have it."""
    if reference["media_type"] != _TEXT:
        return False
    suffix = _suffix(reference)
    is_html = suffix in (".html", ".htm", ".xhtml") if suffix else _PAGE_START.match(content) is not None
    return is_html and all(map(find_spec, ("markdownify", "lxml")))


def _read(media_type: str, content: bytes, encoding: str | None, beside_file: bool) -> Extract:
    reading = Reading(encoding)
    if media_type == PDF:
        from subflows.agents.attachments.pdf import from_pdf

        return from_pdf(content, reading, beside_file)
    try:
        if media_type == _HTML:
            from subflows.agents.attachments.markup import from_html

            return from_html(content, reading)
        return from_office(content, reading)
    except UsageError as error:
        return unreadable(str(error))
    except Exception:  # a damaged file can have anything in any place
        logging.getLogger("subflows").debug("an attachment can't be read", exc_info=True)
        return unreadable("This file can't be read: it is damaged, or in a variant of its format that is not known.")

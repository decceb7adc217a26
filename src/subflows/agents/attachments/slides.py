"""A PowerPoint presentation as text, slide by slide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import ClassVar
from xml.etree.ElementTree import Element

from subflows.agents.attachments.check import left_out
from subflows.agents.attachments.package import Package
from subflows.agents.attachments.shapes import Converter
from subflows.agents.attachments.text import one_line


def blocks(package: Package) -> Iterator[str]:
    deck = Converter(package, package.main)
    people = [part for kind in ("commentAuthors", "authors") for part in package.linked(package.main, kind)]
    authors = {person.get("id"): person.get("name", "")[:100] for part in people for person in package.xml(part)}
    for number, entry in enumerate(package.xml(package.main).iterfind("sldIdLst/sldId"), 1):
        if (part := deck.target(entry)) is None:
            continue
        root = package.xml(part)
        hidden = ", hidden" if root.get("show") in ("0", "false") else ""
        text = _Slide(package, part).inside(root)
        package.reading.spend(len(text))
        yield f"\n[Slide {number}{hidden}]\n{text}"
        for notes in package.linked(part, "notesSlide"):
            yield _notes(_Slide(package, notes))
        for comments in package.linked(part, "comments"):
            converter = _Slide(package, comments)
            for comment in package.xml(comments).iter():
                if comment.tag in ("cm", "reply"):
                    text = converter.inside(each for each in comment if each.tag != "replyLst")
                    yield converter.comment(f"Comment by {authors.get(comment.get('authorId')) or 'someone'}", text)


def _notes(notes: _Slide) -> str:
    text = page_number = ""
    for shape in notes.package.xml(notes.part).iterfind("cSld/spTree/*"):
        if _placeholder(shape).get("type") == "sldNum":
            page_number += left_out(notes.text(shape))
        else:
            text += notes.text(shape)
    return f"{page_number}[Notes]\n{text}" if text else page_number


class _Slide(Converter):
    rules: ClassVar = Converter.rules | {"spTree": "shapes", "grpSp": "shapes", "sp": "shape", "text": "piece"}

    def __init__(self, package: Package, part: str) -> None:
        super().__init__(package, part)
        layouts = package.linked(part, "slideLayout")
        masters = [master for layout in layouts for master in package.linked(layout, "slideMaster")]
        self._layout_places = {_placeholder(each).get("idx"): _place(each) for each in self._placeholders(layouts)}
        self._master_places = {_placeholder(each).get("type"): _place(each) for each in self._placeholders(masters)}

    def _placeholders(self, parts: Iterable[str]) -> list[Element]:
        return [shape for part in parts for shape in self.package.xml(part).iter("sp") if _placeholder(shape)]

    def shapes(self, group: Element) -> str:
        """The title, and then from top to bottom and from left to right. The file has them in the order of drawing."""
        return self.inside(sorted(group, key=lambda shape: (not _is_title(shape), self._place(shape))))

    def shape(self, shape: Element) -> str:
        text = self.inside(shape)
        return f"# {one_line(text)}\n" if text and _is_title(shape) else text

    def _place(self, shape: Element) -> tuple[int, int]:
        place = _place(shape)
        if place is None and (holder := _placeholder(shape)):
            place = self._layout_places.get(holder.get("idx")) or self._master_places.get(holder.get("type", "body"))
        return place or (0, 0)


def _placeholder(shape: Element) -> dict[str, str]:
    found = shape.find("*/nvPr/ph")
    return {} if found is None else found.attrib


def _is_title(shape: Element) -> bool:
    return _placeholder(shape).get("type") in ("title", "ctrTitle")


def _place(shape: Element) -> tuple[int, int] | None:
    for corner in (*shape.iterfind("xfrm/off"), *shape.iterfind("*/xfrm/off")):
        return int(float(corner.get("y", 0))), int(float(corner.get("x", 0)))
    return None

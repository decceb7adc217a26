"""A PowerPoint presentation as text, slide by slide. It needs the `documents` extra, so it is imported on first use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import pptx
from pptx.shapes.graphfrm import GraphicFrame
from pptx.shapes.group import GroupShape
from pptx.shapes.picture import Picture

from subflows.agents.attachment_office import bounded_copy
from subflows.agents.attachment_text import MAX_CHARACTERS, Deadline, Extract, capped, unseen_pictures

_MAX_POINTS = 10_000  # a chart declares how many it has, and python-pptx makes a list of that length


def from_pptx(content: bytes) -> Extract:
    """Call it in one of anyio's worker threads."""
    reader = _SlideReader()
    slides = pptx.Presentation(bounded_copy(content)[0]).slides
    lines, cuts, size = [], [], 0
    for number, slide in enumerate(slides, 1):
        try:
            for line in reader.slide(number, slide):
                lines.append(line)
                size += len(line) + 1
        except TimeoutError:
            cuts.append(f"Cut: reading took too long, and stopped at slide {number} of {len(slides)}.")
            break
        if size > MAX_CHARACTERS:
            cuts.append(f"Cut: all after this point in slide {number} of {len(slides)} is left out.")
            break
    text = "\n".join(lines).strip()[:MAX_CHARACTERS]
    return capped(text, "This is only the slides' text, without their layout.", cuts + unseen_pictures(reader.pictures))


class _SlideReader:
    def __init__(self) -> None:
        self.pictures = 0
        self._deadline = Deadline()

    def slide(self, number: int, slide: Any) -> Iterator[str]:
        hidden = ", hidden" if slide.element.get("show") in ("0", "false") else ""
        yield f"\n[Slide {number}{hidden}]"
        title = slide.shapes.title
        if title is not None and title.has_text_frame and title.text.strip():
            yield f"# {_one_line(title.text)}"
        yield from self._shapes(shape for shape in slide.shapes if shape != title)
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        if notes is not None and notes.text.strip():
            yield "[Notes]"
            yield from _paragraphs(notes)

    def _shapes(self, shapes: Iterable[Any]) -> Iterator[str]:
        """From top to bottom, and then from left to right. The file has them in the order of drawing."""
        for shape in sorted(shapes, key=self._place):
            if isinstance(shape, GroupShape):
                yield from self._shapes(shape.shapes)
            elif shape.has_text_frame:
                yield from _paragraphs(shape.text_frame)
            elif isinstance(shape, GraphicFrame) and shape.has_table:
                yield from (_row(cell.text for cell in row.cells) for row in shape.table.rows)
            elif isinstance(shape, GraphicFrame) and shape.has_chart and (chart := _chart(shape.chart)):
                yield from chart
            elif isinstance(shape, Picture | GraphicFrame):
                self.pictures += 1
                description = "".join(shape.element.xpath("./*/p:cNvPr/@descr"))
                yield f"[Picture: {_one_line(description) or 'no description'}]"

    def _place(self, shape: Any) -> tuple[int, int]:
        self._deadline.check()
        return shape.top or 0, shape.left or 0


def _paragraphs(frame: Any) -> Iterator[str]:
    for paragraph in frame.paragraphs:
        if paragraph.text.strip():
            yield "  " * paragraph.level + paragraph.text.replace("\v", "\n")


def _chart(chart: Any) -> list[str]:
    """Its data as a table, or nothing for a kind that has no such table."""
    if sum(map(int, chart.element.xpath(".//c:ptCount/@val"))) > _MAX_POINTS:
        return []
    title = chart.chart_title.text_frame.text if chart.has_title else ""
    lines = [f"[Chart: {_one_line(title) or 'no title'}]"]
    try:
        for plot in chart.plots:
            if not plot.categories:
                return []
            lines.append(_row(["", *plot.categories]))
            for series in plot.series:
                lines.append(_row([series.name, *("" if each is None else f"{each:.15g}" for each in series.values)]))
    except (NotImplementedError, ValueError):
        return []
    return lines


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(_one_line(cell).replace("|", r"\|") for cell in cells) + " |"


def _one_line(text: str) -> str:
    return " ".join(text.split())

"""An Office chart as a table of the values that it shows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from xml.etree.ElementTree import Element

from subflows.agents.attachments.check import left_out, mark, unmarked
from subflows.agents.attachments.notation import formatted
from subflows.agents.attachments.package import Package, is_on
from subflows.agents.attachments.text import one_line

_HEADINGS = ("cat", "xVal", "strDim")
_VALUES = ("val", "yVal", "numDim")


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"


def chart_lines(package: Package, part: str, text_of: Callable[[Element], str]) -> Iterator[str]:
    root = package.xml(part)
    is_1904 = is_on(root.find("date1904"))
    taken: set[Element] = set()

    def words(elements: Iterable[Element], separator: str = " ") -> str:
        """Those that no line has yet."""
        found = [each for element in elements for each in element.iter() if each.tag in ("p", "v", "name")]
        texts = [text_of(each) if each.tag == "p" else mark(each.text) for each in found if each not in taken]
        taken.update(found)
        return separator.join(filter(None, map(one_line, texts)))

    def rows(source: Element) -> Iterator[dict[int, str]]:
        """One for each level of its points, by their places."""
        for level in source.iter():
            if points := level.findall("pt"):
                format = level.findtext("formatCode") or level.get("formatCode")
                taken.update(level.iter("v"))
                yield {int(point.get("idx", 0)): _point(point, format, is_1904) for point in points}

    yield f"[Chart: {words(root.iterfind('chart/title')) or 'no title'}]"
    last_headings = ""
    for series in (each for each in root.iter() if each.tag in ("ser", "data")):
        name = words(series.iterfind("tx"))
        sources = [(each.tag, row) for each in series if each.tag != "tx" for row in rows(each)]
        places = sorted({place for _, row in sources for place in row})
        package.reading.spend(len(places) * len(sources))
        headings, lines = [], []
        for tag, row in sources:
            cells = [row.get(place, "") for place in places]
            if tag in _HEADINGS:
                headings.append(table_row(["", *cells]))
            else:
                lines.append(table_row([name if tag in _VALUES else f"({tag})", *cells]))
        if not any(tag in _VALUES for tag, _ in sources):
            cells = [each.text or "" for tag in _VALUES for each in series.iterfind(f"{tag}//f")]
            lines.append(table_row([name, *(f"the cells {each}" for each in cells)]))
            if cells and not package.main.startswith("xl/") and series.find("*//ptCount") is None:
                package.reading.cuts.append("A chart was saved without its values.")
        text = "\n".join(headings)
        if unmarked(text) == last_headings:
            lines[0] += left_out(text)
        elif text:
            yield text
        last_headings = unmarked(text)
        yield from lines
    if labels := words([root], "; "):
        yield f"[Its axes and labels: {labels}]"


def _point(point: Element, format: str | None, is_1904: bool) -> str:
    stored = point.findtext("v") or point.text or ""
    return mark(stored, formatted(stored, point.get("formatCode", format), is_1904) if format else None)

"""What Word, Excel and PowerPoint have in common, as text: paragraphs, tables, pictures, equations and diagrams."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar
from xml.etree.ElementTree import Element

from subflows.agents.attachments.check import left_out, mark, unmarked
from subflows.agents.attachments.notation import formatted, is_symbol_font, list_number, symbol
from subflows.agents.attachments.package import Package, attribute, is_on, value
from subflows.agents.attachments.text import one_line, picture

Wrapping = tuple[tuple[str, str], ...]

_GRAPHICS_WITHOUT_TEXT = re.compile(r"wsp|wgp|wpc|lockedCanvas|model3d|\w+Zm|\w*slicer")  # shapes, and ways to browse
_HEADINGS = ("cat", "xVal", "strDim")  # of a chart's series
_VALUES = ("val", "yVal", "numDim")
_MATH = {
    "num": "({})/", "den": "({})", "sup": "^({})", "sub": "_({})", "lim": "_({})", "deg": "root({})", "fName": "{} ",
    "mr": "[{}]", "bar": "bar({})",
}  # fmt: skip


class Converter:
    """Gives the marked text of one part's elements. An element that has no rule gives that of its children."""

    def __init__(self, package: Package, part: str) -> None:
        self.package = package
        self.part = part

    def text(self, element: Element) -> str:
        self.package.reading.step()
        if rule := self.rules.get(element.tag):
            text: str = getattr(self, rule)(element)
            return text
        return self.inside(element)

    def inside(self, elements: Iterable[Element]) -> str:
        """Runs that look alike are wrapped together, since editors split them in the middle of words."""
        texts = []
        for wrapping, alike in itertools.groupby(elements, self.wrapping):
            text = "".join(map(self.text, alike))
            if wrapping and (core := text.strip()):
                before, after = zip(*wrapping, strict=True)
                text = text.replace(core, "".join((*before, core, *reversed(after))), 1)
            texts.append(text)
        return "".join(texts)

    def wrapping(self, element: Element) -> Wrapping:
        """What goes before and after a run whose looks change its meaning."""
        looks = element.find("rPr")
        if looks is None:
            return ()
        address = self.address(looks.find("hlinkClick"))
        wanted = {
            ("[", f"]({address})"): address,
            ("~~", "~~"): looks.get("strike", "noStrike") != "noStrike",
            ("^", "^"): looks.get("baseline", "0")[:1] not in "0-",
        }
        return tuple(filter(wanted.get, wanted))

    def address(self, element: Element | None) -> str:
        link = None if element is None else self.package.links(self.part).get(element.get("r:id", ""))
        if link is None or not link.is_external:
            return ""
        self.package.reading.spend(len(link.target))
        return link.target

    def target(self, element: Element, name: str = "r:id") -> str | None:
        """The part that an element shows. If the file lacks it, that is a cut."""
        link = self.package.links(self.part).get(element.get(name, ""))
        if link is None or link.is_external or link.target not in self.package.parts:
            self.package.reading.cuts.append(f"It shows content that is not in the file ({element.tag}).")
            return None
        return link.target

    def whole(self, part: str) -> str:
        """Another part, which has only what all formats have."""
        text = Converter(self.package, part).inside(self.package.xml(part))
        self.package.reading.spend(len(text))
        return text

    # Text

    def piece(self, element: Element) -> str:
        return mark(element.text) + self.inside(element)

    def run(self, element: Element) -> str:
        name = attribute(element, "rPr/sym", "typeface")
        text = element.findtext("t", "")
        if not is_symbol_font(name) or text.isascii():
            return self.inside(element)
        return mark(text, "".join(symbol(name, ord(each)) if each >= "\uf000" else each for each in text))

    def line_break(self, element: Element) -> str:
        return "\n"

    def nothing(self, element: Element) -> str:
        return ""

    def paragraphs(self, body: Element) -> str:
        lines = []
        counts: dict[int, tuple[object, int]] = {}  # by level: how its list is numbered, and its last number
        for paragraph in body:
            if not (text := self.text(paragraph).rstrip()):
                continue
            looks = paragraph.find("pPr")
            level = 0 if looks is None else min(int(looks.get("lvl", 0)), 8)
            own, shared = paragraph.find("pPr/buAutoNum"), body.find(f"lstStyle/lvl{level + 1}pPr/buAutoNum")
            has_own_bullet = looks is not None and any(each.tag in ("buNone", "buChar") for each in looks)
            numbering = shared if own is None and not has_own_bullet else own
            style, last = counts.get(level, (None, 0))
            counts = {above: count for above, count in counts.items() if above < level}
            if numbering is not None:
                number = last + 1 if style == numbering.attrib else int(numbering.get("startAt", 1))
                counts[level] = numbering.attrib, number
                text = f"{_label(number, numbering.get('type', ''))} {text}"
            lines.append(f"{'  ' * level}{text}\n")
        return "".join(lines)

    def paragraph(self, element: Element) -> str:
        return self.inside(element) + "\n"

    def table(self, element: Element) -> str:
        return "".join(table_row(map(self.text, row.findall("tc"))) + "\n" for row in element.findall("tr"))

    def equation(self, element: Element) -> str:
        """In one line, as it would be typed."""
        tag = element.tag
        if tag == "r":
            return self.text(element)
        parts = [self.equation(child) for child in element if not child.tag.endswith("Pr")]
        text = "".join(parts)
        if tag == "d":
            text = value(element, "dPr/sepChr", "|").join(parts)
            return value(element, "dPr/begChr", "(") + text + value(element, "dPr/endChr", ")")
        if tag == "nary":
            return value(element, "naryPr/chr", "∫") + text
        if tag == "acc":
            return text + value(element, "accPr/chr", "\u0302")
        if tag == "rad" and parts:
            return f"{''.join(parts[:-1]) or '√'}({parts[-1]})"
        if tag in ("mr", "eqArr"):
            text = ", ".join(parts)
        return _MATH.get(tag, "{}").format(text) if text else ""

    # Pictures and objects

    def picture(self, element: Element) -> str:
        return picture(attribute(element, "*/cNvPr", "descr") or attribute(element, "*/cNvPr", "title")) + "\n"

    def graphic(self, element: Element) -> str:
        text = self.inside(element)
        is_known = all(_GRAPHICS_WITHOUT_TEXT.fullmatch(each.tag) or each.tag in self.rules for each in element)
        if not text and not is_known:
            self.package.reading.cuts.append(f"An object that is not known is left out: {element.get('uri')!r:.100}.")
        return text

    def chart(self, element: Element) -> str:
        if (part := self.target(element)) is None:
            return ""
        text = "\n".join(_chart_lines(self.package, part, Converter(self.package, part).text))
        self.package.reading.spend(len(text))
        return f"\n{text}\n" + "".join(map(self.whole, self.package.linked(part, "chartUserShapes")))

    def diagram(self, element: Element) -> str:
        """SmartArt, as a list in which each box stands under the one that it belongs to."""
        if (part := self.target(element, "r:dm")) is None:
            return ""
        root, converter = self.package.xml(part), Converter(self.package, part)
        texts = {point.get("modelId"): one_line(converter.text(point)) for point in root.iterfind("ptLst/pt")}
        children: defaultdict[str | None, list[str | None]] = defaultdict(list)
        for link in sorted(root.iterfind("cxnLst/cxn"), key=lambda link: int(link.get("srcOrd", 0))):
            if link.get("type", "parOf") == "parOf":
                children[link.get("srcId")] += [link.get("parTransId"), link.get("destId"), link.get("sibTransId")]

        def lines(point: str | None, depth: int) -> Iterator[str]:
            if point in texts:
                if text := texts.pop(point):
                    yield f"{'  ' * depth}- {text}\n"
                for child in children[point]:
                    yield from lines(child, depth + bool(text))

        below = set(itertools.chain(*children.values()))
        text = "".join(line for point in sorted(texts, key=below.__contains__) for line in lines(point, 0))
        self.package.reading.spend(len(text))
        return f"\n[Diagram]\n{text}"

    def embedded(self, element: Element) -> str:
        link = self.package.links(self.part).get(element.get("r:id", ""))
        if link is not None and not link.is_external and link.target in self.package.parts:
            if (text := self.package.embedded(link.target)) is not None:
                return f"\n[Embedded file]\n{text}\n[End of the embedded file]\n"
            return "[Embedded object]\n"
        return self.inside(element)

    def comment(self, label: str, text: str) -> str:
        return f"[{label}: {one_line(text)}]\n" if unmarked(text).strip() else text

    rules: ClassVar[dict[str, str]] = {
        "t": "piece", "r": "run", "br": "line_break", "p": "paragraph", "txBody": "paragraphs", "tbl": "table",
        "oMath": "equation", "pic": "picture", "contentPart": "picture", "chart": "chart", "relIds": "diagram",
        "oleObj": "embedded", "oleObject": "embedded", "pPr": "nothing", "rPr": "nothing",
        "graphicData": "graphic",
    }  # fmt: skip


def _label(number: int, style: str) -> str:
    text = list_number(number, style)
    if style.endswith("ParenBoth"):
        return f"({text})"
    return f"{text})" if style.endswith("ParenR") else f"{text}."


def table_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"


def _chart_lines(package: Package, part: str, text_of: Callable[[Element], str]) -> Iterator[str]:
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
                label = name if tag in _VALUES else f"({tag})"
                lines.append(table_row([label, *cells]))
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
    if not format:
        return mark(stored)
    return mark(stored, formatted(stored, point.get("formatCode", format), is_1904))

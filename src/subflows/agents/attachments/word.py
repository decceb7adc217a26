"""A Word document as Markdown, with its tracked changes accepted."""

from __future__ import annotations

import email
import email.policy
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import ClassVar
from xml.etree.ElementTree import Element

from subflows.agents.attachments.check import left_out, mark, unmarked
from subflows.agents.attachments.notation import is_symbol_font, list_number, symbol
from subflows.agents.attachments.package import Package, attribute, is_on, value
from subflows.agents.attachments.shapes import Converter, Wrapping, table_row
from subflows.agents.attachments.text import check_box, one_line, picture
from subflows.core.errors import UsageError
from subflows.core.files import checked_encoding, decode

_MAX_SPAN = 100
_LEVELS = 9  # of a list
_CHARACTERS = {"tab": "\t", "ptab": "\t", "cr": "\n", "noBreakHyphen": "-"}
_MARKERS = re.compile(r"\w+(Start|End|Pr)|proofErr|sdt|smartTag|customXml|ins|moveTo|bdo|dir")
_FIELDS_WITHOUT_TEXT = re.compile(r"\s*(XE|TC|TA|RD|SET|ASK|NEXT\w*|ADVANCE|PRIVATE|ADDIN|FORM\w+|SEQ|PAGE)\b|\s*$")
_NOTES = {"footnote": "^", "endnote": "^end ", "comment": "Comment "}


def blocks(package: Package) -> Iterator[str]:
    document = _Document(package)
    yield from _margins(document, "header")
    yield from map(_Story(document, package.main).text, package.xml(package.main).iterfind("body/*"))
    for kind in _NOTES:
        for part in document.parts(f"{kind}s"):
            story = _Story(document, part)
            for note in package.xml(part):
                if text := story.inside(note).strip():
                    author = f" by {note.get('author')}" if note.get("author") else ""
                    yield f"[{document.note_label(kind, note)}]{author}: {text}\n\n"
    yield from _margins(document, "footer")


def _margins(document: _Document, kind: str) -> Iterator[str]:
    seen = {""}
    for part in document.parts(kind):
        text = one_line(_Story(document, part).inside(document.package.xml(part)))
        yield left_out(text) if unmarked(text) in seen else f"[Page {kind}: {text}]\n\n"
        seen.add(unmarked(text))


class _Document:
    """What its body, its notes and its margins share."""

    def __init__(self, package: Package) -> None:
        self.package = package
        self.numbering = Numbering(next(map(package.xml, self.parts("numbering")), Element("numbering")))
        self._styles = {each.get("styleId"): each for part in self.parts("styles") for each in package.xml(part)}
        self._notes: dict[str, dict[str | None, int]] = {kind: {} for kind in _NOTES}

    def parts(self, kind: str) -> list[str]:
        usual = sorted(filter(re.compile(rf"word/{kind}\d*\.xml").fullmatch, self.package.parts))
        return self.package.linked(self.package.main, kind) or usual

    def styles(self, id: str) -> list[Element]:
        """A style, and those that it is based on."""
        found: list[Element] = []
        while id and (style := self._styles.get(id)) is not None and len(found) < 20:
            found.append(style)
            id = value(style, "basedOn")
        return found

    def note_label(self, kind: str, element: Element) -> str:
        numbers = self._notes[kind]
        return f"{_NOTES[kind]}{numbers.setdefault(element.get('id'), len(numbers) + 1)}"


class _Story(Converter):
    """One flow of text: the body, a header, or the notes of one kind."""

    rules: ClassVar = {
        **Converter.rules,
        **dict.fromkeys(_CHARACTERS, "character"),
        **dict.fromkeys((f"{kind}Reference" for kind in _NOTES), "reference"),
        **dict.fromkeys(("del", "moveFrom", "sdtPr", "sectPr", "softHyphen", "lastRenderedPageBreak"), "nothing"),
        "sym": "symbol", "hyperlink": "hyperlink", "sdt": "control", "fldChar": "field", "instrText": "instruction",
        "fldSimple": "simple_field", "drawing": "drawing", "shape": "old_shape", "txbxContent": "text_box",
        "rt": "reading_aid", "altChunk": "chunk", "OLEObject": "embedded", "objectEmbed": "embedded",
    }  # fmt: skip

    def __init__(self, document: _Document, part: str) -> None:
        super().__init__(document.package, part)
        self._document = document
        self._fields: list[list[str]] = []  # the instructions of the fields that are open

    def text(self, element: Element) -> str:
        if element.tag in ("p", "r", "tc"):
            for child in element:
                self._check_known(child)
        return super().text(element)

    def _check_known(self, element: Element) -> None:
        """The check of the result sees no attributes, and an empty element in the text has its content in those."""
        has_only_attributes = element.keys() and not len(element)
        if has_only_attributes and element.tag not in self.rules and not _MARKERS.fullmatch(element.tag):
            self.package.reading.cuts.append(f"An element that is not known is left out: {element.tag!r:.60}.")

    # Paragraphs and runs

    def paragraph(self, element: Element) -> str:
        has_deleted_end = any(each.tag in ("del", "moveFrom") for each in element.iterfind("pPr/rPr/*"))
        if has_deleted_end or any(each.get("dropCap", "none") != "none" for each in element.iterfind("pPr/framePr")):
            return self.inside(element)  # it runs on into the next one
        style = value(element, "pPr/pStyle")
        styles = self._document.styles(style)
        looks = [each for owner in (element, *styles) for each in owner.iterfind("pPr")]
        label = self._document.numbering.label(looks, style)
        if not (text := self.inside(element).strip()):
            return ""
        name = value(styles[0], "name") if styles else style
        if heading := re.fullmatch(r"title|heading ?([1-6])", name, re.IGNORECASE):
            label = f"{'#' * int(heading[1] or 1)} {label.lstrip()}"
        return f"{label}{text}\n\n"

    def wrapping(self, element: Element) -> Wrapping:
        looks = element.find("rPr")
        if looks is None or element.find("t") is None:
            return ()
        wanted = {
            ("[Hidden: ", "]"): is_on(looks.find("vanish")),
            ("~~", "~~"): is_on(looks.find("strike")) or is_on(looks.find("dstrike")),
            ("**", "**"): is_on(looks.find("b")),
            ("*", "*"): is_on(looks.find("i")),
            ("^", "^"): value(looks, "vertAlign") == "superscript",
        }
        return tuple(filter(wanted.get, wanted))

    def run(self, element: Element) -> str:
        font = attribute(element, "rPr/rFonts", "ascii")
        if not is_symbol_font(font):
            return self.inside(element)
        return "".join(_in_font(each.text or "", font) if each.tag == "t" else self.text(each) for each in element)

    def character(self, element: Element) -> str:
        return _CHARACTERS[element.tag]

    def symbol(self, element: Element) -> str:
        return symbol(element.get("font", ""), int(element.get("char", "20"), 16))

    def reading_aid(self, element: Element) -> str:
        return f"({self.inside(element)})"

    def hyperlink(self, element: Element) -> str:
        text, address = self.inside(element), self.address(element)
        return f"[{text}]({address})" if address else text

    def reference(self, element: Element) -> str:
        return f"[{self._document.note_label(element.tag.removesuffix('Reference'), element)}]"

    def table(self, element: Element) -> str:
        rows = []
        for row in filter(len, _find(element, "tr")):
            cells = [""] * _span(row, "trPr/gridBefore", 0)
            for cell in _find(row, "tc"):
                cells += [self.text(cell), *[""] * (_span(cell, "tcPr/gridSpan", 1) - 1)]
            rows.append(cells)
        if not rows:
            return ""
        width = max(map(len, rows))
        self.package.reading.spend(3 * width * len(rows))
        rows.insert(1, ["---"] * width)
        return "".join(table_row(cells + [""] * (width - len(cells))) + "\n" for cells in rows) + "\n"

    # Forms and fields

    def control(self, element: Element) -> str:
        text, box = self.inside(element), element.find("sdtPr/checkbox")
        if box is None or len("".join(element.itertext()).strip()) > 1:
            return text
        gap = "\n\n" if text.endswith("\n") else ""
        return left_out(text) + check_box(is_on(box.find("checked"))) + gap

    def simple_field(self, element: Element) -> str:
        return self.inside(element) or _field_without_result(element.get("instr", ""))

    def instruction(self, element: Element) -> str:
        if self._fields:
            self._fields[-1].append(element.text or "")
        return ""

    def field(self, element: Element) -> str:
        """A field's text stands between its `separate` and its `end`, as ordinary runs."""
        kind = element.get("fldCharType")
        if kind == "begin":
            self._fields.append([])
            return "".join(map(_form_value, element.iterfind("ffData/*")))
        if not self._fields:
            return ""
        if kind == "separate":
            self._fields[-1].append("\0")
            return ""
        instruction, has_result, _ = "".join(self._fields.pop()).partition("\0")
        if link := re.match(r'\s*HYPERLINK\s+"([^"]+)"', instruction):
            return f" ({link[1]})"
        return "" if has_result else _field_without_result(instruction)

    # What stands beside the text

    def drawing(self, element: Element) -> str:
        text = self.inside(element)
        description = attribute(element, "*/docPr", "descr") or attribute(element, "*/docPr", "title")
        if description and text.strip() in ("", picture(None)):
            return picture(description)
        return text.rstrip("\n") if text.startswith("[Picture") else text

    def old_shape(self, element: Element) -> str:
        """Watermarks and WordArt have their text in an attribute."""
        words = "".join(f"[{path.get('string')}]" for path in element.iterfind("textpath[@string]"))
        pictures = "".join(picture(element.get("alt") or each.get("title")) for each in element.iterfind("imagedata"))
        return words + pictures + self.inside(element)

    def text_box(self, element: Element) -> str:
        text = self.inside(element).strip()
        return f"[Text box: {text}]" if text else ""

    def chunk(self, element: Element) -> str:
        """Another file that Word shows in this place."""
        from subflows.agents.attachments.markup import markdown

        package = self.package
        if (part := self.target(element)) is None:
            return ""
        if (text := package.embedded(part)) is not None:
            return f"{text}\n\n"
        content, encoding = package.read(part), package.reading.encoding
        try:
            if part.endswith((".mht", ".mhtml")) or content.startswith(b"MIME-Version"):
                pages = email.message_from_bytes(content, policy=email.policy.default).walk()
                sources = [_page(page, encoding) for page in pages if page.get_content_subtype() in ("html", "plain")]
                text = "\n\n".join(markdown(source, package.reading) for source in sources) or None
            elif part.endswith(".txt"):
                text = decode(content, "A text inside it", encoding)
            elif part.endswith(("htm", "html")) or content.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<"):
                text = markdown(decode(content, "A page inside it", encoding), package.reading)
        except UsageError as error:
            package.reading.cuts.append(str(error))
            text = ""
        if text is None:
            return ""
        package.converted.add(part)
        return f"{unmarked(text)}\n\n"


def _page(page: email.message.Message, encoding: str | None) -> str:
    content = page.get_payload(decode=True)
    assert isinstance(content, bytes)
    return decode(content, "A page inside it", checked_encoding(page.get_content_charset(encoding)))


def _find(parent: Element, tag: str) -> Iterator[Element]:
    """Rows and cells may be wrapped, as in a form's repeating section."""
    for child in parent:
        if child.tag == tag:
            yield child
        else:
            yield from _find(child, tag)


def _span(element: Element, path: str, default: int) -> int:
    return min(int(value(element, path) or default), _MAX_SPAN)


def _in_font(text: str, font: str) -> str:
    return mark(text, "".join(each if each.isspace() else symbol(font, ord(each)) for each in text))


def _form_value(data: Element) -> str:
    if data.tag == "checkBox":
        state = data.find("checked")
        if state is None:
            state = data.find("default")
        return check_box(is_on(state))
    if data.tag == "ddList":
        chosen = int(value(data, "result") or value(data, "default", "0"))
        return "".join(entry.get("val", "") for entry in data.findall("listEntry")[chosen : chosen + 1])
    return ""


def _field_without_result(instruction: str) -> str:
    return "" if _FIELDS_WITHOUT_TEXT.match(instruction) else f"[Field: {one_line(instruction)}]"


class Numbering:
    """Counts a document's paragraphs, which must come in their order."""

    def __init__(self, root: Element) -> None:
        self._lists = {each.get("numId"): each for each in root.iterfind("num")}
        self._schemes = {each.get("abstractNumId"): each for each in root.iterfind("abstractNum")}
        self._by_style = {value(each, "styleLink"): each for each in self._schemes.values()}
        self._counts: defaultdict[Element, dict[int, int]] = defaultdict(dict)  # lists of one scheme count together
        self._begun: set[tuple[Element, int]] = set()

    def label(self, looks: Sequence[Element], style: str) -> str:
        """`looks` are the paragraph's own properties, and then those of its styles."""
        used = self._lists.get(_first(looks, "numPr/numId"))
        scheme = self._schemes.get(value(used, "abstractNumId"))
        if used is None or scheme is None:
            return ""
        if link := value(scheme, "numStyleLink"):
            scheme = self._by_style.get(link, scheme)
        rules = {int(each.get("ilvl", 0)): each for each in (*scheme.iterfind("lvl"), *used.iterfind("*/lvl"))}
        of_style = next((level for level, rule in rules.items() if style and value(rule, "pStyle") == style), 0)
        level = min(max(int(_first(looks, "numPr/ilvl") or of_style), 0), _LEVELS - 1)
        rule = rules.get(level)
        counts = self._count(used, scheme, rules, level)
        pattern = value(rule, "lvlText")[:100]
        if rule is None or value(rule, "numFmt") == "bullet":
            return "  " * level + _bullet(rule, pattern) + " "

        def number(found: re.Match[str]) -> str:
            at = int(found[1]) - 1
            style = "decimal" if is_on(rule.find("isLgl")) else value(rules.get(at), "numFmt")
            return "" if style == "none" else list_number(counts.get(at, 1), style)

        text = re.sub("%([1-9])", number, pattern)
        return f"{'  ' * level}{text} " if text else ""

    def _count(self, used: Element, scheme: Element, rules: dict[int, Element], level: int) -> dict[int, int]:
        counts = self._counts[scheme]
        for at in range(level + 1):
            restart = value(used, f"lvlOverride[@ilvl='{at}']/startOverride")
            if at not in counts or (restart and (used, at) not in self._begun):
                counts[at] = int(restart or value(rules.get(at), "start", "1"))
            elif at == level:
                counts[at] += 1
            self._begun.add((used, at))
        for below in range(level + 1, _LEVELS):
            if level < int(value(rules.get(below), "lvlRestart") or below):
                counts.pop(below, None)
        return counts


def _first(looks: Sequence[Element], path: str) -> str | None:
    return next(filter(None, (value(each, path) for each in looks)), None)


def _bullet(rule: Element | None, character: str) -> str:
    """A dash, unless the bullet is a box or a tick, as in a checklist."""
    shown = symbol(attribute(rule, "rPr/rFonts", "ascii"), ord(character[0])) if character else ""
    return shown if shown in tuple("☐☑☒✓✗") else "-"

"""An Office file as its parts: their XML, the links between them, and all the text that they hold.

`pieces` lists what is not known to be free of content. So a part or an element that is new to us shows up as a cut.
"""

from __future__ import annotations

import functools
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError, XMLParser

from subflows.agents.attachments.text import Reading, fair_share

MAX_SHEET_BYTES = 20 * 2**20  # of all sheets together: some 500,000 cells, which is more than any context holds
SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")

_PARTS_WITHOUT_CONTENT = re.compile(
    # Looks and settings
    r"styles|stylesWithEffects|theme|themeOverride|settings|webSettings|fontTable|font|numbering|glossaryDocument|"
    r"(slide|notes|handout)Master|slideLayout|presProps|viewProps|tableStyles|diagram(Layout|Colors|QuickStyle)|"
    r"chart(Color)?Style|style-map|printerSettings|attachedToolbars|keyMapCustomizations|vbaProject|webextension\w*|"
    # Pictures and sounds, which are marked where they stand
    r"image|hdphoto|audio|video|media|model3d|"
    # What other parts show, and the data that programs keep for themselves
    r"sharedStrings|diagramDrawing|calcChain|table|pivotTable|pivotCacheDefinition|externalLink|connections|"
    r"volatileDependencies|xmlMaps|revisionHeaders|changesInfo|customXml|customProperty|tags|"
    r"powerPivotData|FeaturePropertyBag|jsaProject|(presentation|workbook|document)metadata"
)
_PARTS_SHOWN_BY_ID = re.compile(
    r"slide|worksheet|header|footer|chart(Ex)?|diagramData|package|oleObject|aFChunk|control"
)
_NOT_TEXT = re.compile(
    r"f|nf|sqref|formatCode|instrText|fldData|binData|binary|separator|author|tableStyleId|align|posOffset|"
    r"pct[A-Z]\w+"
)
_NO_TEXT_INSIDE = re.compile(
    r"timing|from|to|ClientData|definedNames|conditionalFormatting|dataValidations|autoFilter|pivotSource|pivotFmts|"
    r"printSettings|customSheetViews|OLEObject|filtered\w+"
)
_DROPPED = {"del", "moveFrom", "rPh", "externalData"}  # revisions, phonetic hints, and the source of a chart's values
_UP_TO_LAST_ROW = re.compile(rb".*</(\w+:|)row>", re.DOTALL)
_HTML_IN_VML = re.compile(rb"<br>|<!\[(end)?if[^>]*>")
_CHUNK = 2**14


class Link(NamedTuple):
    kind: str
    target: str
    """A part's name, or an address."""
    is_external: bool


class Package:
    """Tags and attributes have no namespace here, so that both dialects read alike. A link's id is under `r:`."""

    def __init__(
        self, archive: zipfile.ZipFile, main: str, reading: Reading, convert: Callable[[bytes, Reading], str | None]
    ) -> None:
        self.main = main
        self.reading = reading
        self.parts = {part.filename.lower(): part for part in archive.infolist()}
        self.shortened: set[str] = set()
        """The sheets whose last rows were left out."""
        self.converted: set[str] = set()
        """The parts that need no check here: files that had their own, and pictures."""
        self._archive = archive
        self._convert = convert
        self._trees: dict[str, Element] = {}
        self._links: dict[str, dict[str, Link]] = {}
        sizes = [part.file_size for name, part in self.parts.items() if SHEET.fullmatch(name)]
        self._sheet_share = fair_share(sizes, MAX_SHEET_BYTES)

    def read(self, name: str) -> bytes:
        part, share = self.parts[name], self._sheet_share
        if share is not None and part.file_size > share and SHEET.fullmatch(name):
            self.shortened.add(name)
            return _whole_rows(read_part(self._archive, part, share))
        self.reading.spend(part.file_size)
        return read_part(self._archive, part)

    def xml(self, name: str) -> Element:
        if name not in self._trees:
            content = self.read(name)
            if name.endswith(".vml"):
                content = _HTML_IN_VML.sub(b" ", content)
            self._trees[name] = _parse(content, self.reading)
        return self._trees[name]

    def links(self, name: str) -> dict[str, Link]:
        if name not in self._links:
            folder, file = posixpath.split(name)
            listing = f"{folder}/_rels/{file}.rels"
            entries = self.xml(listing) if listing in self.parts else ()
            self._links[name] = {entry.get("Id", ""): _link(folder, entry) for entry in entries}
        return self._links[name]

    def linked(self, name: str, kind: str) -> list[str]:
        targets = (link.target for link in self.links(name).values() if link.kind == kind)
        return [target for target in dict.fromkeys(targets) if target in self.parts]

    def embedded(self, name: str) -> str | None:
        """The text of a part that is an Office file itself."""
        text = self._convert(self.read(name), self.reading)
        if text is not None:
            self.converted.add(name)
        return text

    def pieces(self) -> Iterator[str]:
        """Each text and value in the file. A part that has content and is not XML is added to the cuts."""
        waiting, seen = [self.main], {self.main, *self.converted}
        while waiting:
            name = waiting.pop()
            try:
                root = self.xml(name)
            except (KeyError, ParseError):
                self.reading.cuts.append(f"The embedded object {name!r:.100} can't be read.")
                continue
            yield from _pieces(root)
            if links := self.links(name):
                used = {id for element in root.iter() for id in _link_ids(element)}
                targets = {link.target for id, link in links.items() if _has_content(link, id in used)}
                waiting += sorted(targets - seen)
                seen |= targets


def read_part(archive: zipfile.ZipFile, part: zipfile.ZipInfo, size: int | None = None) -> bytes:
    """Never unpacks more than the archive declares, which a `read` without a size does."""
    with archive.open(part) as file:
        return file.read(part.file_size if size is None else size)


def value(element: Element | None, path: str, default: str = "") -> str:
    """The `val` of the element at `path`, which is how Office writes most properties."""
    found = None if element is None else element.find(path)
    return default if found is None else found.get("val", default)


def attribute(element: Element | None, path: str, name: str) -> str:
    found = None if element is None else element.find(path)
    return "" if found is None else found.get(name, "")


def is_on(element: Element | None) -> bool:
    return element is not None and element.get("val") not in ("0", "false", "off")


def _link(folder: str, entry: Element) -> Link:
    kind, target = entry.get("Type", "").rpartition("/")[2], entry.get("Target", "")
    if entry.get("TargetMode") == "External" or kind == "hyperlink":
        return Link(kind, target, True)
    path = posixpath.join("/", folder, unquote(target).replace("\\", "/"))
    return Link(kind, posixpath.normpath(path).lstrip("/").lower(), False)


def _has_content(link: Link, is_used: bool) -> bool:
    if link.is_external or _PARTS_WITHOUT_CONTENT.fullmatch(link.kind):
        return False
    return is_used or not _PARTS_SHOWN_BY_ID.fullmatch(link.kind)


def _link_ids(element: Element) -> list[str]:
    return [id for name, id in element.items() if name.startswith("r:")]


def _pieces(root: Element) -> Iterator[str]:
    waiting = [root]
    while waiting:
        element = waiting.pop()
        if element.tail:
            yield element.tail
        if not _NO_TEXT_INSIDE.fullmatch(element.tag):
            if element.text and not _NOT_TEXT.fullmatch(element.tag):
                yield element.text
            waiting += reversed(element)


def _parse(content: bytes, reading: Reading) -> Element:
    if b"<!DOCTYPE" in content.replace(b"\0", b""):
        raise ParseError("Office writes no entities, and they can grow without a bound")
    parser = XMLParser()
    for start in range(0, len(content), _CHUNK):
        reading.step()
        parser.feed(content[start : start + _CHUNK])
    root: Element = parser.close()
    for element in reversed(list(root.iter())):  # children first
        reading.step()
        element.tag = _local(element.tag)
        if element.keys():
            element.attrib = {_local(name): text for name, text in element.items()}
        if element.tag in _DROPPED or (element.tag == "tr" and element.find("trPr/del") is not None):
            element.clear()
        elif len(element) and element.find("AlternateContent") is not None:
            element[:] = [each for child in element for each in _chosen(child)]
    return root


@functools.lru_cache(4096)
def _local(name: str) -> str:
    space, _, local = name.rpartition("}")
    is_link = space.endswith("/relationships") and "officeDocument" in space
    return f"r:{local}" if is_link else local


def _chosen(element: Element) -> list[Element]:
    """Office writes what is new twice, once for older programs. This takes the first form that has text or a link."""
    if element.tag != "AlternateContent":
        return [element]
    for form in element:
        if any((each.text or "").strip() or _link_ids(each) for each in form.iter()):
            return list(form)
    return [each for form in element[:1] for each in form]


def _whole_rows(start: bytes) -> bytes:
    """The start of a sheet's XML, closed after its last whole row."""
    rows = _UP_TO_LAST_ROW.match(start)
    if rows is None:
        return b"<worksheet/>"
    return b"%s</%ssheetData></%sworksheet>" % (rows[0], rows[1], rows[1])

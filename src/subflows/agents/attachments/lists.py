"""The numbers that Word puts before paragraphs, such as "4.2" or "(b)". The file holds only the rules for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from subflows.agents.attachments.notation import list_number, symbol
from subflows.agents.attachments.package import is_on, value

_LEVELS = 9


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
        return text and f"{'  ' * level}{text} "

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
    font = None if rule is None else rule.find("rPr/rFonts")
    shown = character and symbol("" if font is None else font.get("ascii", ""), ord(character[0]))
    return shown if shown in tuple("☐☑☒✓✗") else "-"

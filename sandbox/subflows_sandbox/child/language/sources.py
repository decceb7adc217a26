"""Finds the Python in what a model sent, and maps positions back to that text."""

import ast

from .advice import for_syntax
from .ownership import SCRIPT
from .refusals import Refusal

FENCES = ("```", "~~~")


class Source:
    """The code without its fence and margin. Dropped lines stay as blank ones, so line numbers need no mapping."""

    def __init__(self, sent: list[str], kept: range, margin: str) -> None:
        self.sent = sent
        self.lines = [line.removeprefix(margin) if i in kept else "" for i, line in enumerate(sent)]
        self.text = "\n".join(self.lines)

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""

    def margin(self, number: int) -> int:
        line = self.line(number)
        return len(self.sent[number - 1]) - len(line) if line else 0

    def column(self, number: int, offset: int) -> int:
        """The column of an offset in UTF-8 bytes, which is how the compiler counts."""
        return self.margin(number) + len(self.line(number).encode()[:offset].decode(errors="ignore")) + 1

    def refusal(self, node: ast.AST, message: str, hint: str) -> Refusal:
        line = getattr(node, "lineno", 1)
        return Refusal(message, line, self.column(line, getattr(node, "col_offset", 0)), hint)

    def syntax_refusal(self, error: SyntaxError, *, parsed: bool) -> Refusal:
        line = min(error.lineno or 1, len(self.lines))
        offset = max(error.offset or 1, 1)
        column = self.column(line, offset - 1) if parsed else self.margin(line) + offset
        return Refusal(f"{type(error).__name__}: {error.msg}", line, column, for_syntax(error.msg, self.line(line)))


def parse(text: str) -> tuple[Source, ast.Module]:
    sent = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    _check_characters(sent)
    refusals = []
    for source in _readings(sent):
        try:
            return source, ast.parse(source.text, SCRIPT)
        except SyntaxError as error:
            refusals.append(source.syntax_refusal(error, parsed=False))
    # The reading that got furthest is the one that the author meant.
    raise max(refusals, key=lambda refusal: refusal.line)


def _check_characters(sent: list[str]) -> None:
    for number, line in enumerate(sent, 1):
        if "\0" in line or not line.isascii():
            for column, character in enumerate(line, 1):
                if character == "\0" or "\ud800" <= character <= "\udfff":
                    hint = "Remove it, or write it as an escape inside a string."
                    raise Refusal(f"the source contains the character {character!r}", number, column, hint)


def _readings(sent: list[str]) -> list[Source]:
    """The ways to read the text, likeliest first. A fence may also be part of a prompt inside the script."""
    fences = [i for i, line in enumerate(sent) if line.lstrip().startswith(FENCES)]
    spans = [range(len(sent))]
    if fences:
        opening = fences[0]
        if not "".join(sent[:opening]).strip():
            spans.clear()
        bare = [i for i in fences[1:] if not sent[i].strip().strip("`~")]
        if bare and not spans:
            spans.append(range(opening + 1, bare[-1]))
        elif bare and _is_prose(sent[:opening]):
            spans.insert(0, range(opening + 1, bare[-1]))
        if not spans or spans[0].start:
            spans.append(range(opening + 1, len(sent)))
    readings = []
    for span in spans:
        first = next((sent[i] for i in span if sent[i].strip() and not sent[i].lstrip().startswith("#")), "")
        readings.append(Source(sent, span, first[: len(first) - len(first.lstrip(" \t"))]))
    return readings


def _is_prose(lines: list[str]) -> bool:
    return not any('"""' in line or "'''" in line or line.endswith("\\") for line in lines)

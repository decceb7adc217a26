"""Finds the JSON in a reply that holds other things too, and respells near-JSON. One pass, whatever the input."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from subflows_sandbox.shared.schemas.strict_json import MAX_DEPTH, TOO_DEEP, Invalid, dumps

MAX_FRAGMENTS = 100

_THINKING = r"(?i:think|thinking|thought|thoughts|reasoning|reflection|scratchpad)"
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SCALAR = rf"{_STRING}|[\w.+-]++"

# Every repeat is possessive and stops at the next character that could start a match, which keeps a search linear.
_LANDMARK = re.compile(
    rf"""
      <(?P<thinking>{_THINKING})>
    | (?P<thought></{_THINKING}>)
    | (?:(?<!`)```++(?:[\w-]*+[ \t\r]*+\n)?|<(?:answer|result|output|json)>)\s*+(?P<scalar>{_SCALAR})\s*+(?=```|</)
    | (?<!\\)(?P<encoded>(?="[{{\[]++\\["n]){_STRING})
    | (?P<opener>
          \{{(?=\s*+(?:["'“{{}}]|/[/*]|\\["n]|[\w$-]++\s*+:|\Z))
        | \[(?![-\d.,\s]++\))(?![ ]\])(?=\s*+(?:["'“{{\[\]]|/[/*]|\\["n]|[\w.+-]++\s*+(?:[,\]]|\Z)|\Z))
      )
    """,
    re.VERBOSE | re.DOTALL,
)
_TOKEN = re.compile(
    rf"""
      (?P<string>{_STRING}?)
    | (?P<open>[{{\[]) | (?P<close>[}}\]]) | (?P<comma>,)
    | (?<![\w\\])'(?P<quoted>(?:[^'\\\n]++|\\.)*+)'
    | (?P<comment>(?<!:)//[^\n]*+|/\*.*?(?:\*/|\Z))
    | (?P<key>(?<![\w$])(?!\d)[\w$]++(?=\s*+:))
    | (?P<thought></{_THINKING}>)
    | (?P<other>[\w$.+-]++|\S)
    """,
    re.VERBOSE | re.DOTALL,
)
_MORE_MEMBERS = re.compile(rf"\s*+,\s*+{_STRING}\s*+:", re.DOTALL)
_IN_STRING = re.compile(r'\\.|["\x00-\x1f]', re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(slots=True)
class Fragments:
    """What a reply holds outside its thinking."""

    texts: dict[str, None] = field(default_factory=dict)
    """The distinct outermost pieces that look like JSON, respelled, in order."""
    start: int = 0
    """Where the reply's last thinking ends."""


def find_fragments(text: str) -> Fragments:
    """Raises `Invalid` if some JSON is cut off: what came before may be a draft, and what is inside is only a part."""
    found = Fragments()
    position = 0
    while landmark := _LANDMARK.search(text, position):
        position = landmark.end()
        if name := landmark["thinking"]:
            end = re.compile(f"</{name}>", re.IGNORECASE).search(text, position)
            if end is None:
                raise Invalid("output: the reply ends inside its thinking, before an answer")
            position = found.start = end.end()
        elif landmark["thought"]:
            # Some chat templates put the opening tag in the prompt.
            found = Fragments(start=position)
        elif landmark["opener"]:
            fragment, position = _read_container(text, landmark.start())
            found.texts[fragment] = None
        else:
            found.texts[respell_scalar(landmark["scalar"] or landmark["encoded"])] = None
        if len(found.texts) > MAX_FRAGMENTS:
            raise Invalid(f"output: more than {MAX_FRAGMENTS} pieces of JSON; give one answer")
    return found


def _read_container(text: str, start: int) -> tuple[str, int]:
    """The array or object at `start`, in JSON's spelling as far as that is certain, and where it ends."""
    pieces: list[str] = []
    depth = 0
    for token in _TOKEN.finditer(text, start):
        kind, piece = token.lastgroup, token[0]
        if kind == "open":
            depth += 1
            if depth > MAX_DEPTH:
                raise Invalid(TOO_DEEP)
        elif kind == "close":
            depth -= 1
            if pieces[-1] == "," and pieces[-2] not in ("[", "{", ","):
                pieces.pop()
        elif kind == "thought":
            return "", token.start()
        elif kind == "comment":
            # A comment with an ellipsis stands for data that was left out, so it stays and spoils the fragment.
            if "..." not in piece and "…" not in piece:
                continue
        elif kind == "key":
            piece = f'"{piece}"'
        elif kind != "comma":
            piece = respell_scalar(piece)
        pieces.append(piece)
        if depth == 0:
            if _MORE_MEMBERS.match(text, token.end()):
                raise Invalid("output: the brackets don't match: members follow the closing one")
            return " ".join(pieces), token.end()
    raise Invalid("output: the JSON is cut off, or a quote or bracket is not closed; give all of it, shorter if needed")


def respell_whole(text: str) -> str:
    """`text` in JSON's spelling, if it is one value and nothing else. Raises `Invalid`."""
    if not text.startswith(("[", "{")):
        return respell_scalar(text)
    fragment, end = _read_container(text, 0)
    return fragment if end == len(text) else text


def respell_scalar(text: str) -> str:
    """A string with raw control characters, or a Python literal, as JSON. Anything else stays invalid."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        inner = text[1:-1]
        if re.fullmatch(rf"(?:[^{text[0]}\\]++|\\.)*+", inner, re.DOTALL):
            return f'"{_IN_STRING.sub(_escape, inner)}"'
    return _PYTHON_WORDS.get(text, text)


def _escape(match: re.Match[str]) -> str:
    piece = match[0]
    if piece == "\\'":
        return "'"
    is_escaped = len(piece) == 2
    return piece if is_escaped else dumps(piece)[1:-1]

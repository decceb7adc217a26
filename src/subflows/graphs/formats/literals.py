"""Text as itself, inside a template or an expression."""

from __future__ import annotations

import json
import re


def quoted(text: str) -> str:
    """A string, in both CEL and Jinja."""
    return f"'{text}'" if re.fullmatch(r"[\w .-]*", text) else json.dumps(text, ensure_ascii=False)


def verbatim(text: str) -> str:
    """A template that gives exactly this, whatever follows it."""
    return f"{{{{ {quoted(text)} }}}}" if re.search(r"\{[{%#]|[{\n]\Z|\r", text) else text

"""The page, put together from the files in `static`. The server and an exported file differ only in their data."""

from __future__ import annotations

import base64
import hashlib
import re
from importlib.resources import files
from string import Template

# Each after those that it imports: they are joined into one module, because a lone file can't import.
_MODULES = (
    "dom", "words", "actions", "place", "sources", "forms", "questions", "runs", "timeline", "diffs", "job",
    "graph", "logs", "tabs", "costs", "compare", "scores", "run", "main",
)  # fmt: skip
_IMPORT = re.compile(r"^import [^;]*;$", re.MULTILINE)


def assemble(snapshot: str | None = None) -> tuple[str, str]:
    """The HTML and its content security policy. With a snapshot, which is JSON, the page may send no request."""
    script, style = "\n".join(_IMPORT.sub("", _read(f"{name}.js")) for name in _MODULES), _read("style.css")
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:; base-uri 'none'; "
        "form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    if snapshot is None:
        policy += "; connect-src 'self'"
    data = (snapshot or "null").replace("<", "\\u003c")
    return Template(_read("index.html")).substitute(policy=policy, script=script, style=style, snapshot=data), policy


def _read(name: str) -> str:
    return (files("subflows.web") / "static" / name).read_text("utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

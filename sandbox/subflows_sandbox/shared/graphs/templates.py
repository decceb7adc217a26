"""Sandboxed Jinja."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jinja2
from jinja2 import meta
from jinja2.filters import do_urlencode
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from subflows_sandbox.shared.graphs.scopes import BadCode, lookup


class _Absent(jinja2.ChainableUndefined):
    """A node that has not run prints as nothing. A field that its output lacks is a mistake."""

    __slots__ = ()

    def __str__(self) -> str:
        return "" if self._undefined_obj is missing else self._fail_with_undefined_error()


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """In data, `order.items` means the field and not the method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class _Encoded(str):
    """Fit for a query as it is."""


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, indent=indent)


def _text(value: Any) -> str:
    if value is None or isinstance(value, str | jinja2.Undefined):
        return "" if value is None else str(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _quoted(value: Any) -> str:
    return value if isinstance(value, _Encoded) else quote(str(value), safe="")


@functools.cache
def _environment(strict: bool, query: bool) -> _Environment:
    environment = _Environment(
        undefined=_Absent if strict else jinja2.ChainableUndefined, finalize=_quoted if query else None, optimized=False
    )
    environment.filters.update(tojson=_to_json, text=_text, urlencode=lambda value: _Encoded(do_urlencode(value)))
    del environment.filters["random"], environment.globals["lipsum"]  # a resumed run must send the same prompts
    return environment


class Template:
    def __init__(self, source: str, strict: bool, query: bool = False) -> None:
        self._source = source
        self._strict = strict
        environment = _environment(strict, query)
        try:
            tree = environment.parse(source)
            self.names = sorted(meta.find_undeclared_variables(tree))
            self._template = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise BadCode(f"bad template, in its line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError):
            raise BadCode("bad template: it is too long or nested too deeply") from None

    def evaluate(self, state: Mapping[str, Any], local: Mapping[str, Any]) -> str:
        try:
            return self._template.render({"state": state, "lookup": functools.partial(lookup, state), **state, **local})
        except MemoryError:
            raise
        except Exception as error:
            if not self._strict:
                return self._source
            absent = isinstance(error, jinja2.UndefinedError)
            hint = ". Pass that value, or add `| default('')`." if absent else ""
            raise BadCode(f"the template failed: {str(error)[:300]}{hint}") from None

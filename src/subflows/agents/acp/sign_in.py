"""Which of a coding agent's ways to sign in need no person. The protocol does not say, so only clear signs count."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from subflows.core.secrets.values import is_secret_name

Method = dict[str, Any]
"""As the agent sent it: the SDK drops `vars`, which agents still send."""

_BY_KEY = re.compile("api.?key", re.IGNORECASE)
_BY_EARLIER_LOGIN = re.compile("cached.?(token|credentials?)", re.IGNORECASE)
_BY_A_PERSON = re.compile("log.?in|sign.?in|oauth|browser|device", re.IGNORECASE)


def methods_in(greeting: Mapping[str, Any]) -> list[Method]:
    methods = greeting.get("authMethods")
    if not isinstance(methods, list):
        return []
    return [method for method in methods if isinstance(method, dict) and isinstance(method.get("id"), str)]


def unattended(methods: list[Method], environment: Mapping[str, str]) -> list[str]:
    """Their ids, in the order to try them: first those that name a key which it has."""
    given = {name for name, value in environment.items() if value}
    keys = set(filter(is_secret_name, given))
    usable = [method for method in methods if _needs_no_person(method, given, keys)]
    usable.sort(key=lambda method: keys.isdisjoint(_words_of(method)))
    return [method["id"] for method in usable]


def _needs_no_person(method: Method, given: set[str], keys: set[str]) -> bool:
    kind, title = method.get("type", "agent"), f"{method['id']} {method.get('name')}"
    if kind == "env_var":
        return given.issuperset(_variables(method))
    if kind != "agent":
        return False
    if _BY_EARLIER_LOGIN.fullmatch(method["id"]):
        return True
    return bool(keys and _BY_KEY.search(title) and not _BY_A_PERSON.search(title))


def _words_of(method: Method) -> list[str]:
    as_variable = method["id"].replace("-", "_").upper()
    return [as_variable, *_variables(method), *re.findall(r"\w+", f"{method.get('name')} {method.get('description')}")]


def can_be_chosen(method: Method) -> bool:
    """One for a terminal is a program of its own, and never goes to `authenticate`."""
    return method.get("type") != "terminal"


def advice(methods: list[Method]) -> str:
    fix = "Give it its key in env=, or log in once with its own command"
    choices = ", ".join(map(_described, filter(can_be_chosen, methods)))
    if not choices:
        return fix
    return f"{fix}, or choose with auth= from: {choices}"


def _described(method: Method) -> str:
    about = " and ".join(_variables(method)) or method.get("name", "")
    return f"{method['id']!r} ({about})"


def _variables(method: Method) -> list[str]:
    """Those that it can't do without."""
    listed = method.get("vars")
    if not isinstance(listed, list):
        listed = [{"name": method.get("varName")}]
    needed = [each.get("name") for each in listed if isinstance(each, dict) and not each.get("optional")]
    return [name for name in needed if isinstance(name, str)]

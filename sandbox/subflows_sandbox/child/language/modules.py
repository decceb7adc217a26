"""The modules that a script may import. It never holds a real module, only a view of chosen names."""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

from subflows_sandbox.shared.modules import MODULES

from . import advice
from .attributes import Formatter, is_guarded
from .refusals import Forbidden
from .sealing import sealed

_SUBMODULES = {"collections": "abc", "json": "decoder", "os": "path", "urllib": "parse"}

PERMITTED = frozenset({*MODULES, *_SUBMODULES, *map(".".join, _SUBMODULES.items())})
MOSTLY_REFUSED = frozenset({"ast", "io", "os", "os.path", "posixpath", "urllib"})
"""A script that uses another member of these is refused before it runs."""
STAND_INS = frozenset({"asyncio", "subflows"})

# Where a module reflects on objects, its names are listed, so that what a later Python adds stays out until reviewed.
_PURE_PATHS = "basename commonpath commonprefix dirname isabs join normpath sep split splitext"
_ONLY = {
    "ast": "",
    "hashlib": "blake2b blake2s md5 new sha1 sha224 sha256 sha384 sha512 sha3_256 sha3_512",
    "io": "BytesIO StringIO SEEK_CUR SEEK_END SEEK_SET",
    "os": "sep",
    "os.path": _PURE_PATHS,
    "posixpath": _PURE_PATHS,
    "urllib": "",
    "copy": "Error",
    "dataclasses": "field fields is_dataclass Field FrozenInstanceError InitVar KW_ONLY MISSING",
    "enum": "Enum IntEnum StrEnum Flag IntFlag ReprEnum auto unique member nonmember",
    "functools": "cache cached_property cmp_to_key lru_cache partial partialmethod reduce",
    "typing": "assert_never assert_type cast get_args get_origin is_typeddict",
}
_WITHOUT = {"Scanner", "UserString", "HtmlDiff", "ForwardRef"}


def load(name: str) -> ModuleType:
    __import__(name)
    return sys.modules[name]


@functools.cache
def exports(name: str) -> Mapping[str, object]:
    module = load("posixpath" if name in ("os", "os.path") else name)  # the file tools' paths have slashes everywhere
    names = _ONLY[name].split() if name in _ONLY else getattr(module, "__all__", dir(module))
    if name == "typing":
        names += [member for member in module.__all__ if member[0].isupper()]
    members = {member: getattr(module, member) for member in names if not is_guarded(member) and member not in _WITHOUT}
    if name in _SUBMODULES:
        child = f"{name}.{_SUBMODULES[name]}"
        members[_SUBMODULES[name]] = Module(child, exports(child))
    return {**members, **_replacements(name)}


def _replacements(name: str) -> Mapping[str, object]:
    """Safe versions of the members that would read, write or evaluate whatever they are told to."""
    if name == "string":
        return {"Formatter": Formatter}
    if name == "ast":
        return {"literal_eval": _literal_eval}
    if name in ("os.path", "posixpath"):
        return {"relpath": _relpath}
    if name == "dataclasses":
        from . import data_classes

        return data_classes.REPLACEMENTS
    if name == "copy":
        from . import copies

        return {"copy": copies.copy, "deepcopy": copies.deepcopy}
    if name in ("functools", "operator", "typing"):
        from . import callables

        return callables.REPLACEMENTS[name]
    return {}


def _literal_eval(text: str) -> object:
    if not issubclass(type(text), str):
        raise TypeError(f"literal_eval takes a string, not {type(text).__name__}")
    return load("ast").literal_eval(str.__str__(text))


def _relpath(path: str, start: str = ".") -> object:
    """The real one asks for the current folder."""
    paths = load("posixpath")
    return paths.relpath(paths.join("/", path), paths.join("/", start))


@sealed
class Module:
    """It has no `__name__`, or `from x import y` would fall back on the real `sys.modules["x.y"]`."""

    def __init__(self, name: str, members: Mapping[str, object], stand_in: object = None) -> None:
        vars(self).update({key: value for key, value in members.items() if not isinstance(value, ModuleType)})
        self._name = name
        self._stand_in = stand_in

    def __repr__(self) -> str:
        return f"<module {self._name!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._stand_in is not None:
            found = getattr(self._stand_in, name)
            if not isinstance(found, ModuleType):
                return found
        raise Forbidden(f"{self._name}.{name} is not available in a script", advice.for_member(self._name, name))


class Importer:
    """A script's `__import__`, which only import statements and the interpreter itself can call."""

    def __init__(self, stand_ins: Mapping[str, object], accepted: Collection[str]) -> None:
        self._accepted = accepted  # by the policy, which refuses an `os` that is wanted for more than its paths
        self._modules = {name: Module(name, {}, stand_in) for name, stand_in in stand_ins.items()}

    def __call__(
        self, name: str, scope: object = None, local: object = None, members: object = None, level: int = 0
    ) -> Module | None:
        if type(members) is list:
            # C code such as `strptime` imports through its caller's builtins, then looks in `sys.modules`.
            # An import statement never passes a list.
            load(name)
            return None
        is_permitted = name in PERMITTED and name.partition(".")[0] in self._accepted
        if level or not (is_permitted or name in self._modules):
            raise ModuleNotFoundError(f"module {name!r} is not available in a script", name=name)
        name = name if members else name.partition(".")[0]
        if name not in self._modules:
            self._modules[name] = Module(name, exports(name))
        return self._modules[name]

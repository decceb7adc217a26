"""`workflows`: the session's records. They are live, so each read asks the host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from subflows_sandbox.child.language.sealing import is_genuine, sealed
from subflows_sandbox.child.script.link import link
from subflows_sandbox.child.script.values import Usage, citations_from


@sealed
class _View:
    """What lies at the end of some steps from `workflows`, each a key or a field."""

    __slots__ = ("_steps",)
    _steps: list[str | int]

    def __init__(self, steps: list[str | int]) -> None:
        object.__setattr__(self, "_steps", steps)

    def _follow(self, step: str | int, missing: Exception) -> Any:
        kind, value = link.call("record", self._steps, step)
        if kind == "missing":
            raise missing
        if kind == "usage":
            return Usage(*value)
        if kind == "citations":
            return citations_from(value)
        return value if kind == "json" else (Record if kind == "record" else Records)([*self._steps, value])

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("records are read-only")

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _refuse


@sealed
class Record(_View):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        missing = AttributeError(f"a record has no field {name!r}")
        if name.startswith("_"):
            raise missing
        return self._follow(name, missing)

    def __eq__(self, other: object) -> bool:
        return is_genuine(other, Record) and other._steps[::2] == self._steps[::2]

    def __hash__(self) -> int:
        return hash(tuple(self._steps[::2]))

    def __repr__(self) -> str:
        return f"<{'JobRecord' if len(self._steps) > 1 else 'WorkflowRecord'} {self._steps[-1]!r} {self.status}>"


class _NoSuchIndex(KeyError, IndexError):
    pass


@sealed
class Records(_View, Mapping[str, Any]):
    __slots__ = ()

    def __getitem__(self, key: str | int) -> Any:
        if not isinstance(key, str | int):
            raise KeyError(key)
        return self._follow(key, KeyError(key) if isinstance(key, str) else _NoSuchIndex(key))

    def __iter__(self) -> Iterator[str]:
        return iter(list[str](link.call("keys", self._steps)))

    def __len__(self) -> int:
        return len(link.call("keys", self._steps))

    def __repr__(self) -> str:
        return f"<records {list(self)}>"

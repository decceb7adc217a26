"""Making frozen dataclasses quickly, for those that every job makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field, fields, make_dataclass
from typing import Any, TypeVar, cast

Maker = TypeVar("Maker", bound=Callable[..., Any])


def quick_maker(frozen: Maker) -> Maker:
    """A stand-in for the constructor of a frozen dataclass with slots.

    That constructor sets each field through `object.__setattr__`, which takes a fifteenth of a job's time. This one
    fills a plain class with the same slots, and then changes the object's class.
    """
    cls: Any = frozen

    def freeze(made: Any) -> None:
        made.__class__ = cls

    same = [(each.name, Any, field(default=each.default, kw_only=each.kw_only)) for each in fields(cls)]
    bases = getattr(cls, "__orig_bases__", ())
    plain = make_dataclass(cls.__name__, same, bases=bases, namespace={"__post_init__": freeze}, slots=True)
    return cast(Maker, plain)

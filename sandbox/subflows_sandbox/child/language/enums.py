"""Keeps `enum` from adopting an object that is not the script's as a member.

`enum` sets attributes on whatever a class's `__new__` returns, and calls its `__init__` again. The real metaclass is
within reach of every script (`type(type(re.I))`), so no replacement class could stop that. But `enum` first asks each
new member whether it has a `_value_`, and that question can be answered here.
"""

import enum

from .ownership import is_class, is_own, label_of


def _hasattr(value: object, name: str) -> bool:
    if name == "_value_":
        is_new = issubclass(type(value), enum.Enum) and "_name_" not in vars(value)
        if is_class(value) or not (is_new or is_own(value)):
            raise TypeError(f"{label_of(value)} can't become a member of an enum")
    return hasattr(value, name)


def guard_members() -> None:
    vars(enum)["hasattr"] = _hasattr

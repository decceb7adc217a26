"""The `glob` of a listing or a search, in the forms that people and models write."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import bracex
from wcmatch import glob as wildcards

from subflows.core.errors import UsageError

_FLAGS = wildcards.GLOBSTAR | wildcards.FORCEUNIX
_MAX_CHARACTERS, _MAX_FORMS = 1000, 100
_MAX_STARS = 4
"""In one name, and of `**` in one glob. Each more multiplies the time that a match may take."""


class Glob:
    def __init__(self, text: str, root: str) -> None:
        """`root` is the folder that an absolute glob starts with."""
        self._is_negated = text.startswith("!")
        given = [_plain(each, root) for each in _expanded(text.removeprefix("!"))]
        forms = [form for each in given for form in _readings(each)]
        named = {name for form in forms for name in form.split("/") if _is_a_name(name) and not self._is_negated}
        self._fits = _matcher(forms)
        self._fits_a_name = _matcher(sorted(named))

    def takes(self, name: str, below_start: str) -> bool:
        """A file, by its path from the root and from the folder that is listed."""
        return (self._fits(name) or (below_start != name and self._fits(below_start))) != self._is_negated

    def names(self, own: str) -> bool:
        """Whether it asks for a file or folder by name, so that it is shown although it is hidden or ignored."""
        return self._fits_a_name(own)


def _expanded(text: str) -> list[str]:
    try:
        if len(text) <= _MAX_CHARACTERS:
            return bracex.expand(text, keep_escapes=True, limit=_MAX_FORMS)
    except (bracex.ExpansionLimitException, RecursionError):
        pass
    raise UsageError(f"the glob has over {_MAX_CHARACTERS:,} characters or {_MAX_FORMS} alternatives. Shorten it.")


def _plain(glob: str, root: str) -> str:
    """From the top, with no `./`. One without a folder holds at any depth."""
    names = [name for name in glob.strip().removeprefix(f"{root}/").split("/") if name not in ("", ".")]
    if ".." in names:
        raise UsageError("a glob can't have `..` in it. Write it from the project's top, such as src/**/*.py.")
    if "/" not in glob.rstrip("/"):
        names.insert(0, "**")
    if max([names.count("**"), *(len(re.findall(r"\*+", name)) for name in names)]) > _MAX_STARS:
        raise UsageError(f"the glob has over {_MAX_STARS} of `**`, or of `*` in one name. Simplify it.")
    return re.sub(r"(^|/)\*\*(?=[^/*])", r"\1**/*", "/".join(names)) or "**"


def _readings(glob: str) -> Iterator[str]:
    """Brackets may be part of a name, as in `app/[id]/*.[jt]s`. A name with no `*` may be a folder's."""
    folder, slash, own = glob.rpartition("/")
    literal_folder, literal_own = (re.sub(r"(?<!\\)[][]", r"\\\g<0>", each) for each in (folder, own))
    for form in {glob, literal_folder + slash + own, literal_folder + slash + literal_own}:
        yield form
        if "*" not in own:
            yield f"{form}/**"


def _is_a_name(name: str) -> bool:
    return name.startswith(".") or not wildcards.is_magic(name, flags=_FLAGS)


def _matcher(globs: list[str]) -> Callable[[str], bool]:
    patterns, _ = wildcards.translate(globs, flags=_FLAGS, limit=0)
    match = re.compile("|".join(patterns) or "(?!)").match
    return lambda name: match(name) is not None

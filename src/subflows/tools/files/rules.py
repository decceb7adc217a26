"""What is hidden in a folder, and what is read-only: one rule for file tools, patches, worktrees and commands."""

from __future__ import annotations

import contextlib
import enum
import functools
import glob
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.core.secrets.files import is_secret_file, is_secret_folder, may_be_secret, spelling
from subflows.tools.files.git_settings import is_checkout, run_by_git

WORKTREE_PREFIX, JOB_PREFIX, DRAFT_PREFIX = "subflows-worktree-", "subflows-job-", ".subflows-draft-"
NODE_MODULES = "node_modules"

_OWN_PREFIXES = (WORKTREE_PREFIX, JOB_PREFIX, DRAFT_PREFIX)
_WORK_SUFFIXES = (".db-work", ".sqlite-work", ".sqlite3-work")
"""Of the work folders of another session's store."""
_SIDE_FILES = re.compile(r"(-(wal|shm|journal|work|driver-\w+))?")
_PARTS_OF_AN_ENVIRONMENT = ("bin", "Scripts", "lib", "lib64", "Lib", "include", "pyvenv.cfg", "conda-meta")
MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_MARKERS = {*MARKS_OF_AN_ENVIRONMENT, "HEAD"}
"""A folder that has one of these may be an environment, or git's."""
_SETTLED_NANOSECONDS = 2 * 10**9  # the coarsest clock of a file system: a younger folder can change and keep its times


class Why(enum.StrEnum):
    GIT = "it is in one of git's own folders"
    STORE = "it belongs to the store of runs"
    SECRET = "it may hold secrets. The host can lift that with `allow`"
    ENVIRONMENT = "it is part of a virtual environment"
    PROJECT = f"what is in {PROJECT_FOLDER} gets run as the user's own code"
    RUN_BY_GIT = "git runs it, or takes its settings from it"


@dataclass(slots=True)
class Survey:
    """What a walk of the whole folder has found, as real paths. Nothing below one of them is listed."""

    hidden: dict[Path, Why] = field(default_factory=dict)
    read_only: list[Path] = field(default_factory=list)
    dependencies: list[Path] = field(default_factory=list)
    """Environments and `node_modules`, and links to such folders. They are not searched."""
    allowed: list[Path] = field(default_factory=list)
    """The secret files that `allow` names."""
    secret_links: list[Path] = field(default_factory=list)
    """Those whose names make their targets secret."""
    checkouts: list[Path] = field(default_factory=list)


def checked_globs(allow: Iterable[str]) -> tuple[str, ...]:
    globs = (allow,) if isinstance(allow, str) or not isinstance(allow, Iterable) else tuple(allow)
    try:
        if all(isinstance(each, str) for each in globs):
            _matcher(globs)
            return globs
    except ValueError:
        pass
    raise UsageError(f'allow takes globs as in a .gitignore, such as [".env.test", "tests/*.pem"]; got {allow!r:.200}.')


@functools.lru_cache(64)
def _matcher(globs: tuple[str, ...]) -> Callable[[str], bool]:
    if not globs:
        return lambda name: False
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(re.sub(r"^\./", "/", each) for each in globs).match_file


def is_environment(folder: str | Path) -> bool:
    marked = os.path.isfile(os.path.join(folder, "pyvenv.cfg")) or os.path.isdir(os.path.join(folder, "conda-meta"))
    return marked or os.fspath(folder) == _real_prefix(sys.prefix)


_real_prefix = functools.cache(os.path.realpath)


def store_files(store: Path) -> list[Path]:
    """The store, and those of its side files and folders that exist."""
    beside = store.parent.glob(f"{glob.escape(store.name)}*")
    return [file for file in beside if _SIDE_FILES.fullmatch(file.name, len(store.name))]


def _is_gits(folder: str) -> bool:
    if spelling(os.path.basename(folder)) == ".git":
        return True
    has_head = os.path.isfile(os.path.join(folder, "HEAD"))
    return has_head and any(os.path.exists(os.path.join(folder, name)) for name in ("objects", "commondir"))


class Rules:
    """They remember what they have seen of folders, so make new ones for each operation.

    A *name* is a path below `root`, with forward slashes. They follow no link: the caller asks about its target too.
    """

    def __init__(self, root: Path, allow: tuple[str, ...], store: Path | None) -> None:
        self.root = root
        self._top = os.path.join(root, "")
        self._allow = allow
        self._is_allowed = _matcher(allow)
        self._store = None if store is None else str(store).casefold()
        self._folder_of_store = None if store is None else str(store.parent).casefold()
        self._folders: dict[str, Why | None] = {}
        self._linked: dict[str, tuple[str, ...]] = {}
        self._guarded: dict[Path | None, dict[Path, Why]] = {}

    # One name

    def hides(self, name: str, content: bytes | None = None) -> Why | None:
        """Why a file is never listed, searched, read or written, or would not be with this content."""
        folder, _, own = name.rpartition("/")
        parent = self._path(folder)
        why = self.judge_folder(folder)
        if why in (Why.GIT, Why.STORE):
            return why
        if sealed := self._seals(parent, own):
            return sealed
        path = os.path.join(parent, own)
        is_linked = any(_is_within(path, target) for target in self._linked_secrets(folder))
        is_secret = why is Why.SECRET or is_linked or is_secret_file(parent, own, content)
        return Why.SECRET if is_secret and not self._is_allowed(name) else None

    def sieve(self, folder: str, entries: Mapping[str, os.DirEntry[str]]) -> Callable[[str], bool]:
        """A quick test of the own names of a folder's files. `hides` need not be asked about one that fails it.

        The folder's entries spare most looks at the disk.
        """
        why = self.judge_folder(folder, has_markers=not _MARKERS.isdisjoint(entries))
        linked = self._linked_secrets(folder, has_links=any(map(os.DirEntry.is_symlink, entries.values())))
        if why in (None, Why.ENVIRONMENT) and not linked and not self._may_hold_a_store(self._path(folder)):
            return _may_be_hidden
        return lambda own: True

    def guards(self, name: str) -> Why | None:
        """Why a file is never written, although it may be read. What is written there would run as the user."""
        path = self.root / name
        if PROJECT_FOLDER in map(spelling, path.parts):
            return Why.PROJECT
        if path.name == "HEAD":  # with two folders beside it, it makes a repository that has settings of its own
            return Why.RUN_BY_GIT
        folder = name.rpartition("/")[0]
        makes_one = any(part in MARKS_OF_AN_ENVIRONMENT for part in name.split("/"))
        if self.judge_folder(folder) is Why.ENVIRONMENT or makes_one:
            return Why.ENVIRONMENT
        guarded = self.guarded(path.parents)
        return next((guarded[each] for each in (path, *path.parents) if each in guarded), None)

    def judge_folder(self, name: str, has_markers: bool = True) -> Why | None:
        """What holds for all that is in it."""
        if name not in self._folders:
            if name:
                outer = self.judge_folder(name.rpartition("/")[0])
                own = None if outer in (Why.GIT, Why.STORE) else self._judge_alone(self._path(name), has_markers)
                self._folders[name] = outer if own is None or (outer, own) == (Why.SECRET, Why.ENVIRONMENT) else own
            else:
                is_in_git = any(_is_gits(str(each)) for each in (self.root, *self.root.parents))
                self._folders[name] = Why.GIT if is_in_git else None
        return self._folders[name]

    def _judge_alone(self, path: str, has_markers: bool) -> Why | None:
        parent, own = os.path.split(path)
        if sealed := self._seals(parent, own):
            return sealed
        if has_markers and _is_gits(path):
            return Why.GIT
        if has_markers and is_environment(path):
            return Why.ENVIRONMENT
        return Why.SECRET if is_secret_folder(parent, own) else None

    def _seals(self, parent: str, own: str) -> Why | None:
        """What no `allow` lifts."""
        plain = spelling(own)
        if plain == ".git":
            return Why.GIT
        if plain.startswith(_OWN_PREFIXES):
            return Why.STORE
        if plain.startswith("runs.db") and spelling(os.path.basename(parent)) == PROJECT_FOLDER:
            return Why.STORE
        if plain.endswith(_WORK_SUFFIXES):
            return Why.STORE
        if self._store is not None:
            path = os.path.join(parent, plain).casefold()
            if path.startswith(self._store) and _SIDE_FILES.fullmatch(path, len(self._store)):
                return Why.STORE
        return None

    def _linked_secrets(self, folder: str, has_links: bool = True) -> tuple[str, ...]:
        """Where links with secret names lead, from this folder and those above it."""
        if folder not in self._linked:
            above = self._linked_secrets(folder.rpartition("/")[0]) if folder else ()
            self._linked[folder] = above
            if not has_links:
                return above
            with contextlib.suppress(OSError, ValueError):
                path = self._path(folder)
                links = _secret_links(path, os.stat(path).st_ctime_ns)
                targets = (os.path.realpath(link) for link in links if not self._is_allowed(self._name(link)))
                self._linked[folder] += tuple(each for each in targets if not self.root.is_relative_to(each))
        return self._linked[folder]

    def _path(self, name: str) -> str:
        return self._top + name.replace("/", os.sep) if name else str(self.root)

    def _name(self, path: str) -> str:
        return Path(path).relative_to(self.root).as_posix()

    # What is read-only because of where it lies

    def guarded(self, folders: Iterable[Path]) -> dict[Path, Why]:
        """What the repositories, project folders and environments at these folders run. It need not exist."""
        found: dict[Path, Why] = {}
        for folder in (None, *folders):
            if folder not in self._guarded:
                given = dict(self._guarded_at(folder))
                real = {Path(os.path.realpath(path)): why for path, why in given.items()}
                self._guarded[folder] = {Path(os.path.normpath(path)): why for path, why in given.items()} | real
            found |= self._guarded[folder]
        return found

    def _guarded_at(self, folder: Path | None) -> Iterator[tuple[Path, Why]]:
        """`None` stands for the user, and the current folder."""
        yield from ((path, Why.PROJECT) for path in _links_in((folder or Path.cwd()) / PROJECT_FOLDER))
        if folder is None or is_checkout(folder):
            yield from ((path, Why.RUN_BY_GIT) for path in run_by_git(folder))
        if folder is not None and self.root.is_relative_to(folder) and is_environment(folder):
            # The project itself lies in there, so the environment is only the parts that have their usual names.
            yield from ((folder / part, Why.ENVIRONMENT) for part in _PARTS_OF_AN_ENVIRONMENT)

    # The whole folder

    def survey(self) -> Survey:
        found, pending = Survey(), [(str(self.root), False)]
        while pending:
            folder, is_secret = pending.pop()
            try:
                entries = _listed(folder, whole=is_secret or self._may_hold_a_store(folder))
            except OSError:
                if folder != str(self.root) and os.path.lexists(folder):  # its owner could open it again
                    found.hidden[Path(folder)] = Why.SECRET
                continue
            names = {entry.name for entry in entries}
            if folder != str(self.root):
                why = self._judge_alone(folder, has_markers=not _MARKERS.isdisjoint(names))
                if why is Why.SECRET and not is_secret:
                    pending.append((folder, True))  # to be listed whole
                    continue
                if why is Why.ENVIRONMENT and not is_secret:
                    found.dependencies.append(Path(folder))
                    found.read_only.append(Path(folder))
                    continue
                if why in (Why.GIT, Why.STORE) or (is_secret and not self._allow):
                    found.hidden[Path(folder)] = why or Why.SECRET
                    continue
            if ".git" in names:
                found.checkouts.append(Path(folder))
            pending += [(inner, is_secret) for inner in self._survey_entries(folder, entries, is_secret, found)]
        return found

    def _survey_entries(
        self, folder: str, entries: list[os.DirEntry[str]], is_secret: bool, found: Survey
    ) -> Iterator[str]:
        """Yields the folders that are still to be searched."""
        may_be_sealed = self._may_hold_a_store(folder)
        for entry in entries:
            name = entry.name
            if entry.is_file(follow_symlinks=False):
                if (may_be_sealed or name[0] == ".") and (why := self._seals(folder, name)):
                    found.hidden[Path(entry)] = why
                elif is_secret or is_secret_file(folder, name):
                    self._note_secret(entry.path, found)
            elif entry.is_dir(follow_symlinks=False):
                if name == NODE_MODULES and not is_secret:
                    found.dependencies.append(Path(entry))
                    continue
                if name == PROJECT_FOLDER:
                    found.read_only.append(Path(entry))
                yield entry.path
            elif entry.is_symlink():
                if os.path.basename(os.path.realpath(entry)) == NODE_MODULES or is_environment(entry.path):
                    found.dependencies.append(Path(entry))
                elif is_secret or _is_secret_link(folder, entry):
                    self._note_secret(entry.path, found)
            elif stat.S_ISSOCK(entry.stat().st_mode):  # it would lead to a process outside
                found.hidden[Path(entry)] = Why.SECRET

    def _may_hold_a_store(self, folder: str) -> bool:
        return spelling(os.path.basename(folder)) == PROJECT_FOLDER or folder.casefold() == self._folder_of_store

    def _note_secret(self, path: str, found: Survey) -> None:
        if self._is_allowed(self._name(path)):
            found.allowed.append(Path(path))
        elif not self.root.is_relative_to(target := os.path.realpath(path)):
            found.hidden[Path(target)] = Why.SECRET
            if target != path:
                found.secret_links.append(Path(path))


def _listed(folder: str, *, whole: bool) -> list[os.DirEntry[str]]:
    """Unless `whole`, without the files whose names say that they are plain. That is kept until the folder changes."""
    if whole:
        with os.scandir(folder) as entries:
            return list(entries)
    changed = os.lstat(folder).st_ctime_ns
    is_settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
    read = _notable_entries if is_settled else _notable_entries.__wrapped__
    return read(folder, changed)


@functools.lru_cache(2**16)
def _notable_entries(folder: str, version: int) -> list[os.DirEntry[str]]:
    def is_notable(entry: os.DirEntry[str]) -> bool:
        name = entry.name
        return name[0] == "." or name in _MARKERS or may_be_secret(name) or not entry.is_file(follow_symlinks=False)

    with os.scandir(folder) as entries:
        return list(filter(is_notable, entries))


@functools.lru_cache(2**16)
def _may_be_hidden(name: str) -> bool:
    """For its own sake, in a folder that holds no store."""
    plain = spelling(name)
    return plain == ".git" or plain.startswith(_OWN_PREFIXES) or plain.endswith(_WORK_SUFFIXES) or may_be_secret(name)


def _is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith(outer + os.sep)


def _is_secret_link(folder: str, entry: os.DirEntry[str]) -> bool:
    if os.path.isdir(entry):
        return is_secret_folder(folder, entry.name) and not is_environment(entry.path)
    return is_secret_file(folder, entry.name)


@functools.lru_cache(1024)
def _secret_links(folder: str, version: int) -> list[str]:
    with os.scandir(folder) as entries:
        return [entry.path for entry in entries if entry.is_symlink() and _is_secret_link(folder, entry)]


def _links_in(project: Path) -> Iterator[Path]:
    """The links in a project folder: a file that one leads to is loaded as if it were inside."""
    pending, seen = [project], set()
    while pending:
        folder = pending.pop()
        if folder.is_symlink():
            yield folder
        if (target := os.path.realpath(folder)) not in seen:
            seen.add(target)
            with contextlib.suppress(OSError), os.scandir(target) as entries:
                inner = (entry for entry in entries if entry.is_symlink() or entry.is_dir())
                pending += [Path(entry) for entry in inner if not entry.name.endswith("-work")]

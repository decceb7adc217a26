"""Which files a confined command sees, and which it may write. All of it blocks.

A worktree is mounted at its original's path. So an editable install, a script's first line and a link in
`node_modules`, which all name the original, lead to the copy.
"""

from __future__ import annotations

import contextlib
import enum
import os
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.core.secrets.files import is_secret_file
from subflows.tools import toolchains
from subflows.tools.git_settings import git_folders, is_checkout, run_by_git
from subflows.tools.rules import NODE_MODULES, Rules, Survey, Why, is_environment, store_files
from subflows.tools.work_folders import work_home
from subflows.tools.worktrees import Worktree

_BUILD_CACHES = (".cache", ".vite", ".vite-temp")
"""Where tools write in a `node_modules`."""
_MOST_LINKS = 40


class Kind(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    LINK = enum.auto()
    PRIVATE = enum.auto()
    """An empty folder that ends with the command."""
    NO_FILE = enum.auto()
    NO_FOLDER = enum.auto()


@dataclass(frozen=True, slots=True)
class Grants:
    """What the host has given one command beyond its workspace."""

    network: bool
    read: tuple[str, ...]
    write: tuple[str, ...]
    allow: tuple[str, ...]


def is_placeholder(path: Path) -> bool:
    """Whether it was made only to mount on. The sticky bit marks those."""
    found = path.lstat()
    is_empty = not os.listdir(path) if stat.S_ISDIR(found.st_mode) else not found.st_size
    return bool(found.st_mode & stat.S_ISVTX) and not found.st_mode & stat.S_IWOTH and is_empty


def _is_there(path: Path) -> bool:
    try:
        return not is_placeholder(path)
    except OSError:
        return False


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


class Mounts:
    """A *place* is a real path as the command sees it. Of two places, the inner one counts."""

    def __init__(self, workspace: Path, worktree: Worktree | None, store: Path | None, grants: Grants) -> None:
        self.places: dict[Path, tuple[Kind, Path | None]] = {Path("/tmp"): (Kind.PRIVATE, None)}
        """Each with its source on the host."""
        self.placeholders: dict[Path, bool] = {}
        """What must exist on the host to be mounted on, and whether as a folder."""
        self.links: dict[Path, str] = {}
        """Read-only links of the workspace, with their texts. Nothing can be mounted on a link to keep it as it is."""
        self.home = _real(Path(os.path.expanduser("~")))
        self._workspace = workspace
        self._worktree = worktree
        self._store = store
        self._grants = grants
        checkout = next(filter(is_checkout, (workspace, *workspace.parents)), workspace)
        self._top = checkout if worktree is None else worktree.workspace.checkout.top
        self._read = [self._granted(name, "read") for name in grants.read]
        self._write = [self._granted(name, "write") for name in grants.write]

    def _granted(self, name: str, option: str) -> Path:
        given = Path(os.path.normpath(self._workspace / os.path.expanduser(name)))
        real = _real(given)
        if given.is_relative_to(self._workspace) and not real.is_relative_to(self._workspace):
            raise UsageError(f"{option}= names {name!r}, a link that a command could change. Name its target, {real}.")
        if self.home.is_relative_to(real) and not real.is_relative_to(self._workspace):
            raise UsageError(f"{option}= names {name!r}, which holds your whole home folder. Name a folder in that.")
        if not real.exists() and not real.is_relative_to(self._workspace):
            raise UsageError(f"{option}= names {name!r}, which does not exist. Make it first.")
        return given

    def plan(self, program: str, folder: Path, path: str) -> None:
        """For a program that runs in `folder`, with this `PATH`."""
        self._add_system(program, folder, path)
        self._add_tree(self._workspace, Kind.WRITE)
        self._add_dependencies_above()
        for kind, granted in ((Kind.READ, self._read), (Kind.WRITE, self._write)):
            for place in granted:
                self._add_granted(self._follow(place), kind)
        if self._worktree is not None:
            self._borrow_from_original(program, folder, path)
        self._hide_store()
        self.places = {place: mount for place, mount in self.places.items() if self._is_needed(place, mount[0])}

    # Looking things up

    def _source(self, place: Path) -> Path:
        return place if self._worktree is None else self._worktree.place_of(place)

    def _place(self, source: Path) -> Path:
        if self._worktree is None or not source.is_relative_to(self._worktree.top):
            return source
        return self._top / source.relative_to(self._worktree.top)

    def _kind_at(self, place: Path) -> Kind | None:
        return next((self.places[each][0] for each in (place, *place.parents) if each in self.places), None)

    def _shows(self, place: Path) -> bool:
        """Whether a folder that is mounted above it brings it in."""
        return self._kind_at(place.parent) in (Kind.READ, Kind.WRITE)

    def _is_needed(self, place: Path, kind: Kind) -> bool:
        """Each mount takes time, and a link that is there already can't be made."""
        if kind is Kind.LINK:
            return not self._shows(place)
        if kind in (Kind.NO_FILE, Kind.NO_FOLDER):
            return self._shows(place) or place == self._workspace
        is_plain = self.places[place] == (Kind.READ, place) and not place.is_relative_to(self._top)
        return not (is_plain and self._kind_at(place.parent) is Kind.READ)

    def _follow(self, path: Path) -> Path:
        """Its real path. The links on the way there are made too."""
        real, parts, links = Path("/"), list(path.parts[1:]), 0
        while parts and links < _MOST_LINKS:
            step = Path(os.path.normpath(real / parts.pop(0)))
            if os.path.islink(step):
                self.places.setdefault(step, (Kind.LINK, target := step.readlink()))
                real, parts, links = Path("/"), [*(real / target).parts[1:], *parts], links + 1
            else:
                real = step
        return real

    # Outside the workspace

    def _add_system(self, program: str, folder: Path, path: str) -> None:
        for name in filter(os.path.exists, toolchains.SYSTEM):
            real = self._follow(Path(name))
            self.places[real] = Kind.READ, real
        program_folders = [Path(each) for each in dict.fromkeys(path.split(os.pathsep)) if os.path.isabs(each)]
        needed = [*toolchains.installed(self.home, program_folders, network=self._grants.network), folder]
        if found := shutil.which(folder / program if os.sep in program else program, path=path):
            file = Path(os.path.abspath(found))
            needed += [file, *toolchains.beside(file.parent), *toolchains.beside(_real(file).parent)]
        for each in dict.fromkeys(needed):
            self._share(each)
        for private in (*toolchains.private_settings(), *([self._top] if self._shows(self._top) else [])):
            self._hide(private)
        if self.home in (self._workspace, Path("/")) or (self._shows(self.home) and not self.home.is_dir()):
            self.home = Path("/tmp/home")
        if self.home.is_dir() or not self.home.is_relative_to(self._workspace):
            self.places[self.home] = Kind.PRIVATE, None

    def _share(self, path: Path) -> None:
        if not os.path.exists(path):
            return
        real = self._follow(path)
        holds_too_much = any(each.is_relative_to(real) for each in (self.home, self._workspace, Path("/tmp")))
        if not holds_too_much and not real.is_relative_to(self._workspace):
            self.places.setdefault(real, (Kind.READ, real))

    def _add_dependencies_above(self) -> None:
        """For a workspace that is one folder of a larger checkout."""
        for folder in (folder for folder in self._workspace.parents if folder.is_relative_to(self._top)):
            for place in (folder / name for name in (NODE_MODULES, ".venv", "venv")):
                if place.name == NODE_MODULES or is_environment(place):
                    self._share(place)
                    self._add_interpreter(place)

    def _add_interpreter(self, dependency: Path) -> None:
        for each in toolchains.beside(dependency / "bin") if is_environment(dependency) else ():
            self._share(each)

    def _add_granted(self, place: Path, kind: Kind) -> None:
        source = self._source(place)
        if kind is Kind.WRITE and not os.path.lexists(source):
            source.mkdir(parents=True)
        if place.name == ".git" and self._worktree is None:  # history, which `read` gives only by its name
            self.places.update((each, (Kind.READ, each)) for each in (place, *git_folders(place.parent)))
        elif not place.is_relative_to(self._workspace):
            if os.path.isdir(source) and (place.is_relative_to(self._top) or self._top.is_relative_to(place)):
                self._add_tree(place, kind)
            else:
                self.places[place] = kind, source if os.path.exists(source) else place
        elif not _is_there(source) and os.path.exists(place) and self._worktree is not None:
            self._lend(place)
            for hidden in Rules(place, self._grants.allow, self._store).survey().hidden if place.is_dir() else ():
                self._hide(hidden, hidden)

    def _hide_store(self) -> None:
        if self._store is None or not self._shows(self._store) or self._source(self._store) != self._store:
            return
        work_home(self._store).mkdir(mode=0o700, exist_ok=True)  # or a job could make it while the command runs
        for file in store_files(self._store):
            self._hide(file)
        self._pin(self._store)

    # The workspace

    def _add_tree(self, root: Path, kind: Kind) -> None:
        source = self._source(root)
        outer = self.places.get(self._workspace) if root != self._workspace else None
        self.places[root] = kind, source
        survey = Rules(source, self._grants.allow, self._store).survey()
        for dependency in survey.dependencies:
            if dependency.is_symlink() and self._worktree is None:
                self._share(dependency)
            self._add_interpreter(self._place(dependency))
        if kind is Kind.WRITE:
            self._guard(root, survey)
        for hidden, why in survey.hidden.items():
            place = self._place(hidden)
            if outer is None or not place.is_relative_to(self._workspace):
                self._hide(place)
                if why is not Why.SECRET or not is_secret_file("", place.name, b""):
                    self._pin(place)
        if self._worktree is not None:
            self.places[self._top / ".git"] = Kind.READ, self._worktree.top / ".git"

    def _guard(self, root: Path, survey: Survey) -> None:
        """Make all that the file tools may not write read-only, but for an environment that `write` names."""
        for place in map(self._place, survey.read_only):
            is_granted = any(place.is_relative_to(each) and each != root for each in self._write)
            if not (is_granted and is_environment(self._source(place))):
                self.places[place] = Kind.READ, self._source(place)
        checkouts = [root, *root.parents, *map(self._place, survey.checkouts)]
        guarded = Rules(root, (), None).guarded(checkouts)
        missing = dict.fromkeys([root / PROJECT_FOLDER, root / ".git"], True)
        for top in (None, *filter(is_checkout, checkouts)):
            missing |= {_real(path): is_folder for path, is_folder in run_by_git(top).items()}
        for place in dict.fromkeys([*guarded, root / PROJECT_FOLDER, root / ".git"]):
            source = self._source(place)
            if not place.is_relative_to(root) or any(each in survey.hidden for each in (source, *source.parents)):
                continue
            if source.is_symlink():
                self.links[source] = os.readlink(source)
            elif _real(source) != source:
                continue
            elif _is_there(source):
                self.places[place] = Kind.READ, source
            elif self._worktree is None and place in missing:  # a worktree's diff leaves such files out
                self._forbid(place, missing[place])
            self._pin(place)

    def _forbid(self, place: Path, is_folder: bool) -> None:
        """Keep the command from making what does not exist."""
        while not _is_there(place.parent):
            place, is_folder = place.parent, True
        if place.parent.is_dir() and os.access(place.parent, os.W_OK):
            self.placeholders[place] = is_folder
            self.places[place] = Kind.READ, place

    def _hide(self, place: Path, source: Path | None = None) -> None:
        source = source or self._source(place)
        if os.path.exists(source) and not source.is_symlink():
            self.places[place] = Kind.NO_FOLDER if source.is_dir() else Kind.NO_FILE, None
            if not _is_there(source):
                self.placeholders[source] = source.is_dir()

    def _pin(self, place: Path) -> None:
        """A mount can't be renamed. A folder above this place could be, and so take it out of the rules' sight."""
        for folder in place.parents:
            if self._kind_at(folder) is Kind.WRITE and _is_there(self._source(folder)):
                self.places.setdefault(folder, (Kind.WRITE, self._source(folder)))

    # A worktree

    def _borrow_from_original(self, program: str, folder: Path, path: str) -> None:
        """What the copy lacks because git ignores it: dependencies, allowed secrets, and the program."""
        assert self._worktree is not None
        survey = self._worktree.survey_of_original(self._grants.allow)
        for place in survey.dependencies:
            if not any(place.is_relative_to(each) and each != self._workspace for each in self._write):
                self._lend(place)
                self._add_interpreter(place)
        for place in survey.allowed:
            self._lend(place)
        found = shutil.which(folder / program if os.sep in program else program, path=path)
        if found and (file := Path(os.path.abspath(found))).is_relative_to(self._workspace):
            is_lent = any(file.is_relative_to(each) for each in survey.dependencies)
            if not is_lent and not self._worktree.had(file):
                self._lend(file)

    def _lend(self, place: Path) -> None:
        source = self._source(place)
        if source.is_symlink() and source.readlink() == place:  # left by a command that was not confined
            source.unlink()
        if _real(source) != source or _is_there(source) or not os.path.exists(place):
            return
        self.placeholders[source] = place.is_dir()
        self.places[place] = Kind.READ, _real(place)
        if place.name == NODE_MODULES:
            caches = (place / name for name in _BUILD_CACHES)
            self.places.update((cache, (Kind.PRIVATE, None)) for cache in caches if cache.is_dir())

    @contextlib.contextmanager
    def keeping_links(self) -> Iterator[None]:
        """Puts back the `links` that the command changes. What it put in their place is set aside."""
        try:
            yield
        finally:
            for link, text in self.links.items():
                if not link.is_symlink() or os.readlink(link) != text:
                    if os.path.lexists(link):
                        link.rename(link.with_name(f"{link.name}.refused-{os.urandom(4).hex()}"))
                    link.symlink_to(text)

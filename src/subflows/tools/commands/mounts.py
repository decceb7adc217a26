"""Which files a confined command sees, and which it may write. All of it blocks.

A worktree is mounted at its original's path. So an editable install, a script's first line and a link in
`node_modules`, which all name the original, lead to the copy.
"""

from __future__ import annotations

import enum
import os
import shutil
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.tools.commands import toolchains
from subflows.tools.commands.network import certificates
from subflows.tools.files.git_settings import git_folders, is_checkout, run_by_git
from subflows.tools.files.rules import (
    MARKS_OF_AN_ENVIRONMENT,
    NODE_MODULES,
    Rules,
    Survey,
    Why,
    is_environment,
    store_files,
)
from subflows.tools.work_folders import work_home
from subflows.tools.worktrees.worktrees import Worktree

_BUILD_CACHES = (".cache", ".vite", ".vite-temp")
_MOST_STEPS = 1000
_TMP = Path("/tmp")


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
    if not found.st_mode & stat.S_ISVTX or found.st_mode & stat.S_IWOTH:
        return False
    if stat.S_ISDIR(found.st_mode):
        return not os.listdir(path)
    return not found.st_size


def _is_there(path: Path) -> bool:
    try:
        return not is_placeholder(path)
    except OSError:
        return False


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _route(path: Path) -> tuple[Path, dict[Path, Path]]:
    """Its real path, and the links on the way there with their texts."""
    real, parts, links = "/", list(path.parts[1:]), {}
    for _ in range(_MOST_STEPS):
        if not parts:
            break
        step = os.path.normpath(os.path.join(real, parts.pop(0)))
        if os.path.islink(step):
            links[Path(step)] = text = Path(os.readlink(step))
            real, parts = "/", [*(real / text).parts[1:], *parts]
        else:
            real = step
    return Path(real, *parts), links


def _is_in(path: Path, *folders: Path) -> bool:
    """Faster than `is_relative_to`, which counts, since a plan asks hundreds of times."""
    return any(path.parts[: len(folder.parts)] == folder.parts for folder in folders)


class Mounts:
    """A *place* is a real path as the command sees it. Of two places, the inner one counts.

    Invariant: a link that an earlier command could have made brings in nothing but a dependency folder or a Python.
    """

    def __init__(self, workspace: Path, worktree: Worktree | None, store: Path | None, grants: Grants) -> None:
        self.places: dict[Path, tuple[Kind, Path | None]] = {_TMP: (Kind.PRIVATE, None)}
        """Each with its source on the host."""
        self.placeholders: dict[Path, bool] = {}
        """What must exist on the host to be mounted on, and whether as a folder."""
        self.put_back: dict[Path, str | None] = {}
        """What no mount can keep as it is: a link, with its text, or a name that must stay free."""
        self.home = _real(Path(os.path.expanduser("~")))
        self._workspace = workspace
        self._worktree = worktree
        self._store = store
        self._grants = grants
        checkout = next(filter(is_checkout, (workspace, *workspace.parents)), workspace)
        self._top = checkout if worktree is None else worktree.workspace.checkout.top
        self._write = [self._path_of(name) for name in grants.write]
        self._writable = [workspace, *map(_real, self._write)]

    def plan(self, program: str, folder: Path, variables: Mapping[str, str]) -> None:
        """For a program that runs in `folder`, with this environment."""
        path = variables.get("PATH", os.defpath)
        name = folder / program if os.sep in program else program
        found = shutil.which(name, path=path)
        file = Path(os.path.abspath(found)) if found else None
        self._add_system(file, path)
        self._add_home()
        self._add_tree(self._workspace, Kind.WRITE)
        if not self._shows(folder) and folder not in self.places and not self._holds_private(folder):
            self._add_tree(folder, Kind.READ)
        for kind, names in ((Kind.READ, self._grants.read), (Kind.WRITE, self._grants.write)):
            for name in names:
                self._add_granted(name, kind)
        self._add_dependencies_above()
        if self._worktree is not None:
            self._borrow_from_original(self._worktree, file)
        if self._grants.network:
            for certificate in certificates(variables):
                self._add_certificate(certificate)
        self._hide_store()
        for place in [place for place in self.places if place.name == PROJECT_FOLDER]:
            self._freeze(place)
        self.places = {place: mount for place, mount in self.places.items() if self._is_needed(place, mount[0])}

    # Looking things up

    def _path_of(self, name: str) -> Path:
        return Path(os.path.normpath(self._workspace / os.path.expanduser(name)))

    def _source(self, place: Path) -> Path:
        return place if self._worktree is None else self._worktree.place_of(place)

    def _place(self, source: Path) -> Path:
        if self._worktree is None or not _is_in(source, self._worktree.top):
            return source
        return self._top / source.relative_to(self._worktree.top)

    def _kind_at(self, place: Path) -> Kind | None:
        return next((self.places[each][0] for each in (place, *place.parents) if each in self.places), None)

    def _shows(self, place: Path) -> bool:
        """Whether a folder that is mounted above it brings it in."""
        return self._kind_at(place.parent) in (Kind.READ, Kind.WRITE)

    def _holds_private(self, folder: Path) -> bool:
        return _is_in(self.home, folder) or _is_in(_TMP, folder)

    def _is_needed(self, place: Path, kind: Kind) -> bool:
        """Each mount takes time, and a link that is there already can't be made."""
        if kind is Kind.LINK:
            return not self._shows(place)
        if kind in (Kind.NO_FILE, Kind.NO_FOLDER):
            return self._shows(place)
        is_plain = self.places[place] == (Kind.READ, place) and not _is_in(place, self._top)
        return not (is_plain and self._kind_at(place.parent) is Kind.READ)

    def _follow(self, path: Path) -> Path:
        """Its real path. The links on the way there are made too."""
        real, links = _route(path)
        for link, text in links.items():
            self.places.setdefault(link, (Kind.LINK, text))
        return real

    def _could_be_redirected(self, path: Path) -> bool:
        return any(_is_in(link.parent, *self._writable) for link in _route(path)[1])

    # Outside the workspace

    def _add_system(self, program: Path | None, path: str) -> None:
        for name in filter(os.path.exists, toolchains.SYSTEM):
            real = self._follow(Path(name))
            self.places[real] = Kind.READ, real
        program_folders = [Path(each) for each in dict.fromkeys(path.split(os.pathsep)) if os.path.isabs(each)]
        needed = list(toolchains.installed(self.home, program_folders, network=self._grants.network))
        if program is not None:
            needed += [program, *toolchains.beside(program.parent)]
            if not self._could_be_redirected(program):
                needed += toolchains.beside(_real(program).parent)
        for each in dict.fromkeys(needed):
            self._share(each)
        for private in toolchains.private_settings():
            self._hide(private)
        if self._shows(self._top):  # it lies in a folder of the system, such as /usr/src
            self._hide(self._top)

    def _add_home(self) -> None:
        """An empty one, at the real one's path if that can be, since toolchains are found from there."""
        can_be_covered = self.home.is_dir() or not (self._shows(self.home) or _is_in(self.home, self._workspace))
        if not can_be_covered or self.home in (self._workspace, Path("/")):
            self.home = _TMP / "home"
        self.places[self.home] = Kind.PRIVATE, None

    def _share(self, path: Path) -> None:
        if not os.path.exists(path) or self._could_be_redirected(path):
            return
        real = self._follow(path)
        is_apart = not _is_in(self._workspace, real) and not _is_in(real, self._workspace)
        if is_apart and not self._holds_private(real):
            self.places.setdefault(real, (Kind.READ, real))

    def _add_certificate(self, file: Path) -> None:
        if self._could_be_redirected(file):
            return
        place = self._follow(file)
        if self._shows(place) and self._source(place) != place:
            self._lend_granted(place)
        elif not _is_in(place, *self._writable):
            self.places[place] = Kind.READ, place

    def _add_dependency(self, place: Path) -> None:
        """What it needs from outside: its target if it is a link, and an environment's Python."""
        self._share(self._follow(place))
        if is_environment(place):
            self._follow(place / "bin" / "python")
            for each in toolchains.interpreter_of(place):
                self._share(each)

    def _add_dependencies_above(self) -> None:
        """For a workspace that is one folder of a larger checkout."""
        for folder in (folder for folder in self._workspace.parents if _is_in(folder, self._top)):
            for place in (folder / name for name in (NODE_MODULES, ".venv", "venv")):
                if (place.name == NODE_MODULES and place.is_dir()) or is_environment(place):
                    self._add_dependency(place)
                    self._lend(place)
                    self._add_build_caches(place)

    def _add_granted(self, name: str, kind: Kind) -> None:
        given = self._path_of(name)
        self._check_granted(given, f"{kind.name.lower()}= names {name!r}")
        place = self._follow(given)
        source = self._source(place)
        if given.name == ".git":  # history, which is given only by its name, and never for writing
            if source == place:
                self.places.update((each, (Kind.READ, each)) for each in (place, *git_folders(place.parent)))
            return
        if kind is Kind.WRITE and not os.path.lexists(source) and _real(source) == source:
            source.mkdir(parents=True)
        is_of_checkout = _is_in(place, self._top) or _is_in(self._top, place)
        if is_of_checkout and not _is_there(source):
            self._lend_granted(place)
        elif is_of_checkout and source.is_dir() and not _is_in(place, self._workspace):
            self._add_tree(place, kind)
        elif not _is_in(place, self._workspace):
            self.places[place] = kind, source

    def _check_granted(self, given: Path, said: str) -> None:
        real = _real(given)
        if _is_in(real, self._workspace):
            return
        if self._could_be_redirected(given):
            raise UsageError(f"{said}, a link that a command could change. Name its target, {real}.")
        if _is_in(self.home, real):
            raise UsageError(f"{said}, which holds your whole home folder. Name a folder in that.")
        if not real.exists():
            raise UsageError(f"{said}, which does not exist. Make it first.")

    def _hide_store(self) -> None:
        if self._store is None or not self._shows(self._store) or self._source(self._store) != self._store:
            return
        if self._store.parent.name != PROJECT_FOLDER or self._store.parent not in self.places:
            work_home(self._store).mkdir(mode=0o700, exist_ok=True)  # or a job could make it while the command runs
        for file in store_files(self._store):
            self._hide(file)
        self._pin(self._store)

    # The workspace

    def _add_tree(self, root: Path, kind: Kind) -> None:
        source = self._source(root)
        self.places[root] = kind, source
        survey = Rules(source, self._grants.allow, self._store).survey()
        for dependency in survey.dependencies:
            self._add_dependency(self._place(dependency))
        if kind is Kind.WRITE:
            self._guard(root, survey)
        for place in map(self._place, survey.hidden):
            if root != self._workspace and _is_in(place, self._workspace):
                continue  # its own survey has decided, with `allow` read from there
            self._hide(place)
            self._pin(place)
            self._keep_searched(place)
        if self._worktree is not None:
            self.places[self._top / ".git"] = Kind.READ, self._worktree.top / ".git"

    def _guard(self, root: Path, survey: Survey) -> None:
        """Make all that the file tools may not write read-only, but for an environment that `write` names."""
        for source in survey.read_only:
            place = self._place(source)
            if not (is_environment(source) and self._is_named_for_writing(place, root)):
                self.places[place] = Kind.READ, source
        for link in survey.secret_links:
            self.put_back[link] = os.readlink(link)
            self._pin(self._place(link))
        checkouts = [root, *root.parents, *map(self._place, survey.checkouts)]
        never_made = dict.fromkeys([root / PROJECT_FOLDER, root / ".git"], True)
        guarded = [*Rules(root, (), None).guarded(checkouts), *never_made]
        for top in (None, *filter(is_checkout, checkouts)):
            never_made |= {_real(path): is_folder for path, is_folder in run_by_git(top).items()}
        for place in (place for place in dict.fromkeys(guarded) if _is_in(place, root)):
            source = self._source(place)
            if any(folder in survey.hidden and _is_there(folder) for folder in source.parents):
                continue
            if source.is_symlink():
                self.put_back[source] = os.readlink(source)
            elif _real(source) != source:
                continue
            elif _is_there(source):
                self.places[place] = Kind.READ, source
            elif self._worktree is None and place in never_made:  # a worktree's diff leaves such files out
                self._forbid(place, never_made[place])
            self._pin(place)

    def _is_named_for_writing(self, place: Path, root: Path) -> bool:
        return _is_in(place, *(each for each in self._write if each != root))

    def _forbid(self, place: Path, is_folder: bool) -> None:
        """Keep the command from making what does not exist."""
        while not _is_there(place.parent):
            place, is_folder = place.parent, True
        if place.parent.is_dir() and os.access(place.parent, os.W_OK):
            self.placeholders[place] = is_folder
            self.places[place] = Kind.READ, place

    def _hide(self, place: Path, source: Path | None = None) -> None:
        source = source or self._source(place)
        try:
            mode = source.lstat().st_mode
        except OSError:
            return
        if not stat.S_ISLNK(mode):
            kind = Kind.NO_FOLDER if stat.S_ISDIR(mode) else Kind.NO_FILE
            self.places[place] = kind, None
            if not _is_there(source):  # another command's placeholder, which must outlast this one too
                self.placeholders[source] = stat.S_ISDIR(mode)

    def _pin(self, place: Path) -> None:
        """A mount can't be renamed. A folder above this place could be, and so take it out of the rules' sight."""
        for folder in place.parents:
            if self._kind_at(folder) is Kind.WRITE and _is_there(self._source(folder)):
                self.places.setdefault(folder, (Kind.WRITE, self._source(folder)))

    def _keep_searched(self, secret: Path) -> None:
        """An environment is not searched for secrets, so no folder above this one may become one."""
        for folder in secret.parents:
            if self._kind_at(folder) is Kind.WRITE and folder != self._workspace:
                marks = (self._source(folder) / name for name in MARKS_OF_AN_ENVIRONMENT)
                self.put_back.update((mark, None) for mark in marks if not os.path.lexists(mark))

    def _freeze(self, place: Path) -> None:
        """Show only what a project folder holds now: the files of stores come and go in there."""
        kind, source = self.places[place]
        if source in self.placeholders:
            self.places[place] = Kind.NO_FOLDER, None
            return
        if kind is not Kind.READ or source is None or not _is_there(source) or not source.is_dir():
            return
        self.places[place] = Kind.NO_FOLDER, None
        rules = Rules(source, (), self._store)
        for entry in source.iterdir():
            if entry.is_symlink():
                self.places.setdefault(place / entry.name, (Kind.LINK, entry.readlink()))
            elif rules.hides(entry.name) is not Why.STORE:
                self.places.setdefault(place / entry.name, (Kind.READ, entry))

    # A worktree

    def _borrow_from_original(self, worktree: Worktree, program: Path | None) -> None:
        """What the copy lacks because git ignores it: dependencies, allowed secrets, and the program."""
        survey = worktree.survey_of_original(self._grants.allow)
        for place in survey.dependencies:
            if not self._is_named_for_writing(place, self._workspace):
                self._lend(place)
                self._add_dependency(place)
                self._add_build_caches(place)
        for place in survey.allowed:
            self._lend(place)
        if program is None or not _is_in(program, self._workspace) or _is_in(program, *survey.dependencies):
            return
        if not worktree.had(program) and not self._could_be_redirected(program):
            self._lend(program)

    def _lend_granted(self, place: Path) -> None:
        """Something that git ignores. Only `allow` lifts a secret, and nothing lifts the store."""
        if self._source(place) == place:
            return
        rules, name = Rules(self._top, (), self._store), place.relative_to(self._top).as_posix()
        if rules.hides(name) or rules.judge_folder(name) not in (None, Why.ENVIRONMENT):
            return
        self._lend(place)
        if place.is_dir():
            for hidden in Rules(place, self._grants.allow, self._store).survey().hidden:
                self._hide(hidden, hidden)

    def _lend(self, place: Path) -> None:
        """Show the original's, read-only, where the copy has none."""
        source = self._source(place)
        if source.is_symlink() and source.readlink() == place:  # left by a command that was not confined
            source.unlink()
        if _real(source) == source and not _is_there(source) and _is_there(place) and place.exists():
            self.placeholders[source] = place.is_dir()
            self.places[place] = Kind.READ, _real(place)

    def _add_build_caches(self, place: Path) -> None:
        """Test runners write in `node_modules`, so one that is read-only gets private folders for that."""
        if place.name != NODE_MODULES or self.places.get(place) != (Kind.READ, _real(place)):
            return
        for name in _BUILD_CACHES:
            cache = _real(place) / name
            if not _is_there(cache) and os.access(place, os.W_OK):
                self.placeholders[cache] = True
            if cache in self.placeholders or (cache.is_dir() and not cache.is_symlink()):
                self.places[place / name] = Kind.PRIVATE, None

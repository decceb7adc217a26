"""Running git. All of it blocks.

The user's repository is only ever read. Everything else happens in a private one, which has no hooks, filters or
settings of theirs, and takes files byte for byte.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from subflows.core.errors import LimitError, UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.tools.scratch import PREFIX

MAX_PATCH_BYTES = 32 * 2**20

_INERT = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor=false")
_PRIVATE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "XDG_CONFIG_HOME": os.devnull}
_NOBODY = {f"GIT_{who}_{what}": "subflows" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
_AS_THEY_ARE = "* -text -filter -ident !eol !working-tree-encoding !diff\n"
_NEVER_COPIED = (f"{PROJECT_FOLDER}/", f"{PREFIX}*/", "__pycache__/", ".env", ".env.*")
"""Unless they are tracked."""
_ENTRY = re.compile(rb"^(?=diff --git )", re.MULTILINE)


class GitError(UsageError):
    pass


def git(folder: Path, *arguments: str, input: bytes = b"", variables: Mapping[str, str] | None = None) -> bytes:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        done = subprocess.run(
            ["git", *_INERT, *arguments],
            cwd=folder,
            env={**inherited, "LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0", **(variables or {})},
            input=input,
            capture_output=True,
            start_new_session=True,  # so that Ctrl-C never leaves half a patch
        )
    except OSError as error:
        raise UsageError(f"can't run git ({error.strerror}). Worktrees and patches need it on the PATH.") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise GitError("; ".join(line.removeprefix("error: ").removeprefix("fatal: ") for line in lines)[:4000])
    return done.stdout


def _line(output: bytes) -> str:
    return os.fsdecode(output).removesuffix("\n")


@dataclass(frozen=True, slots=True)
class Checkout:
    """What is needed of the user's repository."""

    top: Path
    objects: Path
    object_format: str
    excludes: bytes
    """Its ignore rules that are in no `.gitignore`."""

    @staticmethod
    def around(folder: Path) -> Checkout:
        asked = ("--show-toplevel", "--git-common-dir", "--show-object-format")
        try:
            top, common, object_format = _line(git(folder, "rev-parse", "--path-format=absolute", *asked)).split("\n")
        except GitError as error:
            raise UsageError(f"the workspace is no git checkout ({error}). The host must give one.") from None
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        own = _line(git(folder, "config", "--path", f"--default={settings / 'git' / 'ignore'}", "core.excludesFile"))
        files = [Path(top, own), Path(common, "info", "exclude")]
        excludes = b"\n".join(file.read_bytes() for file in files if file.is_file())
        return Checkout(Path(os.path.realpath(top)), Path(common, "objects"), object_format, excludes)

    def head(self) -> str | None:
        """`None` before the first commit."""
        try:
            return _line(git(self.top, "rev-parse", "--verify", "--quiet", "HEAD"))
        except GitError:
            return None


class Repository:
    """A private one, in `folder/.git`. It has an index of its own, which git commands in that folder don't touch."""

    def __init__(self, folder: Path, checkout: Checkout | None = None) -> None:
        self.folder = folder
        self._home = home = folder / ".git"
        options = () if checkout is None else (f"--object-format={checkout.object_format}",)
        folder.mkdir()
        git(folder, "init", "--quiet", "--template=", *options, variables=_PRIVATE)
        (home / "info").mkdir(exist_ok=True)
        (home / "info" / "attributes").write_text(_AS_THEY_ARE)
        if checkout is not None:
            (home / "objects" / "info" / "alternates").write_bytes(os.fsencode(checkout.objects))
            (home / "info" / "exclude").write_bytes(checkout.excludes + "\n".join(["", *_NEVER_COPIED]).encode())

    def git(self, *arguments: str, input: bytes = b"", files: Path | None = None) -> bytes:
        """With `files`, that folder is the working tree."""
        files = files or self.folder
        places = {"GIT_DIR": self._home, "GIT_WORK_TREE": files, "GIT_INDEX_FILE": self._home / "subflows-index"}
        variables = _PRIVATE | _NOBODY | {name: str(place) for name, place in places.items()}
        return git(files, *arguments, input=input, variables=variables)

    def snapshot(self, source: Path, left_out: Sequence[str]) -> str:
        """Take in a checkout's files as they are now, without ignored ones and submodules. Gives the tree's id."""
        patterns = [f"--exclude={pattern}" for pattern in (*_NEVER_COPIED, *left_out)]
        listed = git(source, "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns)
        paths = {name: source / os.fsdecode(name) for name in listed.split(b"\0")}
        names = [name for name, path in paths.items() if name and (path.is_symlink() or path.is_file())]
        self.git("update-index", "--add", "--remove", "-z", "--stdin", input=b"\0".join([*names, b""]), files=source)
        return self.tree()

    def tree(self) -> str:
        """The id of what is in the index."""
        return _line(self.git("write-tree"))

    def read(self, commit: str | None) -> str:
        """Put a commit in the index, or nothing. Gives the tree's id."""
        self.git("read-tree", commit or "--empty")
        return self.tree()

    def patch_index(self, patch: str) -> str:
        if patch:
            self.git("apply", "--cached", "--whitespace=nowarn", input=patch.encode())
        return self.tree()

    def check_out(self, base: str) -> None:
        """Write the index's files. To a git command in the folder, `base` is then the one commit."""
        self.git("checkout-index", "--all", "--force", "--index")
        self.git("update-ref", "HEAD", _line(self.git("commit-tree", "-m", "The worktree's base", base)))
        git(self.folder, "read-tree", "HEAD", variables=_PRIVATE)

    def add_all(self) -> str:
        self.git("add", "--all")
        return self.tree()

    def diff(self, old: str, new: str, under: str = "") -> str:
        """A patch that is text throughout: the entry of a file that is not UTF-8 is in git's binary form."""
        command = [
            "diff-tree",
            "-p",
            "--binary",
            "--full-index",
            *([f"--relative={under}/"] if under else []),
            old,
            new,
        ]
        patch = self.git(*command)
        if len(patch) > MAX_PATCH_BYTES:
            raise LimitError(
                f"the uncommitted changes are over {MAX_PATCH_BYTES // 2**20} MB. Large files belong in .gitignore."
            )
        if _is_text(patch):
            return patch.decode()
        attributes = self._home / "info" / "attributes"
        attributes.write_text("* -diff\n")
        try:
            as_binary = _ENTRY.split(self.git(*command))
        finally:
            attributes.write_text(_AS_THEY_ARE)
        entries = zip(_ENTRY.split(patch), as_binary, strict=True)
        return b"".join(text if _is_text(text) else binary for text, binary in entries).decode()


def _is_text(patch: bytes) -> bool:
    return b"\0" not in patch and patch.decode(errors="ignore").encode() == patch

"""Applying a patch to a folder, whole or not at all, within the rules of the file tools. All of it blocks."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.tools.folders import WRITING, Folder
from subflows.tools.git import GitError, Repository
from subflows.tools.scratch import Scratch

# A line of a file's content never starts like these, since it has a space, a plus or a minus in front.
_MODE = re.compile(r"^(?:(?:old|new|new file|deleted file) mode|index \S+) (.*?)\r?$", re.MULTILINE)
_RESULT = re.compile(r"^index \w+\.\.(?!0+\b)(\w+)", re.MULTILINE)


class Patch:
    """git itself says which paths it names, so that no spelling can mean one file to us and another to git."""

    def __init__(self, text: str, root: Path, check: Callable[[str], None]) -> None:
        self._text = text if text.endswith("\n") else text + "\n"
        self._folder = Folder(root)
        self._check = check

    def paths(self) -> list[str]:
        """Raises unless each may be changed."""
        with self._git() as apply:
            return self._checked_paths(apply)

    def apply(self) -> list[str]:
        with self._git() as apply, WRITING:
            paths = self._checked_paths(apply)
            files = [self._folder.root / path for path in paths]
            conflict = _refusal(apply, "--check")
            if _refusal(apply, "--check", "--reverse") is None and (conflict or self._has_results(files)):
                return paths
            if conflict is not None:
                raise UsageError(f"the patch conflicts with the files, and none was changed: {conflict}")
            modes = {file: stat.S_IMODE(file.stat().st_mode) for file in files if file.is_file()}
            apply()
            for file, mode in modes.items():  # git keeps only whether a file can be run
                if file.is_file() and file.stat().st_mode & stat.S_IXUSR == mode & stat.S_IXUSR:
                    file.chmod(mode & 0o777)
            return paths

    @contextlib.contextmanager
    def _git(self) -> Iterator[Callable[..., bytes]]:
        with contextlib.closing(Scratch()) as scratch:
            self._repository = Repository(scratch.path / "empty")
            file = scratch.path / "patch"  # not a pipe, of which git would read only part if this process died
            file.write_bytes(self._text.encode(errors="replace"))

            def apply(*options: str) -> bytes:
                return self._repository.git(
                    "apply", "--whitespace=nowarn", *options, str(file), files=self._folder.root
                )

            yield apply

    def _checked_paths(self, apply: Callable[..., bytes]) -> list[str]:
        if set(_MODE.findall(self._text)) - {"100644", "100755"}:
            raise UsageError("the patch has a symbolic link or a submodule. It may change only plain files.")
        try:
            entries = apply("--numstat", "-z") + apply("--numstat", "-z", "--reverse")  # a rename has two paths
        except GitError as error:
            raise UsageError(f"this is no patch ({error}). Give the `diff` of a worktree's result.") from None
        paths = sorted({os.fsdecode(entry.split(b"\t", 2)[2]) for entry in entries.split(b"\0") if entry})
        for path in paths:
            self._folder.check_patch(path)
            self._check(path)
        return paths

    def _has_results(self, files: list[Path]) -> bool:
        """For a patch that would fit once more: whether the files are exactly what it makes of them."""
        results = _RESULT.findall(self._text)
        present = [str(file) for file in files if file.is_file()]
        ids = self._repository.git("hash-object", "--no-filters", "--", *present).decode().split()
        return bool(results) and all(any(id.startswith(result) for id in ids) for result in results)


def _refusal(apply: Callable[..., bytes], *options: str) -> str | None:
    try:
        apply(*options)
    except GitError as error:
        return str(error)
    return None

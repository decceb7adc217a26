"""A table's format, which its file's suffix tells."""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from subflows.cli.tables.results import Results
from subflows.cli.tables.table import Layout, Table
from subflows.core.errors import UsageError, how_to_install

_MODULES = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".jsonl": "json_lines",
    ".ndjson": "json_lines",
    ".parquet": "parquet",
    ".xlsx": "workbooks",
}


def read_table(path: Path, layout: Layout) -> Table:
    """Its rows, as dicts, as often as they are needed. Whatever is wrong with the file is refused here."""
    module = _format_of(path)
    if layout.sheet is not None and path.suffix.lower() != ".xlsx":
        raise UsageError(f"--sheet is for a workbook, and {path} is none. Leave it out.")
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file. Save the table as one, since it is read more than once.")
        if not path.stat().st_size:
            raise UsageError(f"{path} is empty. Check the export that made it.")
        table: Table = module.read(path, layout)
    except OSError as error:
        raise UsageError(f"can't read {path} ({error.strerror}); check the path and its permissions.") from None
    if not table.columns:
        raise UsageError(f"{path} has no columns. Check the export that made it.")
    return table


def check_out(path: Path, table: Table, count: int) -> None:
    """Refuse, before anything is paid for, a place where so many rows of the table could not be written."""
    module = _format_of(path)
    with _beside(path):
        if path.exists() and path.samefile(table.path):
            raise UsageError(f"{path} is the table that is read. Give --out another file.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise UsageError(f"{path} is not a file that may be replaced. Give --out another.")
    if hasattr(module, "check_room"):
        module.check_room(table, count)


def write_table(path: Path, results: Results) -> None:
    """The file appears whole or not at all."""
    with _beside(path) as draft:
        results.table.check_unchanged()
        _format_of(path).write(draft, results)
        results.table.check_unchanged()
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path.resolve())


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".subflows-", dir=path.resolve().parent) as folder:
            yield Path(folder, f"unfinished{path.suffix}")
    except OSError as error:
        fix = "Check that its folder exists and has room, and that no program has it open."
        raise UsageError(f"can't write {path} ({error.strerror}). {fix}") from None


def _format_of(path: Path) -> ModuleType:
    name = _MODULES.get(path.suffix.lower())
    if name is None:
        raise UsageError(f"the format of {path} can't be told from its name. Use one of: {', '.join(_MODULES)}.")
    try:
        return importlib.import_module(f"subflows.cli.tables.{name}")
    except ModuleNotFoundError as error:
        raise UsageError(f"{path} needs {error.name}. {how_to_install('tables')}") from None

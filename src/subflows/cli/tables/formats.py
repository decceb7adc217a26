"""A table's format, which its file's suffix tells."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType

from subflows.cli.tables.table import Layout, Table
from subflows.core.errors import UsageError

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
        table: Table = module.read(path, layout)
    except OSError as error:
        raise UsageError(f"can't read {path} ({error.strerror}); check the path and its permissions.") from None
    if not table.columns:
        raise UsageError(f"{path} is empty. Check the export that made it.")
    return table


def _format_of(path: Path) -> ModuleType:
    name = _MODULES.get(path.suffix.lower())
    if name is None:
        raise UsageError(f"the format of {path} can't be told from its name. Use one of: {', '.join(_MODULES)}.")
    try:
        return importlib.import_module(f"subflows.cli.tables.{name}")
    except ModuleNotFoundError as error:
        raise UsageError(f"{path} needs {error.name}. Install it with: pip install 'subflows[tables]'") from None

"""`subflows export`."""

from __future__ import annotations

import argparse
import io
import itertools
import sys
from collections.abc import Iterable

from subflows.cli.display import terminal
from subflows.cli.stores import find_run, open_store
from subflows.core.errors import UsageError
from subflows.exports import tables
from subflows.exports.jobs import failures, fits, matching, rows_at


def export(args: argparse.Namespace) -> int:
    from subflows.exports.recordings import as_recording

    write = {"jsonl": tables.as_jsonl, "csv": tables.as_csv, "replay": as_recording}[args.format]
    with open_store(args) as store:
        run = find_run(store, args, args.id)
        rows = matching(run, args.glob)
        if args.failed:
            rows = rows_at(run, failures(run, lambda path: fits(path, args.glob)), conversations=True)
        first = list(itertools.islice(rows, 1))
        if args.glob is not None and not first and next(matching(run, args.glob), None) is None:
            raise UsageError(f"no job of {run.id} fits {args.glob!r}. Give a glob of paths, such as 'read/*', or none.")
        _print(write(run, itertools.chain(first, rows)))
    if run.status != "completed":
        terminal.say(f"Note: the status of {run.id} is {run.status}, so jobs may be missing or unfinished.")
    return 0


def _print(pieces: Iterable[str]) -> None:
    """A file or a pipe gets UTF-8, and line ends as they are, on every system."""
    if sys.stdout.isatty():
        pieces = map(terminal.harmless, pieces)
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    sys.stdout.writelines(pieces)

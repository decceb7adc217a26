"""`subflows prune`."""

from __future__ import annotations

import argparse
import json
import time

from subflows.cli.commands.runs import when
from subflows.cli.display import terminal
from subflows.cli.stores import is_missing, open_store
from subflows.store.rows import ENDED
from subflows.tools.work_folders import remove_work_folders
from subflows.tools.worktrees.scratch import remove_abandoned

_NAMED = 20


def prune(args: argparse.Namespace) -> int:
    before, statuses = max(time.time() - args.older_than, 0), args.status or ENDED
    ids: list[str] = []
    if not is_missing(args):
        with open_store(args) as store:
            ids = store.prune(args.owner, before, statuses)
            if store.path is not None:
                remove_work_folders(store.path, ids)
    remove_abandoned()
    if args.json:
        terminal.output(json.dumps({"deleted": ids}, indent=2))
    elif ids:
        more = f" and {len(ids) - _NAMED:,} more" if len(ids) > _NAMED else ""
        terminal.output(f"Deleted {len(ids):,} run{'s' * (len(ids) > 1)}: {', '.join(ids[:_NAMED])}{more}.")
    else:
        terminal.output(f"Deleted nothing: no run ({', '.join(statuses)}) has been idle since {when(before)}.")
    return 0

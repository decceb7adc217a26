"""`subflows watch`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import time

from subflows.cli import FAILED, INTERRUPTED, PAUSED, hints
from subflows.cli.display import terminal
from subflows.cli.display.trees import Tree
from subflows.cli.stores import find_run, open_store
from subflows.core.records import WorkflowRecord

_POLL_SECONDS = 0.2
_QUIET_SECONDS = 10  # between lines, where they can't be rewritten
_EXITS = {"completed": 0, "paused": PAUSED, "cancelled": INTERRUPTED}


def watch(args: argparse.Namespace) -> int:
    rewriting = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    drawn, said = 0, time.monotonic()
    with open_store(args) as store:
        while True:
            began, run = time.monotonic(), find_run(store, args, args.id)
            if rewriting:
                size = shutil.get_terminal_size()
                drawn = _rewrite(Tree(run).draw(size.lines - 1), drawn, size.columns)
            elif not run.live:
                terminal.output("\n".join(Tree(run).draw(60)))
            elif began - said >= _QUIET_SECONDS:
                said = began
                terminal.output(Tree(run).heading())
            if not run.live:
                break
            time.sleep(max(_POLL_SECONDS, 4 * (time.monotonic() - began)))  # a huge run gets fewer looks
        hints.say_next(args, WorkflowRecord(run), run.definition.needs_code)
    return _EXITS.get(run.status, FAILED)


def _rewrite(lines: list[str], drawn: int, width: int) -> int:
    """Wrapping is off meanwhile, so that a line of wide characters is still one line to go back over."""
    back = f"\x1b[{drawn}A" if drawn else ""
    frame = ""
    for line in lines:
        shown = line if len(line) < width else line[: width - 4] + "..."
        frame += f"\x1b[K{shown}\n"
    print(f"\x1b[?7l\r{back}{frame}\x1b[J\x1b[?7h", end="", flush=True)
    return len(lines)

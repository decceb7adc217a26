"""The command line. Only the parser is imported until a command is chosen, so that `--help` is instant."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Sequence

from subflows.cli.parser import build_parser
from subflows.core.errors import StoreError, SubflowsError

FAILED = 1
WRONG_USE = 2
PAUSED = 3
INTERRUPTED = 130

# At Python's own threshold, the collector takes a tenth of the time that importing a provider's SDK does.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000


def main(argv: Sequence[str] | None = None) -> int:
    from subflows.cli.display import terminal

    args = build_parser().parse_args(argv)
    terminal.prepare()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        module, _, function = args.command.partition(":")
        status: int = getattr(importlib.import_module(f"subflows.cli.commands.{module}"), function)(args)
        sys.stdout.flush()
    except SubflowsError as error:
        terminal.say(f"subflows: {error}")
        return FAILED if isinstance(error, StoreError) else WRONG_USE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `subflows run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    return status

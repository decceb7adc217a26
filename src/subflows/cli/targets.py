"""FILE, from the command line to a workflow."""

from __future__ import annotations

import argparse

from subflows.cli import terminal
from subflows.cli.sessions import project
from subflows.cli.tracebacks import user_traceback
from subflows.core.errors import SubflowsError, UsageError
from subflows.core.flows import Workflow
from subflows.loading import load_file
from subflows.saved import locate


def load_target(args: argparse.Namespace, sandbox: bool) -> Workflow | None:
    """`None` if the file's own code raised, which has then been shown."""
    try:
        return load_file(locate(args.file, project(args)), sandbox=sandbox)
    except SubflowsError:
        raise
    except ModuleNotFoundError as error:
        raise UsageError(f"{args.file} imports {error.name!r}, which is not installed; install it.") from None
    except Exception as error:
        terminal.say(user_traceback(error))
        return None

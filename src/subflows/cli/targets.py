"""FILE, from the command line to a workflow."""

from __future__ import annotations

import argparse
import inspect
import os

from subflows.cli.display import terminal
from subflows.cli.display.tracebacks import user_traceback
from subflows.cli.stores import project
from subflows.core.errors import SubflowsError, UsageError
from subflows.core.jobs.functions import Workflow
from subflows.workflows.loading import load_file
from subflows.workflows.saved import locate


def load_target(args: argparse.Namespace, sandbox: bool) -> Workflow | None:
    """`None` if the file's own code raised, which has then been shown."""
    try:
        place = locate(args.file, project(args), args.encoding)
        workflow = load_file(
            place, sandbox=sandbox, allow_hosts=getattr(args, "allow_host", ()), encoding=args.encoding
        )
    except SubflowsError:
        raise
    except ModuleNotFoundError as error:
        raise UsageError(f"{args.file} imports {error.name!r}, which is not installed; install it.") from None
    except Exception as error:
        terminal.say(user_traceback(error))
        return None
    if inspect.isfunction(workflow):  # or every stored run would be called "main"
        workflow.__name__ = os.fspath(place)
    return workflow

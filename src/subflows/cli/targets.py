"""FILE and INPUT, from the command line to a workflow and its parameter."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from subflows.cli.display import terminal
from subflows.cli.display.tracebacks import user_traceback
from subflows.cli.stores import project
from subflows.core import files, values
from subflows.core.errors import SubflowsError, UsageError
from subflows.core.jobs.functions import Workflow, typed_input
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


def read_input(args: argparse.Namespace, workflow: Workflow) -> Any:
    text: str | None = args.input
    if args.input_file is not None:
        if text is not None:
            raise UsageError("give INPUT or --input-file, not both.")
        if args.input_file == "-":
            text = files.decode(sys.stdin.buffer.read(), "standard input", args.encoding)
        else:
            text = files.read_text(Path(args.input_file), args.encoding)
    value = None if text is None else parse(text)
    if isinstance(text, str) and value == text and str(args.input_file).lower().endswith(".json"):
        _refuse_as_json(text, args.input_file)
    try:
        return typed_input(workflow, value)
    except ValueError as error:
        parameter = list(inspect.signature(workflow).parameters)[1]
        if text is None:
            raise UsageError(f"the workflow needs an input for {parameter!r}. Give it after the file.") from None
        try:  # a folder named 2024 parses as JSON, and is text all the same
            return typed_input(workflow, text)
        except ValueError:
            raise UsageError(f"INPUT does not fit the type of {parameter!r}: {values.explain(error)}.") from None


def parse(text: str, what: str = "INPUT") -> Any:
    """JSON if it parses, else the text."""
    try:
        return json.loads(text, parse_constant=_not_json)
    except ValueError:
        return text
    except RecursionError:
        raise UsageError(f"{what} is nested too deeply to read as JSON. Flatten it.") from None


def _refuse_as_json(text: str, file: str) -> None:
    try:
        json.loads(text, parse_constant=_not_json)
    except ValueError as error:
        raise UsageError(f"{file} is not valid JSON ({error}). Correct it, or rename it to pass it as text.") from None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)

"""`subflows trust`."""

from __future__ import annotations

import argparse

import anyio

from subflows.cli import FAILED
from subflows.cli.display import terminal
from subflows.cli.stores import project
from subflows.cli.trust import ProjectWorkflows, confirm
from subflows.core.errors import UsageError
from subflows.core.files import read_text
from subflows.workflows.loading import is_python
from subflows.workflows.saved import WORKFLOWS


def trust(args: argparse.Namespace) -> int:
    if not args.yes and not terminal.can_ask():
        raise UsageError("there is no terminal on which to show the files. Read them, and then add --yes.")
    if not (project(args) / WORKFLOWS).is_dir():
        raise UsageError(f"{project(args)} has no {WORKFLOWS}. Give --project the folder that holds it.")
    saved, status = ProjectWorkflows(project(args), args.encoding), 0
    for entry in [saved.entry(name) for name in args.names]:
        assert entry.path is not None
        source = read_text(entry.path, saved.encoding)
        if not is_python(entry.path, source):
            terminal.say(f"{entry.id!r} is not Python, so it needs no agreement.")
        elif args.yes or anyio.run(confirm, entry.path, source):
            saved.keep(entry.path, source)
            terminal.say(f"{entry.id!r} may run, until its file changes.")
        else:
            status = FAILED
    return status

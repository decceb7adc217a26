"""`subflows mcp`."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import os
import signal
import sys

from subflows.cli import INTERRUPTED, hints
from subflows.cli.display import terminal
from subflows.cli.sessions import build_session
from subflows.cli.stores import store_of, store_to_write
from subflows.core.errors import StoreError, UsageError, how_to_install
from subflows.session import Session


def mcp(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp_types") is None:  # version 1 of the SDK, which won't do, lacks it too
        raise UsageError(f"the MCP server needs the MCP SDK. {how_to_install('mcp')}")
    try:
        store_to_write(args)
    except StoreError as error:  # clients often start their servers in a folder that can't be written
        terminal.say(f"Runs are kept in memory only, because {error}")
        args.store = "none"
    asyncio.run(_serve(build_session(args), _answering(args)))
    return 0


def _answering(args: argparse.Namespace) -> str:
    place = store_of(args)
    if place is None:
        return "Nobody can answer, because this server has no store. Cancel the run, and ask the user yourself."
    # The user's shell has neither this process's folder nor its environment.
    if "://" not in place:
        place = os.path.abspath(os.path.expanduser(place))
    command = hints.command(argparse.Namespace(store=place, owner=args.owner), "answer", ["ID", "NAME", "VALUE"])
    return f"Show the user the question, and end your turn. They answer in a shell: {command}"


async def _serve(session: Session, answering: str) -> None:
    from subflows.toolkit.mcp_server import serve

    async def stop() -> None:
        try:
            await session.aclose()
            sys.stderr.flush()
        finally:
            os._exit(INTERRUPTED)  # the SDK's read of stdin can't be cancelled, so returning would wait for a line

    stopping: list[asyncio.Task[None]] = []

    def on_signal() -> None:
        if stopping:
            os._exit(INTERRUPTED)
        stopping.append(asyncio.create_task(stop()))

    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        except NotImplementedError:  # Windows. Scripts die with their host, and stored runs can be resumed
            signal.signal(number, signal.SIG_DFL)
    await serve(session, answering)

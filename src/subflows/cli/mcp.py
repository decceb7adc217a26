"""`subflows mcp`."""

from __future__ import annotations

import argparse
import asyncio
import importlib.util
import signal

from subflows.cli.sessions import build_session
from subflows.core.errors import UsageError


def mcp(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("mcp_types") is None:  # version 1 of the SDK, which won't do, lacks it too
        raise UsageError("the MCP server needs an extra, which `pip install 'subflows[mcp]'` installs.")
    from subflows.mcp import serve

    session = build_session(args)
    # The SDK's read of stdin can't be cancelled, so Ctrl-C would wait for a line. Scripts die with their host.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(serve(session))
    return 0

"""`subflows ui`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import sys
import webbrowser
from urllib.parse import urljoin

import anyio
import anyio.to_thread

from subflows.cli.display import terminal
from subflows.cli.sessions import build_session, flags_to_resume, run_in
from subflows.cli.stores import existing_store
from subflows.core.errors import UsageError, how_to_install
from subflows.session import Session
from subflows.store.rows import Definition


def ui(args: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise UsageError(f"the inspector needs a web server. {how_to_install('ui')}")
    from subflows.web.guard import Ticket
    from subflows.web.server import serving

    session = Session(store=existing_store(args), owner=args.owner)

    def session_for(stored: Definition) -> Session:
        return build_session(flags_to_resume(args, stored))

    async def serve() -> None:
        ticket = Ticket() if args.open else None
        async with serving(session, session_for, args.port, ticket) as address:
            terminal.output(address)
            terminal.say("Whoever has this address can read and steer your runs. Ctrl-C stops the server.")
            if ticket is not None:
                entrance = urljoin(address, f"/{ticket.code}")
                await anyio.to_thread.run_sync(webbrowser.open, entrance, abandon_on_cancel=True)
            with contextlib.redirect_stdout(sys.stderr):  # for what resumed workflows print
                await anyio.sleep_forever()

    run_in(session, serve)
    return 0

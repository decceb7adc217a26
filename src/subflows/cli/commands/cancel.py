"""`subflows cancel`."""

from __future__ import annotations

import argparse
import json
import time

from subflows.cli.display import terminal
from subflows.cli.stores import find_run, open_store
from subflows.store.async_store import POLL_SECONDS
from subflows.store.rows import ENDED

_PATIENCE = 30  # polls


def cancel(args: argparse.Namespace) -> int:
    with open_store(args) as store:
        before, polls = find_run(store, args, args.id), 0
        while not store.cancel(args.owner, args.id):
            time.sleep(POLL_SECONDS)
            if (polls := polls + 1) == _PATIENCE:
                terminal.say("Waiting for the run's process to stop it. The request stands if you press Ctrl-C.")
        status = find_run(store, args, args.id).status
    if args.json:
        terminal.output(json.dumps({"id": args.id, "status": status}, indent=2))
    else:
        terminal.output(f"{args.id} had already ended: {status}" if before.status in ENDED else f"{args.id} {status}")
    return 0

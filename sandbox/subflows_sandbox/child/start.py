"""Where a child process starts."""

from __future__ import annotations

import gc
import os
from importlib import import_module

from subflows_sandbox.child.walls import Walls
from subflows_sandbox.shared.channel import OUT_OF_MEMORY, Channel


def main(role: str, host: int) -> None:
    """Run `serve(channel, walls)` of the module `role`, which calls `walls.lock()` once it has imported all it needs.

    Nothing about a run arrives before the first message, so a child can be started before it is needed.
    Until then it runs the steps of the module's `warm_up()`, if there is one.
    """
    gc.disable()  # imports make no garbage, and looking for some is a tenth of the start-up time
    channel = Channel()
    try:
        walls = Walls(channel)
        walls.clear_environment()
        walls.tie_to(host)
        module = import_module(role)
        if channel.is_quiet():
            for _ in getattr(module, "warm_up", tuple)():
                if not channel.is_quiet():
                    break
        gc.freeze()
        gc.enable()
        _, cpu, memory = channel.receive()
        walls.limit(cpu, memory)
        module.serve(channel, walls)
    except MemoryError:
        channel.leave(OUT_OF_MEMORY, "limit", "max_script_memory", None)
    except BaseException as error:
        channel.leave(1, "crash", f"{type(error).__name__}: {error}"[:1000])
    os._exit(0)

"""A child that locks itself in as any other does, and then tries each door."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Callable

from subflows_sandbox.child.walls import Walls
from subflows_sandbox.shared.channel import Channel


def serve(channel: Channel, walls: Walls) -> None:
    host = os.getppid()
    walls.lock()
    # Resource limits alone also refuse some of these, but code that runs as root could lift them.
    sealed = "seccomp" in walls.standing
    found = {
        "environment": not os.environ,
        "cpu": "cpu" in walls.standing,
        "memory": "memory" in walls.standing,
        "files": (sealed or "landlock" in walls.standing) and _refused(lambda: open(__file__, "rb").close()),
        "network": sealed and _refused(lambda: socket.socket().close()),
        "processes": "job" in walls.standing or (sealed and _refused(_fork)),
        "signals": sys.platform == "linux" and _refused(lambda: os.kill(host, 0)),
        "lifetime": "tie" in walls.standing,
    }
    channel.send("walls", found)


def _refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return True
    return False


def _fork() -> None:
    if sys.platform != "win32" and os.fork() == 0:
        os._exit(0)

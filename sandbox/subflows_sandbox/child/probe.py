"""A child that locks itself in as any other does, and then tests each wall.

A wall stands only if it would hold against a script that has escaped the language. No test changes anything outside
this process, even where its wall is missing.
"""

from __future__ import annotations

import errno
import os
import socket
import sys
from collections.abc import Callable

from subflows_sandbox.child.walls import Walls
from subflows_sandbox.shared.channel import Channel

if sys.platform != "win32":
    import resource


def serve(channel: Channel, walls: Walls) -> None:
    host = os.getppid()
    walls.lock()
    applied = walls.applied
    # Landlock and resource limits leave other routes open: `chmod` reaches a file, `prlimit` has the kernel signal a
    # process, shared memory escapes the memory limit, and `prctl` undoes the tie to the host.
    filtered = "seccomp" in applied and _is_forbidden(lambda: os.chmod("", 0))
    in_job_object = "job" in applied
    found = {
        "environment": "environment" in applied,
        "cpu": "cpu" in applied and not _can_lift_cpu_limit(),
        "memory": (filtered or in_job_object) and _is_memory_limited(walls.memory_limit),
        "files": filtered and _is_forbidden(lambda: open(__file__, "rb").close()),
        "network": filtered and _is_forbidden(lambda: socket.socket().close()),
        "processes": in_job_object or (filtered and _is_forbidden(_fork)),
        "signals": filtered and _is_forbidden(lambda: os.kill(host, 0)),
        "lifetime": filtered and "tie" in applied,
    }
    channel.send("walls", found)


def _is_forbidden(attempt: Callable[[], object]) -> bool:
    """Whether it fails with the filter's error. Another error, such as a lack of descriptors, proves nothing."""
    try:
        attempt()
    except OSError as error:
        return error.errno == errno.EPERM
    return False


def _can_lift_cpu_limit() -> bool:
    """Root can, unless the filter stops it."""
    if sys.platform == "win32":
        return False
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    except (OSError, ValueError):
        return False
    return True


def _is_memory_limited(limit: int | None) -> bool:
    if limit is None:
        return False
    try:
        bytes(2 * limit)  # no page is touched, so this is cheap even where it succeeds
    except MemoryError:
        return True
    return False


def _fork() -> None:
    if sys.platform != "win32" and os.fork() == 0:
        os._exit(0)

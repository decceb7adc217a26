"""The second wall: what the operating system keeps this process from doing, whatever code it runs."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType

from subflows_sandbox.shared.channel import OUT_OF_CPU, Channel
from subflows_sandbox.shared.environment import HARMLESS_VARIABLES, ZONE_VARIABLES


class Walls:
    """Each method does what this system allows, and skips the rest. `applied` names the measures that succeeded.

    A measure is not yet a wall, since the process may be able to undo it. The probe decides which walls stand.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.applied: set[str] = set()
        self.memory_limit: int | None = None
        self.line_of: Callable[[FrameType | None], int | None] = lambda frame: None
        """Finds the script's line, for the report of a passed limit."""

    def clear_environment(self) -> None:
        # The first values stay in the process's memory, so it counts only if there was nothing to hide.
        if os.environ.keys() <= HARMLESS_VARIABLES:
            self.applied.add("environment")
        for name in os.environ.keys() - ZONE_VARIABLES:
            del os.environ[name]

    def tie_to(self, host: int) -> None:
        """Have the kernel kill this process when the host dies."""
        if sys.platform == "linux":
            with self._trying("tie"):
                from subflows_sandbox.child.walls import linux

                linux.die_with_parent()
            if os.getppid() != host:  # the host has died already
                os._exit(0)

    def limit(self, cpu: float | None, memory: int | None) -> None:
        """From now on, allow this many more seconds of CPU time and bytes of memory."""
        self.memory_limit = memory
        if sys.platform == "win32":
            with self._trying("cpu", "memory", "job"):
                from subflows_sandbox.child.walls import windows

                windows.join_job(cpu, memory)
            return
        _set_limit("CORE", 0)
        if cpu is not None:
            with self._trying("cpu"):
                signal.signal(signal.SIGPROF, self._out_of_cpu)
                signal.signal(signal.SIGXCPU, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, ())
                signal.setitimer(signal.ITIMER_PROF, cpu, 0.05)
                # The handler knows the script's line, but can't interrupt all C code. The kernel ends that.
                seconds = math.ceil(time.process_time() + cpu + 0.25)
                _set_limit("CPU", seconds, seconds + 1)
        if memory is not None and sys.platform == "linux":  # macOS accepts this limit and ignores it
            with self._trying("memory"):
                _set_limit("AS", _address_space() + memory)

    def lock(self) -> None:
        """Give up files, sockets, new processes and signals, for good. No import works after this."""
        if sys.platform == "linux":
            with self._trying("landlock"):
                from subflows_sandbox.child.walls import linux

                linux.landlock()
        if sys.platform != "win32":
            with self._trying("descriptors"):
                _set_limit("NOFILE", 0)
                _set_limit("FSIZE", 0)
                _set_limit("NPROC", 0)
        if sys.platform == "linux":
            with self._trying("seccomp"):
                from subflows_sandbox.child.walls import linux

                linux.seccomp()

    @contextlib.contextmanager
    def _trying(self, *names: str) -> Iterator[None]:
        with contextlib.suppress(OSError, ImportError, ValueError, OverflowError):
            yield
            self.applied.update(names)

    def _out_of_cpu(self, number: int, frame: FrameType | None) -> None:
        sys.setrecursionlimit(sys.getrecursionlimit() + 20)
        self._channel.leave(OUT_OF_CPU, "limit", "max_script_cpu", self.line_of(frame))


if sys.platform != "win32":
    import resource

    def _set_limit(name: str, soft: int, hard: int | None = None) -> None:
        which = getattr(resource, f"RLIMIT_{name}")
        ceiling = resource.getrlimit(which)[1]
        if ceiling == resource.RLIM_INFINITY:
            ceiling = sys.maxsize
        resource.setrlimit(which, (min(soft, ceiling), min(hard or soft, ceiling)))


def _address_space() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 64 * 2**20  # more than an interpreter takes

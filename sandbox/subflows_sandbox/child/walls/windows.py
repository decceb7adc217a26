"""A job object, which is what Windows has in place of resource limits."""

from __future__ import annotations

import ctypes
import struct
import sys

assert sys.platform == "win32"

_EXTENDED_LIMIT_INFORMATION = 9
_PROCESS_TIME, _ACTIVE_PROCESS, _PROCESS_MEMORY = 0x2, 0x8, 0x100
_INTERPRETER = 48 * 2**20


def join_job(cpu: float | None, memory: int | None) -> None:
    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    flags = _ACTIVE_PROCESS | (_PROCESS_TIME if cpu else 0) | (_PROCESS_MEMORY if memory else 0)
    # Time per process (in 100 ns) and per job, flags, working set, processes, affinity, priority, scheduling class.
    basic = struct.pack("qqINNINII0q", int((cpu or 0) * 1e7), 0, flags, 0, 0, 1, 0, 0, 0)
    # Six I/O counters, memory per process and per job, and their peaks.
    limits = basic + struct.pack("48xNNNN", memory + _INTERPRETER if memory else 0, 0, 0, 0)
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    this_process = ctypes.c_void_p(-1)
    if not (
        job
        and kernel.SetInformationJobObject(job, _EXTENDED_LIMIT_INFORMATION, limits, len(limits))
        and kernel.AssignProcessToJobObject(job, this_process)
    ):
        raise ctypes.WinError(ctypes.get_last_error())

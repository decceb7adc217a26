"""Landlock and seccomp.

The seccomp filter is the wall, and Landlock is a second layer behind it. Landlock alone keeps a process from opening
files, but not from changing their modes, owners or times.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2

_LANDLOCK_CREATE_RULESET = 444
_LANDLOCK_RESTRICT_SELF = 446
_FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}  # how many each version of Landlock knows; later ones have 16

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column in `_ALLOWED`, and the kernel's AUDIT_ARCH value."""

_ALLOWED = {
    "read": (0, 63),
    "write": (1, 64),
    "mmap": (9, 222),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "mprotect": (10, 226),
    "madvise": (28, 233),
    "brk": (12, 214),
    "futex": (202, 98),
    "rt_sigreturn": (15, 139),
    "restart_syscall": (219, 128),
    "clock_gettime": (228, 113),
    "gettimeofday": (96, 169),
    "getrandom": (318, 278),
    "getpid": (39, 172),
    "sched_yield": (24, 124),
    "exit": (60, 93),
    "exit_group": (231, 94),
}
"""The calls that a process needs to compute and to use its pipes. Any other call fails with EPERM."""

_MAP_PRIVATE_ANONYMOUS, _MAP_FIXED, _MAP_NORESERVE = 0x22, 0x10, 0x4000
_MREMAP_MAYMOVE = 1
_MADV_DONTNEED, _MADV_FREE = 4, 8
_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET, _FUTEX_CLOCK_REALTIME = 0, 1, 9, 256
_FUTEX_PRIVATE = 128

_MAPPINGS = [0, _MAP_FIXED, _MAP_NORESERVE, _MAP_FIXED | _MAP_NORESERVE]
_FUTEX_OPERATIONS = [_FUTEX_WAIT, _FUTEX_WAKE, _FUTEX_WAIT_BITSET, _FUTEX_WAIT_BITSET | _FUTEX_CLOCK_REALTIME]

_ARGUMENTS: dict[str, tuple[int, list[int]]] = {
    "read": (0, [0]),
    "write": (0, [1, 2]),
    # Shared pages stay in use when part of their mapping is removed, so the memory limit would not count them.
    "mmap": (3, [_MAP_PRIVATE_ANONYMOUS | flags for flags in _MAPPINGS]),
    "mremap": (3, [0, _MREMAP_MAYMOVE]),
    # Allocators give pages back with these two. Other advice can merge, evict or poison pages of other processes.
    "madvise": (2, [_MADV_DONTNEED, _MADV_FREE]),
    # A futex that is not private can wake another process, through a library that both have mapped.
    "futex": (1, [_FUTEX_PRIVATE | operation for operation in _FUTEX_OPERATIONS]),
    # These are CLOCK_REALTIME to CLOCK_BOOTTIME. A negative number names the CPU clock of any other process.
    "clock_gettime": (0, list(range(8))),
}
"""The calls that one argument could make harmful: that argument's position, and the values that are allowed."""

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_KILL, _REFUSE, _ALLOW = 0x80000000, 0x00050000 | errno.EPERM, 0x7FFF0000
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16  # in the kernel's `struct seccomp_data`

_Instruction = tuple[int, int, int, int]
"""An operation, how many instructions to skip if its comparison holds, how many if not, and its operand."""


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def landlock() -> None:
    """Handle every right that the kernel knows, and grant none."""
    version = _call("syscall", _LANDLOCK_CREATE_RULESET, 0, 0, 1)
    files = (1 << _FILE_RIGHTS.get(version, 16)) - 1
    tcp = 0b11 if version >= 4 else 0
    signals_and_abstract_sockets = 0b11 if version >= 6 else 0
    rights = struct.pack("QQQ", files, tcp, signals_and_abstract_sockets)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, rights, len(rights), 0)
    try:
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)


def seccomp() -> None:
    machine = os.uname().machine
    if machine not in _ARCHITECTURES or sys.maxsize < 2**32:
        raise OSError(errno.ENOSYS, f"no system call table for {machine}")
    code = filter_for(machine)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, program, 0, 0)


def filter_for(machine: str) -> bytes:
    """The BPF program. It checks the architecture first, since a number means another call on another."""
    column, architecture = _ARCHITECTURES[machine]
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, architecture),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
    ]
    for name, numbers in _ALLOWED.items():
        verdict = _verdict_on(name)
        program.append((_JUMP_IF_EQUAL, 0, len(verdict), numbers[column]))
        program += verdict
    program.append((_RETURN, 0, 0, _REFUSE))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)


def _verdict_on(name: str) -> list[_Instruction]:
    """The instructions that allow or refuse one listed call. Every path through them returns."""
    if name not in _ARGUMENTS:
        return [(_RETURN, 0, 0, _ALLOW)]
    position, values = _ARGUMENTS[name]
    # This loads the argument's lower 32 bits. The kernel gives the upper ones no meaning in these calls.
    instructions = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * position)]
    for index, value in enumerate(values):
        distance_to_allow = len(values) - index
        instructions.append((_JUMP_IF_EQUAL, distance_to_allow, 0, value))
    return [*instructions, (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)]


def _call(function: str, *arguments: int | bytes) -> int:
    # These functions are variadic, so each integer must be widened by hand.
    widened = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*widened)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result

"""Which walls stand on this system."""

from __future__ import annotations

from subflows.core.errors import ScriptError
from subflows.core.limits import Limits
from subflows.scripts import messages, processes
from subflows_sandbox.shared.channel import frame

_WALLS = {
    "environment": ("a script's process has no environment variables", "a script's process has environment variables"),
    "cpu": ("the system ends a script at its CPU limit", "a script may get past max_script_cpu; set a timeout"),
    "memory": ("the system refuses a script memory over its limit", "a script may get past max_script_memory"),
    "files": ("the kernel lets a script open no file", "only the language keeps a script from files"),
    "network": ("the kernel lets a script open no socket", "only the language keeps a script from the network"),
    "processes": ("the kernel lets a script start no process", "only the language keeps a script from starting one"),
    "signals": ("the kernel lets a script signal no process", "only the language keeps a script from sending one"),
    "lifetime": ("the kernel kills a script when its host dies", "a script may outlive its host"),
}
"""For each wall, what it means if it stands, and what it means if it does not."""


def walls() -> list[tuple[str, bool, str]]:
    """Each wall, whether it stands here, and a line on what that means. Starts a child, which tries them, and waits."""
    limits = Limits()
    with processes.spawn("probe") as process:
        try:
            output, _ = process.communicate(frame(["limits", limits.max_script_cpu, limits.max_script_memory]))
        finally:
            process.kill()
    try:
        kind, (found, *_) = messages.parse(output.strip(), None)
    except messages.BadMessage:
        kind, found = "crash", f"exit code {process.returncode}"
    if kind != "walls":
        raise ScriptError(f"a sandboxed process can't start here: {found}")
    report = [("language", True, "a script gets a subset of Python with no way to files, modules or the interpreter")]
    for wall, (if_standing, if_missing) in _WALLS.items():
        stands = found[wall]
        report.append((wall, stands, if_standing if stands else if_missing))
    return report

"""The environment variables that a child may start with. It drops most before it reads a message."""

LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")
"""The host passes these on, since some interpreters can't start without them."""

ZONE_VARIABLES = ("TZ", "TZDIR")
"""The host's time zone. The child keeps these."""

HARMLESS_VARIABLES = frozenset(
    {*LOADER_VARIABLES, *ZONE_VARIABLES, "LC_CTYPE", "__CF_USER_TEXT_ENCODING", "__PYVENV_LAUNCHER__"}
)
"""Those, and the ones that Python or macOS adds to a new process."""

"""The environment variables that a child may start with. It drops them before it reads a message."""

LOADER_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "SYSTEMROOT")
"""The host passes these on, since some interpreters can't start without them."""

HARMLESS_VARIABLES = frozenset({*LOADER_VARIABLES, "LC_CTYPE", "__CF_USER_TEXT_ENCODING", "__PYVENV_LAUNCHER__"})
"""The loader's variables, and those that Python or macOS adds to a new process."""

"""The standard modules that a script may import."""

MODULES = (
    *("json", "re", "math", "statistics", "collections", "itertools", "functools", "operator"),
    *("dataclasses", "enum", "typing", "datetime", "textwrap", "string", "difflib", "copy", "heapq", "bisect"),
)

"""The standard modules that a script may import."""

MODULES = (
    *("json", "re", "math", "statistics", "collections", "itertools", "functools", "operator"),
    *("dataclasses", "enum", "typing", "datetime", "textwrap", "string", "difflib", "copy", "heapq", "bisect"),
    *("csv", "io", "hashlib", "base64", "decimal", "fractions", "html", "unicodedata", "fnmatch", "urllib.parse"),
    *("os.path", "posixpath", "ast"),
)

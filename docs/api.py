"""Writes reference/api.md from the public signatures and docstrings. Run: python -m docs.api"""

import dataclasses
import inspect
import re
from pathlib import Path

import subflows

PAGE = Path(__file__).parent / "reference" / "api.md"
OPENING = """\
# Python API

This page lists every public name in `subflows` and `subflows.testing`. It is written from the docstrings by
`python -m docs.api`. [The guides](../../README.md#manual) explain each topic with examples."""

GROUPS = {
    "Running": ["run", "run_sync", "Session", "Limits", "Budget", "Traces"],
    "In a workflow": ["Context", "Handle", "Result", "Usage", "Remaining", "Citation"],
    "In the host": ["WorkflowRecord", "JobRecord", "Event", "Notification", "Evaluation"],
    "Tools and profiles": [
        "tool", "ToolContext", "ask_user", "as_tool", "file_tools", "command", "ACPAgent", "MCPTools", "Profile",
        "load_profiles", "WebSearch",
    ],
    "Scripts, graphs and the toolkit": ["Script", "Graph", "load", "Toolkit"],
    "Models": [
        "Anthropic", "OpenAI", "LiteLLM", "OpenAICompatible", "Model", "WrapperModel", "Request", "Reply", "ToolCall",
        "ProviderCall",
    ],
    "Errors": [
        "SubflowsError", "UsageError", "LimitError", "JobError", "RunCancelled", "ScriptError", "GraphError",
        "StoreError", "ProviderError",
    ],
    "Testing": [f"testing.{name}" for name in subflows.testing.__all__],
}  # fmt: skip

NEVER_MADE = (*GROUPS["In the host"], "Context", "Handle", "Result", "ToolContext", "Request", "Model")
"""A user is given these, so their constructors are no part of the API."""

WITH_MEMBERS = (*NEVER_MADE, "Session", "Toolkit", "Script", "Graph")

INTERNAL = "Internal:"
"""A member whose docstring begins so is left out, and is not promised."""


def signature(name: str, function) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_") and not is_internal(function, parameter.name)
    ]
    awaited = "await " if inspect.iscoroutinefunction(function) else ""
    return f"`{awaited}{name}{inspect.Signature(parameters)}`"


def is_internal(thing, field: str) -> bool:
    return dataclasses.is_dataclass(thing) and (about_field(thing, field) or "").startswith(INTERNAL)


def about_field(kind, name: str) -> str | None:
    """The docstring that stands under it."""
    found = re.search(rf'^    {name}: [^\n]*\n    """(.*?)"""', inspect.getsource(kind), re.MULTILINE | re.DOTALL)
    return found and " ".join(found[1].split())


def prose(thing) -> str:
    """Its docstring, with the arguments as a list."""
    text, *arguments = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(thing))
    unwrapped = [re.sub(r"\n {6,}", " ", each) for each in arguments]
    return "\n\n".join([text, *(re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", each) for each in unwrapped)])


def fields(kind) -> list[str]:
    """A dataclass's."""
    lines = []
    for field in dataclasses.fields(kind):
        if field.name.startswith("_") or is_internal(kind, field.name):
            continue
        if (about := about_field(kind, field.name)) is None:
            raise ValueError(f"{kind.__name__}.{field.name} is public, so it needs a docstring.")
        default = f" (default `{field.default}`)" if kind is subflows.Limits else ""
        lines.append(f"- `{field.name}`{default}: {about}")
    return lines


def entry(name: str) -> list[str]:
    thing = getattr(subflows.testing, name.partition(".")[2]) if "." in name else getattr(subflows, name)
    parts = [f"### `{name}`"]
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if name == "ProviderError" or not (name in NEVER_MADE or is_error):
        parts.append(signature(name, thing))
    parts.append(prose(thing))
    attributes = fields(thing) if dataclasses.is_dataclass(thing) and "\n- `" not in parts[-1] else []
    methods = []
    for base in reversed(thing.__mro__) if name in WITH_MEMBERS else ():
        for key, member in vars(base).items():
            if key.startswith("_") or base.__module__ == "collections.abc":
                continue
            if isinstance(member, property):
                attributes.append(f"- `{key}`: {' '.join(prose(member).split())}")
            elif inspect.isfunction(member) and not prose(member).startswith(INTERNAL):
                methods += [f"#### `{name}.{key}`", signature(key, member), prose(member)]
    if name == "MCPTools":
        methods += [f"#### `{name}.from_file`", signature("from_file", thing.from_file), prose(thing.from_file)]
    return [*parts, "\n".join(attributes), *methods]


def page() -> str:
    parts = [OPENING]
    for title, names in GROUPS.items():
        parts += [f"## {title}", *(part for name in names for part in entry(name))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

"""What a session offers to scripts."""

from __future__ import annotations

from typing import Any

from subflows.session import Session, parts_of
from subflows.tools.functions import Tool


def offers(session: Session) -> dict[str, dict[str, str]]:
    """For each kind of thing that a script can name, the names, with a line on each."""
    registry = parts_of(session).registry
    profiles = {}
    for name, profile in registry.profiles.items():
        tools = ", ".join(registry.settings[name].tools)
        about = profile.description or ", ".join(profile.capabilities) or profile.system or ""
        profiles[name] = f"[{tools}] {about}" if tools else about
    return {
        "profiles": profiles,
        "tools": {name: _about(tool) for name, tool in registry.tools.items()},
        "models": dict.fromkeys(sorted(registry.model_names), ""),
        "saved": registry.saved.summaries(),
    }


def _about(tool: Tool) -> str:
    """Its parameters come first, since a script can't call it without their names."""
    function: Any = tool.definition["function"]
    summary = str(function["description"]).partition("\n")[0]
    return f"{', '.join(tool.parameter_names)}: {summary}" if tool.parameter_names else summary

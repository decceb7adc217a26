"""Gemini's tools, written in its own form. litellm would drop a search that it can't put beside functions."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from subflows.models.profiles.table import Abilities, profile_of
from subflows.models.protocol import Request
from subflows.models.providers.litellm.routes import Route
from subflows.models.wire import offered_tools
from subflows.models.wire.offered_tools import Tool, has_gemini_search
from subflows.models.wire.requests import PROVIDERS_FIELDS


def provider_tools_of(route: Route, options: Mapping[str, Any], request: Request) -> list[Tool]:
    given = offered_tools.given_in(options)
    if options.get("web_search_options") is not None and not has_gemini_search(given):
        given.append({"googleSearch": {}})
    return offered_tools.for_gemini(given, request.web_search, route.target, is_vertex=route.provider != "gemini")


def abilities_beside(tools: Sequence[Tool], abilities: Abilities, route: Route, request: Request) -> Abilities:
    """What is left of them in a request that has the provider's `tools`."""
    if not has_gemini_search(tools):
        return abilities
    searches_alone = profile_of(route.model).searches_alone
    if route.row.get("supports_search_tools_with_functions", not searches_alone):
        return abilities
    if request.tools:
        raise offered_tools.unsendable(
            f"{route.target} can't search in a request that has other tools. "
            "Give the search to an agent of its own, or choose Gemini 3 or later."
        )
    return replace(abilities, takes_tools=False, takes_schema=abilities.takes_schema and not searches_alone)


def set_tools(arguments: dict[str, Any], providers: Sequence[Tool], route: Route) -> None:
    """litellm would squeeze functions into an older form, which has no recursion, free-form objects or any-values."""
    arguments.pop("web_search_options", None)
    declarations = []
    for tool in arguments.get("tools", ()):
        function = tool["function"]
        schema = function.pop("parameters")
        declarations.append({**function, "parametersJsonSchema": schema})
    tools = copy.deepcopy(list(providers))
    if declarations:
        tools.insert(0, {"function_declarations": declarations})
    if tools:
        arguments["extra_body"] = {**arguments.get("extra_body", {}), "tools": tools}
    if declarations and providers and route.provider == "gemini" and not profile_of(route.model).searches_alone:
        # Google's own API refuses the two kinds together without this. Vertex refuses the field.
        arguments["include_server_side_tool_invocations"] = True
        return
    for message in arguments["messages"]:
        message.pop(PROVIDERS_FIELDS, None)

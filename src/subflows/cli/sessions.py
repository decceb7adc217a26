"""The session of every command: its flags and its project folder, put together."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import shlex
import signal
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio

from subflows.agents.acp.agent import ACPAgent
from subflows.agents.overrides import GivenOverrides
from subflows.agents.profiles.files import load_profiles
from subflows.agents.profiles.guidance import Guidance
from subflows.agents.profiles.profile import Profile
from subflows.cli.display import terminal
from subflows.cli.parser import LIMITS
from subflows.cli.stores import project, store_to_write
from subflows.cli.trust import ProjectWorkflows
from subflows.core.errors import UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.core.jobs.functions import Workflow
from subflows.core.limits import Limits, given
from subflows.models.client.names import by_config, by_name
from subflows.models.configs import ModelConfig
from subflows.models.protocol import Model
from subflows.models.search import WEB_SEARCH, WebSearch
from subflows.models.traits import ModelTraits, is_model
from subflows.session import Session, parts_of
from subflows.store.rows import Definition, StoredModel
from subflows.tools.commands.command import command
from subflows.tools.file_tools import file_tools
from subflows.tools.functions import listed_tools
from subflows.tools.mcp.tools import MCPTools
from subflows.workflows.saved import WORKFLOWS


def project_tools(args: argparse.Namespace, writable: bool) -> list[Callable[..., Any]]:
    folder = project(args)
    # MCP clients often start their servers in one of these, where nobody chose to show every file.
    if args.project is None and Path(os.path.expanduser("~")).resolve().is_relative_to(folder.resolve()):
        return []
    return file_tools(folder, writable)


def limits_of(args: argparse.Namespace) -> Limits:
    return Limits(**{name: getattr(args, name) for name in LIMITS if name in args})


def overrides_of(args: argparse.Namespace) -> GivenOverrides | None:
    return dict(getattr(args, "override", ())) or None


def cluster_of(args: argparse.Namespace) -> str | None:
    named = getattr(args, "cluster", "none")
    if named is None:
        named = os.environ.get("SUBFLOWS_CLUSTER", "")
    return None if named.strip().lower() in ("", "none") else str(named)


def model_of(args: argparse.Namespace) -> str | Model | None:
    model: str | Model | None = args.model
    base_url, options = args.base_url, _model_options(args)
    if not isinstance(model, str | None) or (base_url is None and not options):
        return model
    name = (model or os.environ.get("SUBFLOWS_MODEL", "")).strip()
    if base_url is None:
        if not name:
            raise UsageError(f"--{next(iter(options))} needs --model too: the model that it is for.")
        return by_name(name, **options)
    if not name:
        raise UsageError("--base-url needs --model too: the model's name on that server.")
    from subflows.models.providers.chat.model import OpenAICompatible

    return OpenAICompatible(name, base_url=base_url, **options)


def _model_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"batch": True} if args.batch else {}
    text = args.price
    if text is None:
        return options
    try:
        input, output = (float(part.strip().removeprefix("$")) / 1e6 for part in text.split(","))
    except ValueError:
        raise UsageError(
            f"--price takes US dollars for a million input and output tokens, such as 3,15; got {text!r}."
        ) from None
    return {"price": (input, output), **options}


def model_again(args: argparse.Namespace, stored: StoredModel) -> str | Model | None:
    """The model for going on from a stored run. With another, or other options, every job would be paid for again."""
    named: str | None = args.model

    if named and named != stored.name:
        return named
    if stored.refusal is not None:
        if named:
            return named
        raise UsageError(
            f"that run's model ({stored.name or 'it has no name'}) can't be made again, because {stored.refusal}. "
            "Go on from Python with the same model, or name a --model, which may pay for every job again."
        )
    if stored.own_server and not named and args.base_url is None:
        raise UsageError(
            f"that run called {stored.name} on a server of your choosing, whose address is not stored. "
            "Give `subflows resume` or `run` --base-url, or name a --model."
        )
    if stored.config is None or not stored.config["options"]:
        return stored.name
    config = ModelConfig(**stored.config)
    return by_config(replace(config, options=config.options | _model_options(args)), args.base_url)


def with_flags(args: argparse.Namespace, **changes: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(args) | changes)


def flags_to_resume(args: argparse.Namespace, stored: Definition) -> argparse.Namespace:
    """The flags that were given, over the run's stored limits, model and overrides."""
    override = getattr(args, "override", ()) or list(stored.overrides.items())
    again = {"model": model_again(args, stored.model), "override": override}
    return argparse.Namespace(**given(stored.limits) | vars(args) | again)


def _batched_overrides(args: argparse.Namespace, model: str | Model | None) -> list[Model]:
    """Where the session's model sends batches, so do those that stand in for it."""
    if not is_model(model) or not (traits := ModelTraits.of(model)).is_batched:
        return []
    named = [options.get("model") for options in (overrides_of(args) or {}).values()]
    names = dict.fromkeys(name for name in named if isinstance(name, str) and name != traits.name)
    return [by_name(name, batch=True) for name in names]


def build_session(args: argparse.Namespace, workflow: Workflow | None = None, **callbacks: Any) -> Session:
    """A trusted file's own `TOOLS` and `PROFILES` go before the project's of the same name."""
    folder, offered = project(args), getattr(workflow, "__globals__", {})
    tools, profiles = _listed(offered.get("TOOLS", ())), _listed(offered.get("PROFILES", ()))
    built_in = project_tools(args, args.write)
    if not built_in and (args.write or workflow is None):
        terminal.say(f"No file tools: {folder.resolve()} holds your whole home folder. Name a folder with --project.")
    taken = {getattr(tool, "__name__", None) for tool in tools}
    tools += [tool for tool in built_in if tool.__name__ not in taken]
    if args.web_search and WEB_SEARCH not in taken and not any(isinstance(tool, WebSearch) for tool in tools):
        tools.append(WebSearch())
    for file in args.mcp_config:
        tools += MCPTools.from_file(file)
    for name, argv in _programs(args.commands, "--command"):
        tools.append(command(name, argv, network=args.allow_network, confine=not args.unconfined))
    for name, (program, *words) in _programs(args.acp, "--acp"):
        profiles.append(
            Profile(name, runner=ACPAgent(program, words), description="A coding agent with its own tools.")
        )
    if (agents := folder / PROJECT_FOLDER / "agents").is_dir():
        taken = {getattr(profile, "name", None) for profile in profiles}
        profiles += [profile for profile in load_profiles(agents, tools, args.encoding) if profile.name not in taken]
    model = model_of(args)
    session = Session(
        model,
        models=_batched_overrides(args, model),
        profiles=profiles,
        tools=tools,
        limits=limits_of(args),
        store=store_to_write(args),
        cluster=cluster_of(args),
        owner=getattr(args, "owner", None),
        workspace=folder if built_in else None,
        encoding=args.encoding,
        **callbacks,
    )
    if built_in:
        parts_of(session).registry.project = Guidance.of_project(folder)
    if args.allow_cuts:
        parts_of(session).registry.allow_cuts()
    if (folder / WORKFLOWS).is_dir():
        parts_of(session).registry.saved = ProjectWorkflows(folder, args.encoding)
    return session


def _programs(texts: list[str], flag: str) -> Iterator[tuple[str, list[str]]]:
    for text in texts:
        name, _, line = text.partition("=")
        try:
            words = shlex.split(line)
        except ValueError:
            words = []
        if not name.strip() or not words:
            raise UsageError(f"{flag} takes NAME=CMD, such as 'tests=pytest -q', with its quotes closed; got {text!r}.")
        yield name.strip(), words


def run_in(session: Session, main: Callable[[], Awaitable[object]]) -> None:
    """Run `main` in the open session. Ctrl-C or SIGTERM cancels it, and this returns once the runs have stopped."""

    async def inside() -> None:
        async with session:
            with anyio.CancelScope() as scope:
                with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows; another thread
                    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, scope.cancel)
                await main()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(inside())


def _listed(offered: Any) -> list[Any]:
    return [offered] if isinstance(offered, Profile) else listed_tools(offered)

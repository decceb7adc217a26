"""`subflows worker`."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import copy
import importlib
import inspect
import logging
import signal
import sys
from collections.abc import Mapping
from typing import Any

from subflows.agents.registry import Registry
from subflows.backends.cluster.addresses import Address, address_of, check_store
from subflows.cli import FAILED
from subflows.cli.display import terminal
from subflows.cli.display.tracebacks import user_traceback
from subflows.cli.sessions import build_session, cluster_of, limits_of, model_of, with_flags
from subflows.cli.stores import named_store, project
from subflows.cli.trust import ProjectWorkflows
from subflows.core.errors import SubflowsError, UsageError, unknown
from subflows.core.limits import Limits, check_number, merge
from subflows.session import Session, parts_of
from subflows.workflows.saved import WORKFLOWS, SavedWorkflows

_OPTIONS = ("model", "profiles", "tools", "limits", "saved", "traces", "on_event", "deps", "workspace", "encoding")


def worker(args: argparse.Namespace) -> int:
    if (url := cluster_of(args)) is None:
        raise UsageError(
            "a worker needs a cluster. Give --cluster temporal://host:7233/queue, or set SUBFLOWS_CLUSTER."
        )
    address = address_of(url)
    check_store(named_store(args))
    check_number("--max-runs", args.max_runs, whole=True)
    check_number("--drain", args.drain, zero=True)
    check_number("--linger", args.linger, zero=True)
    logging.getLogger("subflows.worker").setLevel(logging.INFO)
    for handler in logging.getLogger("subflows").handlers:
        handler.setLevel(logging.NOTSET)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    try:
        asyncio.run(_work(args, address))
    except SubflowsError:
        raise
    except Exception as error:  # in the app's own code
        terminal.say(user_traceback(error))
        return FAILED
    return 0


async def _work(args: argparse.Namespace, address: Address) -> None:
    from subflows.backends.cluster.attempts import Attempts
    from subflows.backends.cluster.worker import serve

    async with contextlib.AsyncExitStack() as stack:
        options = {} if args.app is None else await _open_app(args, stack)
        deps, on_event = options.pop("deps", None), options.pop("on_event", None)
        if args.app is None:
            session = build_session(with_flags(args, cluster="none"))
        else:
            options["limits"] = merge(Limits(), options.get("limits"), limits_of(args))
            options["model"] = model_of(args) or options.get("model")
            options["encoding"] = args.encoding or options.get("encoding")
            session = Session(**options, store=named_store(args))
            if args.allow_cuts:
                parts_of(session).registry.allow_cuts()
        await stack.enter_async_context(session)
        parts = parts_of(session)
        assert parts.backend.store is not None
        attempts = Attempts(
            parts.backend.store,
            _for_clients(parts.registry, args),
            lambda owner: parts_of(session.child(owner, None, on_event)).state,
            deps,
            args.linger,
        )
        stop = asyncio.Event()

        def on_signal() -> None:
            if stop.is_set():
                attempts.let_go_of_all()
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            with contextlib.suppress(NotImplementedError):  # Windows, where Ctrl-C cancels this task instead
                asyncio.get_running_loop().add_signal_handler(number, on_signal)
        await serve(address, attempts, args.max_runs, args.drain, stop)


def _for_clients(registry: Registry, args: argparse.Namespace) -> Registry:
    """A client names a Python workflow only at its host's or a person's word, so that needs no agreement here."""
    if isinstance(registry.saved, ProjectWorkflows):
        registry = copy.copy(registry)
        registry.saved = SavedWorkflows(project(args) / WORKFLOWS, args.encoding)
    return registry


async def _open_app(args: argparse.Namespace, stack: contextlib.AsyncExitStack) -> dict[str, Any]:
    module, _, name = args.app.partition(":")
    module = module.removesuffix(".py")
    if not name.isidentifier() or not all(part.isidentifier() for part in module.split(".")):
        raise UsageError(f"--app takes module:name, such as app:options for `options` in app.py; got {args.app!r}.")
    sys.path.insert(0, str(project(args).absolute()))
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(f"--app needs the module {error.name!r}. Install it, or give --project its folder.") from None
    if not hasattr(found, name):
        raise UsageError(f"the module {module} has no {name!r}. Define it as a dict of the worker's options.")
    app = getattr(found, name)
    if callable(app):
        app = app()
    if inspect.isawaitable(app):
        app = await app
    if isinstance(app, contextlib.AbstractAsyncContextManager) and not isinstance(app, Session):
        app = await stack.enter_async_context(app)
    if not isinstance(app, Mapping):
        raise UsageError(f"{args.app} must give a dict of {', '.join(_OPTIONS)}; got {type(app).__name__}.")
    for option in app.keys() - _OPTIONS:
        raise unknown("option of a worker", option, _OPTIONS)
    return dict(app)

"""Which store a command uses."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from subflows.core.errors import StoreError, UsageError
from subflows.core.files import PROJECT_FOLDER
from subflows.core.secrets.values import Secrets
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store

_FILE = "runs.db"


def project(args: argparse.Namespace) -> Path:
    folder = Path(args.project or ".").expanduser()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give --project the folder that holds {PROJECT_FOLDER}.")
    return folder


def named_store(args: argparse.Namespace) -> str | None:
    named: str | None = args.store
    if named is not None:
        return named
    return os.environ.get("SUBFLOWS_STORE", "").strip() or None


def store_of(args: argparse.Namespace) -> str | None:
    """`None` if runs stay in memory."""
    named = named_store(args)
    if named is None:
        return str(project(args) / PROJECT_FOLDER / _FILE)
    if not named.strip():
        raise UsageError("--store is empty. Give a file's path, or `none` to keep nothing.")
    return None if named.strip().lower() == "none" else named


def store_to_write(args: argparse.Namespace) -> str | None:
    """A project's first run tells git to ignore the store, which holds prompts and answers as plain text."""
    place = store_of(args)
    if place is not None and named_store(args) is None and not os.path.exists(place):
        ignore = Path(place).with_name(".gitignore")
        try:
            ignore.parent.mkdir(exist_ok=True)
            rules = ignore.read_bytes() if ignore.exists() else b"/.gitignore"
            if f"{_FILE}*".encode() not in rules:
                ignore.write_bytes(rules.rstrip(b"\n") + f"\n/{_FILE}*\n".encode())
        except OSError as error:
            raise StoreError(
                f"the store {place} can't be made ({error.strerror}). Name another with --store, or give --store none."
            ) from None
    return place


def shown(place: str | None) -> str:
    """An address that holds a password is never printed."""
    return "URL" if Secrets(place) else str(place)


def is_missing(args: argparse.Namespace) -> bool:
    place = store_of(args)
    return place is not None and "://" not in place and not os.path.exists(os.path.expanduser(place))


def has_store(args: argparse.Namespace) -> bool:
    return store_of(args) is not None and not is_missing(args)


def existing_store(args: argparse.Namespace) -> str:
    place = store_of(args)
    if place is None:
        raise UsageError("this needs a store, and the store is set to none. Name one with --store.")
    if is_missing(args):
        raise UsageError(
            f"there is no store at {shown(place)}. Go to the project's folder, or give --project or --store."
        )
    return place


@contextlib.contextmanager
def open_store(args: argparse.Namespace) -> Iterator[Store]:
    """For work that needs no session. It never makes a store."""
    with contextlib.closing(Store(existing_store(args))) as store:
        store.open()
        yield store


def find_run(store: Store, args: argparse.Namespace, id: str) -> RunSnapshot:
    try:
        return store.run(args.owner, id)
    except UsageError:
        raise UsageError(f"unknown run {id!r}. `subflows runs` lists them; check --owner and --store too.") from None

"""Running the command line as a user does."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import textwrap

COMMAND = [sys.executable, "-m", "subflows"]
MODEL = ["--model", "openai/gpt-4o-mini"]

FAKE = """
import anyio, pydantic, subflows
from subflows.testing import FakeModel, call
FAKE = FakeModel(lambda request: "re: " + request.prompt)
"""


def write(folder, source, name="flow.py"):
    (folder / name).write_text(FAKE + textwrap.dedent(source))


def subflows(folder, *arguments, **options):
    return subprocess.run([*COMMAND, *arguments], cwd=folder, capture_output=True, text=True, timeout=120, **options)


def pointed_at(provider):
    """An environment in which `MODEL` is this loopback provider."""
    return {**os.environ, "OPENAI_BASE_URL": provider.url, "OPENAI_API_BASE": provider.url, "OPENAI_API_KEY": "test"}


@contextlib.contextmanager
def on_terminal(folder, command):
    """The running command, a function that reads its screen up to some text, and one that types."""
    ours, theirs = pty.openpty()
    unread = b""

    def until(text):
        nonlocal unread
        while text.encode() not in unread:
            assert select.select([ours], [], [], 60)[0], unread
            unread += os.read(ours, 4096)
        seen, _, unread = unread.partition(text.encode())
        return seen.decode()

    with subprocess.Popen(command, cwd=folder, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child, until, lambda text: os.write(ours, text.encode())
        finally:
            child.kill()
            os.close(ours)
            os.close(theirs)

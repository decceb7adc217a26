"""Running the command line as a user does."""

import os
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

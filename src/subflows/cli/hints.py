"""The commands that take a run further, ready to paste into a shell."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Iterable, Sequence

from subflows.cli.display import terminal
from subflows.cli.questions import show_question
from subflows.cli.sessions import cluster_of
from subflows.cli.stores import shown
from subflows.core.records import Question, WorkflowRecord
from subflows.store.reading.snapshots import RunSnapshot, questions_in
from subflows.store.rows import ENDED

STORE_FLAGS = ("project", "store", "owner")
SESSION_FLAGS = (
    *STORE_FLAGS,
    "cluster",
    "model",
    "base_url",
    "price",
    "batch",
    "write",
    "commands",
    "allow_network",
    "web_search",
    "unconfined",
    "acp",
    "mcp_config",
    "encoding",
    "allow_cuts",
    "sandbox",
    "allow_host",
)
"""What a resume must repeat. The input and the limits are stored."""

FIRST_QUESTIONS = 20

_WORKFLOW_FILE = re.compile(r"\.(py|script|json|ya?ml|toml)(:\w+)?$", re.IGNORECASE)


def command(args: argparse.Namespace, name: str, words: Sequence[str], flags: Sequence[str] = STORE_FLAGS) -> str:
    options: list[str] = []
    for flag in flags:
        value, option = getattr(args, flag, None), "--" + flag.replace("_", "-").replace("commands", "command")
        if value is True:
            options.append(option)
        elif isinstance(value, list):
            options += [f"{option}={each}" for each in value]
        elif isinstance(value, str):
            if flag == "store":
                value = shown(value)
            options += [f"{option}={value}"] if value.startswith("-") else [option, value]
    is_dashed = any(word.startswith("-") for word in words)
    arguments = [*options, "--", *words] if is_dashed else [*words, *options]
    return " ".join(map(_quoted, ["subflows", name, *arguments]))


def _quoted(word: str) -> str:
    """A control character can't be shown, so it is spelled in the way that bash and zsh read."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = ""
    for byte in word.encode(errors="surrogatepass"):
        is_plain = 32 <= byte < 127 and byte not in b"\\'"
        spelled += chr(byte) if is_plain else f"\\x{byte:02x}"
    return f"$'{spelled}'"


def resume_command(args: argparse.Namespace, record: WorkflowRecord, needs_file: bool = False) -> str:
    """A run that the command line started is named after its file. That is offered to the user, and never loaded."""
    file = getattr(args, "file", None)
    if file is None and needs_file:
        file = record.name if _WORKFLOW_FILE.search(record.name) else "FILE"
    words = [record.id, file] if file else [record.id]
    return command(args, "resume", words, SESSION_FLAGS)


def say_questions(args: argparse.Namespace, record: WorkflowRecord) -> None:
    if record.status not in ENDED:
        _say_each(args, record.id, record.questions.values())


def say_first_questions(args: argparse.Namespace, run: RunSnapshot) -> None:
    """After a command that may be given once for each of thousands."""
    rows = run.question_rows(FIRST_QUESTIONS + 1)
    _say_each(args, run.id, questions_in(rows[:FIRST_QUESTIONS]).values())
    if len(rows) > FIRST_QUESTIONS:
        terminal.say(f"See the other questions with: {command(args, 'show', [run.id])}")


def _say_each(args: argparse.Namespace, id: str, questions: Iterable[Question]) -> None:
    for question in questions:
        show_question(id, question)
        terminal.say(f"Answer with: {command(args, 'answer', [id, question.name, 'VALUE'])}")


def say_next(args: argparse.Namespace, record: WorkflowRecord, needs_file: bool = False) -> None:
    """How to go on with a stored run that nothing drives."""
    say_questions(args, record)
    say_resume(args, record, needs_file)


def say_resume(args: argparse.Namespace, record: WorkflowRecord, needs_file: bool) -> None:
    if record.status == "paused" and getattr(args, "batch", False):
        terminal.say("Its batches go on at the provider, and are still billed.")
    if record.status != "completed" and not (record.status == "paused" and cluster_of(args)):  # that wakes by itself
        terminal.say(f"Resume with: {resume_command(args, record, needs_file)}")

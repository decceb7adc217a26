"""The commands and their flags."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from typing import Any

LIMITS: dict[str, tuple[Callable[[str], float], str]] = {
    "max_jobs": (int, "agents in the run"),
    "max_concurrency": (int, "model requests at once (default 16)"),
    "max_output_tokens": (int, "tokens in one reply"),
    "max_depth": (int, "levels of subflows (default 8)"),
    "max_turns": (int, "model requests of one agent (default 25)"),
    "output_retries": (int, "repairs of an invalid answer (default 2)"),
    "timeout": (float, "seconds for the whole run"),
    "cancel_grace": (float, "seconds to wait for a thread after a cancel (default 5)"),
}


class _Command(argparse.ArgumentParser):
    """Takes flags before, between and after the other arguments."""

    mixing = False

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        if self.mixing:
            return super().parse_known_args(args, namespace)
        self.mixing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.mixing = False


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("subflows", version("subflows"))
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="subflows", description="Run workflows of LLM subagents.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=_Command)

    def command(name: str, target: str, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.", allow_abbrev=False)
        added.set_defaults(command=target)
        return added

    run = command("run", "run:run", "run a workflow and print its result")
    _workflow(run)
    _model(run)
    _json(run)
    _limits(run)
    return parser


def _workflow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE[:function]", help="a Python file; the function is `main` unless named")
    parser.add_argument("input", metavar="INPUT", nargs="?", help="JSON if it parses, else text")
    parser.add_argument("--input-file", metavar="F", help="read INPUT from a file, or from standard input for -")


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help="a litellm name, or local (default: $SUBFLOWS_MODEL, else local)")


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def _limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits", "Each takes a number, or `none` for no limit.")
    for name, (number, help) in LIMITS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, metavar="N", type=_or_none(number), default=argparse.SUPPRESS, help=help)


def _or_none(number: Callable[[str], float]) -> Callable[[str], float | None]:
    def convert(text: str) -> float | None:
        try:
            return None if text.strip().lower() == "none" else number(text)
        except ValueError:
            wanted = "a whole number" if number is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} or `none`") from None

    return convert

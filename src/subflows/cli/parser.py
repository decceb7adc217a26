"""The commands and their flags."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any

from subflows.core.errors import UsageError


def _size(text: str) -> int:
    number = text.strip().upper().removesuffix("B").removesuffix("I")
    unit = {"K": 2**10, "M": 2**20, "G": 2**30}.get(number[-1:])
    return int(number) if unit is None else int(number[:-1]) * unit


def _count_or_auto(text: str) -> int | str:
    return "auto" if text.strip().lower() == "auto" else int(text)


LIMITS: dict[str, tuple[Callable[[str], float | str], str]] = {
    "max_jobs": (int, "agents in the run"),
    "max_concurrency": (_count_or_auto, "model requests at once (default `auto`: as many as each provider takes)"),
    "token_budget": (int, "tokens for the run and its resumes"),
    "cost_budget": (float, "US dollars for the run and its resumes"),
    "confirm_cost": (float, "US dollars; ask before going on with a run whose forecast passes this"),
    "max_retries": (int, "times that a request is sent again after a passing fault (default 8)"),
    "outage_timeout": (float, "seconds that jobs wait for a provider that answers nobody (default 600)"),
    "tool_timeout": (float, "seconds for one call of a tool"),
    "max_tool_output": (int, "characters of a tool's result that the model is shown (default 100000)"),
    "max_output_tokens": (int, "tokens in one reply"),
    "max_depth": (int, "levels of subflows (default 8)"),
    "max_turns": (int, "model requests of one agent (default 25)"),
    "output_retries": (int, "repairs of an invalid answer (default 2)"),
    "timeout": (float, "seconds for the whole run"),
    "cancel_grace": (float, "seconds to wait for a thread after a cancel (default 5)"),
    "max_script_jobs": (int, "agents under each script (default 32, or 1000 under a cost or token budget)"),
    "max_script_cpu": (float, "seconds of a script's own CPU time (default 5)"),
    "max_script_memory": (_size, "bytes of a script's memory, or as 512M or 1G (default 256M)"),
    "max_script_source": (int, "characters of a script's source (default 100000)"),
    "max_script_nesting": (int, "levels of nesting in a script and its values (default 100)"),
    "max_script_logs": (int, "characters that a script prints (default 1000000)"),
    "max_script_result": (int, "characters of a script's result (default 1000000)"),
}


_AT_REST = ("paused", "completed", "failed", "cancelled", "interrupted")
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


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
    map = command("map", "map:map", "run a workflow on each row of a table, and write the rows with their results")
    _table(map)
    map.add_argument("--out", metavar="OUT", required=True, help="the table to write, in the format of its suffix")
    map.add_argument("--key", metavar="COLUMN", help="what tells the rows apart (default: all of their cells)")
    map.add_argument("--limit", metavar="N", type=_positive, help="try the first N rows, and say what all would cost")
    _max_failures(map)
    for each in (run, map):
        each.add_argument("--sandbox", action="store_true", help="run FILE as a script, not as trusted code")
        each.add_argument(
            "--reuse", metavar="ID", type=_reused_id, help="serve unchanged jobs from this stored run, or the latest"
        )
        _driving(each)

    evaluate = command("evaluate", "evaluate:evaluate", "find the cheapest model that is good enough for a table")
    _table(evaluate)
    evaluate.add_argument(
        "--try",
        metavar="MODEL",
        dest="tries",
        nargs="+",
        action="extend",
        required=True,
        help="a model for every agent, or GLOB=MODEL for those whose paths fit; give several",
    )
    evaluate.add_argument(
        "--expected", metavar="COLUMN", help="has the right answers (default: agree with the first model)"
    )
    evaluate.add_argument("--at-least", metavar="X", type=_share, help="the score that is good enough, as 0.9 or 90%%")
    evaluate.add_argument("--sandbox", action="store_true", help="run FILE as a script, not as trusted code")
    _driving(evaluate)

    resume = command("resume", "run:resume", "go on with a stored run, without repeating its finished jobs")
    _id(resume)
    resume.add_argument("file", metavar="FILE", nargs="?", help="the workflow; a script's source is stored")
    resume.add_argument("--sandbox", action="store_true", help="run FILE as a script, as it is if the run was one")
    _max_failures(resume)
    _driving(resume)

    runs = command("runs", "runs:runs", "list the stored runs, newest first")
    runs.add_argument("--status", type=str.lower, choices=("running", *_AT_REST), help="only those with this status")
    runs.add_argument("--limit", metavar="N", type=_or_none(int), default=20, help="how many, or none (default 20)")
    _stored(runs)

    show = command("show", "show:show", "show a stored run, or one job with its conversation")
    _id(show)
    show.add_argument("job", metavar="JOB", nargs="?", help="a job's or a map's path")
    show.add_argument("--failed", action="store_true", help="list only what failed, also inside maps")
    show.add_argument("--html", metavar="FILE", help="write the inspector's view of the run as one file")
    _stored(show)

    export = command("export", "export:export", "print a stored run's jobs as a table, or as a recording for tests")
    _id(export)
    export.add_argument("glob", metavar="GLOB", nargs="?", help="only the jobs whose paths fit, such as 'read/*'")
    export.add_argument(
        "--format", type=str.lower, choices=("jsonl", "csv", "replay"), default="jsonl", help="(default jsonl)"
    )
    export.add_argument("--failed", action="store_true", help="only the jobs that failed")
    _place(export)

    diff = command("diff", "diff:diff", "compare two stored runs, job by job")
    diff.add_argument("a", metavar="A", type=_run_id, help="the earlier run, such as workflow-3, or just 3")
    diff.add_argument("b", metavar="B", type=_run_id, help="the later run")
    diff.add_argument("glob", metavar="GLOB", nargs="?", help="list only the jobs whose paths fit, such as 'rows/17*'")
    _stored(diff)

    watch = command("watch", "watch:watch", "follow a stored run as a live tree, in whichever process")
    _id(watch)
    _place(watch)

    ui = command("ui", "ui:ui", "serve the inspector: a page that shows and steers the stored runs")
    ui.add_argument("--port", metavar="N", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    ui.add_argument("--open", action="store_true", help="open the page in a browser")
    _session(ui)
    _store(ui)

    answer = command("answer", "steer:answer", "answer a run's question")
    _id(answer)
    answer.add_argument("name", metavar="NAME", help="the question's name")
    answer.add_argument("value", metavar="VALUE", help="JSON if it parses and fits, else text; or yes or no")
    answer.add_argument("--reason", metavar="TEXT", help="with a no to an approval: tell the agent why")
    _stored(answer)

    send = command("send", "steer:send", "send a message to a run's unsettled agents, in whichever process")
    _id(send)
    send.add_argument("path", metavar="PATH", help="an agent's path, or a glob such as 'review/*'")
    send.add_argument("text", metavar="TEXT", help="what the agent reads before its next request")
    _stored(send)

    cancel = command("cancel", "runs:cancel", "cancel a run, in whichever process")
    _id(cancel)
    _stored(cancel)

    prune = command("prune", "runs:prune", "delete old runs from the store")
    prune.add_argument("--older-than", metavar="AGE", type=_age, default="30d", help="as 12h, 7d or 0 (default 30d)")
    prune.add_argument(
        "--status",
        type=str.lower,
        choices=_AT_REST,
        action="append",
        help="may be repeated (default: completed, failed and cancelled)",
    )
    _stored(prune)

    check = command("check", "check:check", "try a script or graph for free, or with no FILE, a real model")
    _workflow(check, nargs="?")
    check.add_argument("-y", "--yes", action="store_true", help="with no FILE: pay for trying M without being asked")
    _hosts(check)
    check.add_argument("--trusted", action="store_true", help="run FILE's own code as ordinary Python, with no sandbox")
    check.add_argument(
        "--reuse", metavar="ID", type=_reused_id, help="count only the jobs that this run would not serve"
    )
    check.add_argument("--store", metavar="PATH", help="the store that has that run")
    check.add_argument("--owner", metavar="NAME", help="whose run it is")
    _json(check)
    _session(check)

    chat = command("chat", "chat:chat", "talk to a workflow, a line at a time")
    chat.add_argument("file", metavar="WORKFLOW", help="a file or a saved name; it gets the request and the history")
    chat.add_argument("--new", action="store_true", help="start afresh, not from the last stored turn")
    chat.add_argument("--sandbox", action="store_true", help="run the file as a script, not as trusted code")
    chat.set_defaults(json=False)
    _hosts(chat)
    _session(chat)
    _store(chat)

    command("schema", "graphs:schema", "print the JSON Schema of graphs, for an editor")
    draw = command("draw", "graphs:draw", "print a graph as a Mermaid flowchart")
    convert = command("convert", "graphs:convert", "print a graph, enki manifest or DocsGPT workflow as a native graph")
    convert.add_argument("--yaml", action="store_true", help="print YAML, not JSON")
    for each in (draw, convert):
        each.add_argument("file", metavar="FILE", help="a graph's file, enki.toml:id, or a saved name")
        _project(each)
        _encoding(each)

    ask = command("ask", "ask:ask", "have a model write and run a workflow for a task")
    ask.add_argument("task", metavar="TASK", help="what you want, in words")
    ask.add_argument("-y", "--yes", action="store_true", help="run the model's sandboxed scripts without asking")
    ask.add_argument("--save", metavar="NAME", help="keep the script that worked in .subflows/workflows")
    _json(ask)
    _session(ask)
    _store(ask)
    _cluster(ask)

    trust = command("trust", "trust:trust", "let models, scripts and graphs start a project's saved Python")
    trust.add_argument("names", metavar="NAME", nargs="+", help="a saved workflow")
    trust.add_argument("-y", "--yes", action="store_true", help="agree without being shown the files")
    _project(trust)
    _encoding(trust)

    mcp = command("mcp", "mcp:mcp", "serve the workflow tools to an MCP client on stdin and stdout")
    _session(mcp)
    _store(mcp)
    _cluster(mcp)

    worker = command("worker", "worker:worker", "drive a cluster's runs until stopped")
    worker.add_argument("--store", metavar="URL", help="postgresql://user@host/database (default: $SUBFLOWS_STORE)")
    _cluster(worker)
    worker.add_argument("--app", metavar="MODULE:NAME", help="a dict of its model, tools, workflows and deps")
    worker.add_argument("--max-runs", metavar="N", type=int, default=32, help="runs driven at once (default 32)")
    worker.add_argument("--drain", metavar="S", type=float, default=25, help="seconds for runs to end on SIGTERM (25)")
    worker.add_argument("--linger", metavar="S", type=float, default=5, help="seconds before a pause is parked (5)")
    _session(worker)
    return parser


def _workflow(parser: argparse.ArgumentParser, **file: Any) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="file.py (its `main`), file.py:function, a graph, or a saved name", **file
    )
    parser.add_argument("input", metavar="INPUT", nargs="?", help="JSON if it parses, else text")
    parser.add_argument("--input-file", metavar="F", help="read INPUT from a file, or from standard input for -")


def _table(parser: argparse.ArgumentParser) -> None:
    """FILE and TABLE, with the flags of a `Layout` other than `--encoding`."""
    parser.add_argument(
        "file", metavar="FILE", help="the workflow for one row: a file, file.py:function or a saved name"
    )
    parser.add_argument("table", metavar="TABLE", help="a .csv, .tsv, .jsonl, .parquet or .xlsx file")
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook that has several tables")
    parser.add_argument(
        "--header-row", metavar="N", type=_positive, help="the line with the columns' names, if in doubt"
    )


def _share(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        return float(number) if number == text.strip() else float(number) / 100
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share such as 0.9 or 90%") from None


def _max_failures(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-failures",
        metavar="N",
        type=_failures,
        default=argparse.SUPPRESS,
        help="stop a table's map past N failed rows, a share such as 0.05, or none (default: if the first 50 fail)",
    )


def _failures(text: str) -> float | str | None:
    word = text.strip().lower()
    if word in ("auto", "none"):
        return None if word == "none" else word
    if not re.fullmatch(r"[0-9]+|0?\.[0-9]+|[0-9]{1,2}(\.[0-9]+)?%", word):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, a share such as 5%, `auto` or `none`")
    return int(word) if word.isdecimal() else _share(word)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _hosts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-host", metavar="H", action="append", default=[], help="for a graph's http nodes; may be repeated"
    )


def _session(parser: argparse.ArgumentParser) -> None:
    """The flags that `sessions.build_session` reads."""
    parser.add_argument("--model", metavar="M", help="a litellm name, or local (default: $SUBFLOWS_MODEL, else local)")
    parser.add_argument(
        "--base-url", metavar="URL", help="call M on this OpenAI-compatible server, with $SUBFLOWS_API_KEY if set"
    )
    parser.add_argument(
        "--price", metavar="IN,OUT", help="M's price in US dollars for a million input and output tokens, such as 3,15"
    )
    parser.add_argument(
        "--batch", action="store_true", help="send M's and --override's requests as batches: half price, within a day"
    )
    parser.add_argument("--project", metavar="DIR", help="the folder for file tools and .subflows (default: this one)")
    parser.add_argument("--write", action="store_true", help="also offer tools that write, edit, delete and move files")
    parser.add_argument(
        "--web-search", action="store_true", help="offer the tool web_search, which the model's provider runs"
    )
    parser.add_argument(
        "--command",
        metavar="NAME=CMD",
        action="append",
        dest="commands",
        default=[],
        help="offer CMD as the tool NAME; may be repeated",
    )
    parser.add_argument(
        "--mcp-config", metavar="F", action="append", default=[], help="start the MCP servers of F, such as .mcp.json"
    )
    parser.add_argument("--allow-network", action="store_true", help="let each --command reach the network")
    parser.add_argument(
        "--unconfined", action="store_true", help="run each --command with all your access to files and the network"
    )
    parser.add_argument(
        "--acp", metavar="NAME=CMD", action="append", default=[], help="offer this coding agent as the profile NAME"
    )
    parser.add_argument(
        "--allow-cuts", action="store_true", help="let agents answer although part of an attachment can't reach them"
    )
    _encoding(parser)
    _limits(parser)


def _encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", type=_codec, help="of text files that are not Unicode, such as cp1252"
    )


def _codec(text: str) -> str | None:
    from subflows.core.files import checked_encoding

    try:
        return checked_encoding(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _driving(parser: argparse.ArgumentParser) -> None:
    """The flags of a command that sees one run through."""
    parser.add_argument(
        "--rerun", metavar="GLOB", action="append", default=[], help="run these finished jobs again; may be repeated"
    )
    parser.add_argument(
        "--override",
        metavar="GLOB=MODEL",
        action="append",
        type=_override,
        default=[],
        help="give MODEL to the agents whose paths fit GLOB; may be repeated",
    )
    parser.add_argument("--stream", action="store_true", help="show what agents write, as they write it")
    _hosts(parser)
    _json(parser)
    _session(parser)
    _store(parser)
    _cluster(parser)


def _override(text: str) -> tuple[str, dict[str, str]]:
    glob, _, model = (part.strip() for part in text.rpartition("="))
    if not glob or not model:
        raise argparse.ArgumentTypeError(f"{text!r} is not GLOB=MODEL, such as '*/label=anthropic/claude-haiku-5-5'")
    return glob, {"model": model}


def _stored(parser: argparse.ArgumentParser) -> None:
    """The flags of a command that works on the store, and runs nothing."""
    _place(parser)
    _json(parser)


def _place(parser: argparse.ArgumentParser) -> None:
    _project(parser)
    _store(parser)


def _project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", metavar="DIR", help="the folder that holds .subflows (default: this one)")


def _store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        metavar="F",
        help="a file, a postgresql:// URL, or none (default: $SUBFLOWS_STORE, else .subflows/runs.db)",
    )
    parser.add_argument("--owner", metavar="NAME", help="whose runs these are; each owner sees only their own")


def _cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cluster", metavar="URL", help="temporal://host:7233/queue, or none (default: $SUBFLOWS_CLUSTER, else none)"
    )


def _id(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", type=_run_id, help="such as workflow-3, or just 3")


def _run_id(text: str) -> str:
    found = re.fullmatch(r"(?:workflow-)?0*([0-9]+)", text.strip(), re.IGNORECASE)
    return f"workflow-{found[1]}" if found else text


def _reused_id(text: str) -> str:
    return "latest" if text.strip().lower() == "latest" else _run_id(text)


def _age(text: str) -> float:
    """In seconds. A number without a unit is refused, because a wrong guess would delete runs."""
    found = re.fullmatch(r"0|([0-9]{1,9}(?:\.[0-9]+)?) *(s|min|h|d|w)", text.strip(), re.IGNORECASE)
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not an age such as 30s, 10min, 12h, 7d, 2w or 0")
    return float(found[1]) * _SECONDS[found[2].lower()] if found[1] else 0


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def _limits(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits", "Each takes a number, or `none` for no limit.")
    for name, (number, help) in LIMITS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, metavar="N", type=_or_none(number), default=argparse.SUPPRESS, help=help)


def _or_none(number: Callable[[str], float | str]) -> Callable[[str], float | str | None]:
    def convert(text: str) -> float | str | None:
        try:
            return None if text.strip().lower() == "none" else number(text)
        except ValueError:
            wanted = {float: "a number", _count_or_auto: "a whole number, `auto`"}.get(number, "a whole number")
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted} or `none`") from None

    return convert

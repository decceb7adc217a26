"""`subflows schema`, `draw` and `convert`."""

from __future__ import annotations

import argparse
import json
from typing import Any

import yaml

from subflows.cli.display import terminal
from subflows.cli.stores import project
from subflows.core.errors import UsageError
from subflows.graphs import mermaid
from subflows.graphs.definition import json_schema
from subflows.workflows.loading import load_graph
from subflows.workflows.saved import locate


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if "\n" in text:
            style = "|"
        elif text.lower() in ("true", "false", "null") or text.lstrip("+-")[:1].isdigit():
            style = "'"  # PyYAML would leave bare a few spellings, such as tRUE, that are read back as something else
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def schema(args: argparse.Namespace) -> int:
    terminal.output_json(json_schema())
    return 0


def draw(args: argparse.Namespace) -> int:
    terminal.output(mermaid.draw(_definition(args)))
    return 0


def convert(args: argparse.Namespace) -> int:
    definition = _definition(args)
    if "visualflow" in definition:
        raise UsageError(f"{args.file} is a VisualFlow, which runs as it is and has no form as a graph. Use `run`.")
    if args.yaml:
        terminal.output(yaml.dump(definition, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120))
    else:
        terminal.output(json.dumps(definition, ensure_ascii=False, indent=2))
    return 0


def _definition(args: argparse.Namespace) -> dict[str, Any]:
    place = locate(args.file, project(args), args.encoding)
    return load_graph(place, encoding=args.encoding, _granted=False).definition

"""A child that compiles and evaluates the templates and expressions that a model wrote."""

from __future__ import annotations

import contextlib

from subflows_sandbox.child.walls import Walls
from subflows_sandbox.shared.channel import Channel, dumps
from subflows_sandbox.shared.graphs.evaluator import Evaluator
from subflows_sandbox.shared.graphs.scopes import BadCode

_EVALUATORS = {strict: Evaluator(strict) for strict in (False, True)}

# These import all that later ones will, errors included.
for _kind, _source in [
    ("template", "{{ 'a\\n' | wordwrap | pprint | urlencode | striptags }}{{ '{}'.format(1) }}{{ 1 / 0 }}"),
    ("template", "{{ 'a' 1 }}"),
    ("expression", "'a'.matches('a') && timestamp('2000-01-01T00:00:00Z') + duration('1s') > 1"),
    ("expression", "1 +"),
]:
    with contextlib.suppress(BadCode):
        _EVALUATORS[True].evaluate(_kind, _source, {}, {})


def serve(channel: Channel, walls: Walls) -> None:
    walls.lock()
    while True:
        operation, strict, longest, *arguments = channel.receive()
        evaluator = _EVALUATORS[strict]
        try:
            text = dumps(evaluator.names(*arguments) if operation == "names" else evaluator.evaluate(*arguments))
            if longest is not None and len(text) > longest:
                raise BadCode(f"its value is longer than {longest:,} characters (max_script_result).")
            channel.send("ok", text)
        except BadCode as error:
            channel.send("refused", str(error))

"""Ordinary Python runs with its ordinary meaning, in every shape that models send it in."""

import ast
import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

import subflows
from subflows.testing import FakeModel
from subflows_sandbox.child import language
from tests.sandbox.language_runs import Context, drive, run, sections, start

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    name: source
    for name, source in sections(Path(__file__).with_name("language_programs.txt").read_text("utf-8")).items()
    if sys.version_info >= (3, 12) or not name.startswith("3.12")
}


def in_cpython(source):
    module = ast.parse("async def main(ctx): pass")
    module.body[0].body = ast.parse(source).body
    scope = {"__name__": "builtins"}
    exec(compile(module, "<plain>", "exec"), scope)
    return drive(scope["main"](Context()))


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_returns_what_cpython_returns(name):
    assert repr(run(PROGRAMS[name])) == repr(in_cpython(PROGRAMS[name]))


WITHOUT_IMPORTS = """
import sys
from subflows_sandbox.child import language
from tests.sandbox.language_runs import start

class Closed:
    def find_spec(self, name, path, target=None):
        sys.exit(f"imported {name} after preload")

compiled = language.compile_script(sys.argv[1], 100)
language.preload(compiled)
sys.meta_path.insert(0, Closed())
start(compiled)
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("name", [name for name, source in PROGRAMS.items() if "import" in source or name == "codecs"])
def test_nothing_is_imported_after_preload(name):
    done = python(WITHOUT_IMPORTS, PROGRAMS[name])
    assert (done.returncode, done.stderr) == (0, "")


def test_a_plain_script_loads_no_slow_module():
    done = python(WITHOUT_IMPORTS + "print(*sys.modules)", "import json, re\nreturn json.dumps(re.split(',', 'a,b'))")
    assert "json" in done.stdout.split()
    assert not {"asyncio", "dataclasses", "inspect", "datetime", "subflows"} & set(done.stdout.split())


MAIN = "async def main(ctx, input):\n    return (await ctx.agent('a', input)).output\n"
SHAPES = {
    "main": MAIN,
    "bare": "return (await ctx.agent('a', input)).output",
    "ctx only": "async def main(ctx):\n    return (await ctx.agent('a', 'x')).output",
    "no parameters": "async def main():\n    return (await ctx.agent('a', input)).output\nasyncio.run(main())",
    "other parameter names": "async def main(c, text, n=1):\n    return (await c.agent('a', text)).output",
    "swapped parameters": MAIN.replace("ctx, input", "input, ctx"),
    "keyword parameters": MAIN.replace("ctx, input", "ctx, *, input"),
    "other name": "async def _ask(ctx): return 0\n" + MAIN.replace("main", "run").replace("    ", "    _ask\n    "),
    "sync": "def main(ctx, input):\n    return 're: ' + input",
    "sync that awaits": MAIN.removeprefix("async "),
    "sync that runs": MAIN.replace("main", "go") + "def main(ctx, input):\n    return asyncio.run(go(ctx, input))",
    "fence": f"```python\n{MAIN}```\n",
    "open fence": f"\n```\n{MAIN}",
    "fence in prose": f"Here's the script:\n\n```py\n{MAIN}```\nIt asks one agent.",
    "fence in a prompt": f'P = """\n```json\n{{}}\n```\n"""\n{MAIN}',
    "fence in a fenced prompt": f'```python\nP = """\n```\n{{}}\n```\n"""\n{MAIN}```',
    "indented": "\n# note\n\t" + MAIN.replace("\n", "\n\t"),
    "indented around flush text": '  P = """\nflush\n"""\n  ' + MAIN.replace("\n", "\n  "),
    "windows": "\ufeff" + MAIN.replace("\n", "\r\n"),
    "trial": MAIN
    + "if __name__ == '__main__':\n    import sys\n    ctx = Mock()\n    asyncio.run(main(ctx, sys.argv))",
    "guarded call": MAIN + "if __name__ == '__main__':\n    print(asyncio.run(main(ctx, input)))",
    "guarded body": "if __name__ == '__main__':\n    return 're: ' + input",
    "run": "import asyncio\n" + MAIN + "asyncio.run(main(ctx, input))",
    "run with made-up arguments": MAIN + "result = asyncio.run(main(None, {}))\nprint(result)",
    "old loop": MAIN + "asyncio.get_event_loop().run_until_complete(main(ctx, input))",
    "awaited": MAIN + "result = await main(ctx, input)\nprint(result)",
    "called": MAIN + "main(ctx, input)",
    "returned": MAIN + "return await main(ctx, input)",
    "returned without await": MAIN + "return main(ctx, input)",
    "future": '"""Doc."""\nfrom __future__ import annotations\n' + MAIN.replace("input):", "input: A.b) -> C:"),
    "unknown annotations": "x: Missing = 1\n" + MAIN.replace("ctx, input):", "ctx: Context, input: Dict[str]) -> Any:"),
    "subflows": "import subflows\nfrom subflows import Context\n" + MAIN.replace("ctx,", "ctx: subflows.Context,"),
    "type checking": "from typing import *\nif TYPE_CHECKING:\n    from pydantic import BaseModel\n" + MAIN,
    "optional import": "try:\n    import numpy\nexcept ImportError:\n    return 're: x'",
    "forgotten import": "return json.loads('\"re: x\"')",
    "global": "text = 're: '\ndef add():\n    global text\n    text += input\nadd()\nreturn text",
    "nonlocal": "text: str = 're: '\ndef add():\n    nonlocal text\n    text += input\nadd()\nreturn text",
    "invalid escape": "return 're: x' if '\\d' else ''",
    "long chains": "if 0: pass\n" + "elif 0: pass\n" * 300 + "return 're: x'" + " + ''" * 300 + ".strip()" * 100,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_script_runs(shape):
    assert run(SHAPES[shape], "x") == "re: x"


@pytest.mark.parametrize("call", ["main(ctx)", "await main(ctx)", "print(asyncio.run(main(ctx)))", ""])
def test_main_runs_once(call):
    assert run(f"calls = []\nasync def main(ctx):\n    calls.append(1)\n    return calls\n{call}") == [1]


def test_classes_keep_their_plain_names_and_text_annotations_are_understood():
    source = """
        from __future__ import annotations
        import typing
        from dataclasses import dataclass
        @dataclass
        class Row:
            limit: typing.ClassVar[int] = 3
            parent: Row | None = None
        return repr(Row())
    """
    assert run(source) == "Row(parent=None)"


def test_compiled_names_its_modules():
    compiled = language.compile_script("import json\ndef f():\n    from collections.abc import Set\nreturn re.I", None)
    assert compiled.modules == {"json", "collections", "re"}


@pytest.mark.parametrize(
    ("source", "line", "column", "message", "hint"),
    [
        ("", 1, 1, "empty", "async def main"),
        ("def a(): pass\ndef b(): pass", 1, 1, "no `main`", "async def main"),
        ("async def main(a, b, c): pass", 1, 1, "takes 3", "async def main"),
        ("x = 1\nyield x", 2, 1, "yield", "return"),
        ("x = ctx.await(h)", 1, 9, "SyntaxError", "ctx.wait"),
        ("```python\n  x = 1\n  y = 'é' + open('f')\n```", 3, 13, "'open'", "file tools"),
        ("Try this:\n```\n  x = 1\n  y = 'é' +\n```", 4, 12, "SyntaxError", "syntax"),
        ("\ufeffx = 1\r\nimport pathlib", 2, 1, "'pathlib'", "file tools"),
        ("from pydantic import BaseModel", 1, 1, "'pydantic'", "JSON Schema"),
        ("import time", 1, 1, "'time'", "asyncio.sleep"),
        ("import numpy", 1, 1, "'numpy'", "statistics"),
        ("from . import json", 1, 1, "'.'", "can import"),
        ("from typing import get_type_hints", 1, 20, "get_type_hints", "__annotations__"),
        ("return eval('1')", 1, 8, "'eval'", "json.loads"),
        ("  def f():\n      'é'; await g()\n  return 1", 2, 12, "outside async", "async def"),
        ("return f.__globals__", 1, 8, "__globals__", "public attributes"),
        ("x = 'a\0'", 1, 7, "character", "escape"),
        ("x = '\ud800'", 1, 6, "character", "escape"),
        ("x = " + "[" * 120 + "]" * 120, 1, 104, "max nesting 100", "Split"),
        ("x = " + "-" * 50_000 + "1", 1, 1, "too deeply", "Split"),
        ("x = 1" + "+1" * 50_000, 1, 1, "too deeply", "Split"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_refusal_says_where_and_what_to_do(source, line, column, message, hint):
    with pytest.raises(language.Refusal) as caught:
        language.compile_script(source, 100)
    refusal = caught.value
    assert (refusal.line, refusal.column) == (line, column)
    assert message in refusal.message
    assert hint in refusal.hint


def explained(source):
    compiled = language.compile_script(source, 100)
    try:
        start(compiled)
    except Exception as error:
        return language.explain(error, compiled)
    pytest.fail("the script did not raise")


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("ctx.agent('a', 'p').output", "await handle"),
        ("'x' + ctx.agent('a', 'p')", "await handle"),
        ("(await ctx.agent('a', 'p'))['k']", "result.output"),
        ("await [ctx.agent('a', 'p')]", "ctx.wait"),
        ("await 'text'", "Remove the `await`"),
        ("results = ctx.wait([])\nresults.close()\nresults[0]", "`await` is missing"),
        ("(await ctx.wait([])).output", "list of results"),
        ("ctx.gather([])", "ctx.wait"),
        ("ctx.read_file('a')", "file tools"),
        ("{'k': 1}.k", 'value["key"]'),
        ("input['k']", "result.ok"),
        ("input('Name?')", "not a function"),
        ("json.loads('prose')", "JSON Schema"),
        ("class A(BaseModel): pass", "JSON Schema"),
        ("x = true", "True"),
        ("os.listdir()", "file tools"),
        ("ctx.label = 1", "its own classes"),
        ("ctx._secret", "public attributes"),
        ("json.codecs", "public part"),
        ("1 / 0", "try/except"),
    ],
)
def test_run_time_error_has_a_hint(source, hint):
    assert hint in explained(source)[3]


def test_run_time_error_points_at_the_innermost_line_of_the_source_as_sent():
    source = (
        "```python\n    import json\n    def parse(text):\n        return 'é', json.loads(text)\n    parse('')\n```"
    )
    message, line, column, _ = explained(source)
    assert message.startswith("JSONDecodeError: Expecting value")
    assert (line, column) == (4, 21)


def test_an_exception_that_cannot_be_printed_is_still_explained():
    assert explained("class Odd(Exception):\n    def __str__(self): raise Odd\nraise Odd")[:2] == ("Odd", 3)


CASES = ROOT / "tests/cases/scripts"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["results"])
def test_case_runs_on_the_real_context(name):
    def reply(request):
        if request.name.startswith("fail"):
            raise RuntimeError("no")
        structured = {"n": len(request.prompt), "words": request.prompt.split()}
        return structured if request.name.startswith("json") else f"re: {request.prompt}"

    compiled = language.compile_script((CASES / f"{name}.txt").read_text(), 100)
    workflow = language.entry(compiled, {"print": print}, {"asyncio": asyncio})
    assert subflows.run_sync(workflow, EXPECTED["input"], model=FakeModel(reply)) == EXPECTED["results"][name]

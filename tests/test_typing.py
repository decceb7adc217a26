import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import subflows

PROGRAM = """
from typing import Any, Literal, assert_type
import polars
import pydantic
import subflows
from subflows import Handle, Result

class Finding(pydantic.BaseModel):
    text: str

async def child(ctx: subflows.Context, n: int) -> float:
    return n / 2

async def label(ctx: subflows.Context, row: dict[str, str]) -> str:
    return row["text"]

async def count() -> int:
    return 1

async def flow(ctx: subflows.Context) -> bytes:
    assert_type(ctx.agent("a", "p"), Handle[str])
    assert_type(ctx.agent("a", "p", list[Finding], system="s"), Handle[list[Finding]])
    assert_type(ctx.agent("a", "p", {"type": "string"}), Handle[Any])
    assert_type(ctx.agent("a", "p", Literal["y", "n"]), Handle[Literal["y", "n"]])
    assert_type(ctx.workflow("w", child, 1), Handle[float])
    assert_type(ctx.step("s", count), Handle[int])
    handle = ctx.agent("a", "p", Finding)
    assert_type((await handle).unwrap(), Finding)
    assert_type(await ctx.wait([handle]), list[Result[Finding]])
    assert_type(await ctx.wait([handle], "first"), tuple[Result[Finding] | None, list[Handle[Finding]]])
    async for result in ctx.as_completed([handle]):
        result.output.text  # type: ignore # mypy only
        if result.ok:
            print(result.output.text)
            result.output.other  # type: ignore
        if result.status == "completed":
            assert_type(result.output, Finding)
        else:
            assert_type(result.error, str)
    assert_type([r.output for r in await ctx.wait([handle]) if r.ok], list[Finding])  # mypy only
    async for number, halved in ctx.map("m", child, [1], key=lambda n: n + 1, max_failures=0.1):
        assert_type(number, int)
        assert_type(halved, Result[float])
    async for row, _ in ctx.map("m", label, polars.DataFrame(), key="id"):
        assert_type(row, dict[str, Any])
    assert_type(await ctx.map("m", label, polars.DataFrame()).to_frame(), polars.DataFrame)
    await ctx.map("m", child, range(3)).to_frame()
    ctx.map("m", child, ["one"])  # type: ignore
    ctx.workflow("w", flow)
    ctx.step("s", round, 1.5)
    ctx.workflow("w", child, "one")  # type: ignore
    ctx.workflow("w", child)  # type: ignore
    ctx.step("s", count, 1)  # type: ignore
    ctx.step("s", half, "one")  # type: ignore
    return b""

def half(n: int) -> float:
    return n / 2

async def with_deps(ctx: subflows.Context[Finding], text: str) -> None:
    assert_type(ctx.deps, Finding)
    ctx.workflow("w", with_deps, "text")
    ctx.workflow("w", child, 1)

assert_type(subflows.run_sync(flow, model="local"), bytes)
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_a_type_checker_sees_the_schemas_type_every_public_name_and_wrong_inputs(checker, tmp_path):
    names = "".join(f"repr(subflows.{name})\n" for name in subflows.__all__)
    program = PROGRAM if checker == "mypy" else re.sub(".*# mypy only\n", "", PROGRAM)
    (tmp_path / "program.py").write_text(program + names)
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (tmp_path / "readme.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    (tmp_path / "pyrightconfig.json").write_text('{"reportUnnecessaryTypeIgnoreComment": "error"}')
    options = {
        "mypy": ["--strict", "--follow-imports=silent"],
        "pyright": ["--project", str(tmp_path), "--pythonpath", sys.executable],
    }
    command = [sys.executable, "-m", checker, *options[checker], tmp_path / "program.py", tmp_path / "readme.py"]
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it asks PyPI for a newer version
    checked = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert checked.returncode == 0, checked.stdout

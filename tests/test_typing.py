import subprocess
import sys

import subflows

PROGRAM = """
from typing import Any, Literal, assert_type
import pydantic
import subflows
from subflows import Handle, Result

class Finding(pydantic.BaseModel):
    text: str

async def child(ctx: subflows.Context, n: int) -> float:
    return n / 2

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
        assert_type(result.output, Finding | None)
    return b""

assert_type(subflows.run_sync(flow, model="local"), bytes)
"""


def test_a_type_checker_sees_the_schemas_type_and_every_public_name(tmp_path):
    names = "".join(f"subflows.{name}\n" for name in subflows.__all__)
    (tmp_path / "program.py").write_text(PROGRAM + names)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(tmp_path / "program.py")]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

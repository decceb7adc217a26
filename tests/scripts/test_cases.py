import json
from pathlib import Path

import pytest

import subflows
from tests.stage import Stage, echo

pytestmark = pytest.mark.anyio

CASES = Path(__file__).parents[1] / "cases" / "scripts"
EXPECTED = json.loads((CASES / "expected.json").read_text())


def answer(request):
    if request.name.startswith("json"):
        return {"n": len(request.prompt), "words": request.prompt.split()}
    return echo(request)


@pytest.mark.parametrize("case", sorted(path.stem for path in CASES.glob("*.txt")))
async def test_ordinary_python_gives_what_it_gives_without_a_sandbox(case):
    script = subflows.Script((CASES / f"{case}.txt").read_text())
    assert await subflows.run(script, EXPECTED["input"], model=Stage(answer)) == EXPECTED["results"][case]

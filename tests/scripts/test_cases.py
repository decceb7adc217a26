import json
from pathlib import Path

import pytest

import subflows
from tests.sandbox.language_runs import sections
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


EVERYDAY = sections(Path(__file__).with_name("everyday_scripts.txt").read_text("utf-8"))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # their plain twins import it
@pytest.mark.parametrize("title", EVERYDAY)
@pytest.mark.filterwarnings("ignore:'asyncio.iscoroutinefunction' is deprecated")  # models still write it
async def test_an_everyday_script_does_what_cpython_does_over_the_real_ctx(title, anyio_backend):
    scope = {"__name__": __name__}
    exec(EVERYDAY[title], scope)
    outcomes = []
    for workflow in (scope["main"], subflows.Script(EVERYDAY[title])):
        model = Stage(answer)
        result = await subflows.run(workflow, EXPECTED["input"], model=model)
        outcomes.append((json.dumps(result), sorted((request.path, request.prompt) for request in model.requests)))
    assert outcomes[1] == outcomes[0]

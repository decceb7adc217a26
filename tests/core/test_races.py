import random

import pytest

import subflows
from subflows.core.waiting import races
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

ROOMY = subflows.Limits(max_script_jobs=None)

# Each turn changes the list as some loop might. All have settled, so the first in the list must win.
CHANGING = """
async def main(ctx, moves):
    everyone = [ctx.agent(f"j{n}", "x") for n in range(40)]
    await ctx.wait(everyone)
    left = list(everyone)
    for move, n in moves:
        if move == "append":
            left.append(everyone[n])
        elif move == "swap":
            left[-1], left[n % len(left)] = left[n % len(left)], left[-1]
        elif move == "drop":
            left.pop()
        given = list(left)
        winner, rest = await ctx.wait(left, "first")
        assert left == given
        assert winner.name == given[0].name
        assert rest == [handle for handle in given if handle is not given[0]]
        left = rest if len(rest) > 2 else list(everyone)
    return "done"
"""

LOOP = """
async def main(ctx):
    left, names = [ctx.agent(f"j{n}", "x") for n in range(200)], []
    while left:
        winner, left = await ctx.wait(left, "first")
        names.append(winner.name)
        if len(names) <= 50:
            left.append(ctx.agent(f"more{len(names)}", "x"))
    return names
"""


@pytest.fixture(params=["function", "script"])
def load(request):
    def as_function(source):
        exec(source, names := {})
        return names["main"]

    return as_function if request.param == "function" else subflows.Script


async def test_a_list_that_changes_between_races_is_taken_as_it_is(load):
    chance = random.Random(0)
    moves = [(chance.choice(["same", "same", "append", "swap", "drop"]), chance.randrange(40)) for _ in range(300)]
    assert await subflows.run(load(CHANGING), moves, model=FakeModel(), limits=ROOMY) == "done"


async def test_a_loop_looks_at_each_job_twice_however_many_there_are(load, monkeypatch):
    looks, hash = [], races._hash
    monkeypatch.setattr(races, "_hash", lambda job: looks.append(job) or hash(job))
    names = await subflows.run(load(LOOP), model=FakeModel(), limits=ROOMY)
    assert len(names) == len(set(names)) == 250
    assert len(looks) <= 2 * 250 + races._SMALLEST_KEPT**2

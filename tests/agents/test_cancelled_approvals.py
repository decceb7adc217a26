import pytest

import subflows
from subflows.testing import FakeModel, call
from tests.stage import cancel_job, statuses

pytestmark = pytest.mark.anyio


def remove(path: str) -> str:
    """Remove a file."""
    raise AssertionError("nobody allowed it")


async def consult(ctx):
    """Ask the owner."""
    return (await ctx.ask("sure", "Are you sure?")).unwrap()


@pytest.mark.parametrize("other", [call("remove", path="b"), call("ask_user", question="Why?"), call("consult")])
async def test_cancelling_one_approval_withdraws_the_other_questions_of_its_turn(other):
    async def main(ctx):
        return (await ctx.agent("cleaner", "Clean up.", tools=["remove", "ask_user", "consult"])).error

    tools = [subflows.tool(remove, approval=True), subflows.ask_user, subflows.as_tool(consult)]
    async with subflows.Session(FakeModel(lambda request: [call("remove", path="a"), other]), tools=tools) as session:
        record = await session.wait(await session.start(main), until="paused")
        assert len(record.questions) == 2
        cancel_job(session, record.id, "cleaner/approve-1")
        await session.wait(record.id)
    assert record.result == "cancelled because 'cleaner/approve-1' was cancelled from the inspector"
    assert (set(statuses(record).values()), len(record.questions)) == ({"cancelled"}, 0)

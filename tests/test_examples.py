from pathlib import Path

import anyio
import pytest

import subflows
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parent.parent / "examples"


async def test_the_race_passes_over_a_failure_and_cancels_the_loser():
    async def reply(request):
        if request.name == "likeliest":
            raise RuntimeError
        if request.name == "simplest":
            await anyio.sleep_forever()
        return {"cause": "PATH", "check": "env"}

    async with subflows.Session(FakeModel(reply)) as session:
        assert (await session.run(subflows.load(EXAMPLES / "race.py"), "Why?")).cause == "PATH"
    assert [job.status for job in session.workflows["workflow-1"].jobs.values()] == ["failed", "cancelled", "completed"]


async def test_the_review_loop_revises_in_one_conversation_until_it_is_ready():
    def reply(request):
        if request.output_schema:
            return {"advice": "Shorter.", "ready": request.name == "review-2"}
        return f"{request.name} after {len(request.messages)} messages"

    result = await subflows.run(subflows.load(EXAMPLES / "review.py"), "Say sorry.", model=FakeModel(reply))
    assert result == "draft-2 after 3 messages"


@pytest.mark.fake_clock
async def test_the_background_host_cancels_what_is_left(capsys):
    async def reply(request):
        await anyio.sleep(100 if "Safari" in request.prompt else 1)
        return "Sorry."

    await subflows.load(f"{EXAMPLES / 'background.py'}:serve")(FakeModel(reply), patience=5)
    printed = capsys.readouterr().out
    assert printed.count("Result: Sorry.") == 2
    assert printed.endswith("workflow-1 completed\nworkflow-2 cancelled\nworkflow-3 completed\n")


async def test_extract_asks_the_strong_model_only_when_the_cheap_one_is_unsure():
    def reply(request):
        return {"product": "fan", "wish": "advice", "sure": request.model is not None or "hums" in request.prompt}

    fake, extract = FakeModel(reply), subflows.load(EXAMPLES / "extract.py")
    for message in ("It hums.", "Hm."):
        assert (await subflows.run(extract, {"message": message}, model=fake)).sure
    assert [(request.name, request.prompt) for request in fake.requests[1:]] == [("cheap", "Hm."), ("strong", "Hm.")]


def test_each_example_fits_on_a_screen():
    lengths = {path.name: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert max(lengths.values()) < 60, lengths

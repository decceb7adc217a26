import csv
import io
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


def sort_ticket(request):
    return {"product": "=1+1", "wish": "advice", "sure": request.model is not None or "warranty" not in request.prompt}


async def test_extract_asks_the_strong_model_when_unsure_and_pays_only_for_a_new_row(tmp_path):
    header, rows = (EXAMPLES / "tickets.csv").read_text("utf-8").split("\n", 1)
    fake, file, extract = FakeModel(sort_ticket), tmp_path / "tickets.csv", subflows.load(EXAMPLES / "extract.py")
    async with subflows.Session(fake, store=tmp_path / "runs.db") as session:
        for added in ("", "1,,The fan hums.\n2,,\n"):
            file.write_text(f"{header}\n{added}{rows}", "utf-8")
            table = list(csv.DictReader(io.StringIO(await session.run(extract, str(file), reuse="latest"))))
    assert [request.prompt[:10] for request in fake.requests if request.model] == ["It stopped"]
    assert [request.prompt for request in fake.requests[6:]] == ["The fan hums."]
    assert [row["id"] for row in table] == ["1", "2", "1041", "1042", "1043", "1044", "1045"]
    assert (table[0]["product"], table[5]["sure"]) == ("'=1+1", "True")
    assert "has no message" in table[1]["error"]


async def test_extract_reads_a_csv_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "saved.csv").write_text("Tickets;\n\nID; Message\n-7;Crème, again\n;\n", "utf-16", newline="\r\n")
    extract = subflows.load(EXAMPLES / "extract.py")
    table = await subflows.run(extract, str(tmp_path / "saved.csv"), model=FakeModel(sort_ticket))
    assert table.splitlines()[1:] == ['-7,"Crème, again",\'=1+1,advice,True,']


def test_extract_refuses_a_quote_that_would_swallow_the_rows_after_it():
    with pytest.raises(csv.Error):
        subflows.load(f"{EXAMPLES / 'extract.py'}:parse")(b'id,message\n1,"It hums.\n2,It leaks.\n')


def test_each_example_fits_on_a_screen():
    lengths = {path.name: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert max(lengths.values()) < 60, lengths

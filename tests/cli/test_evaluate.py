import json

import pytest

from tests.models.servers import Fail, OpenAI, Say

FLOW = """
async def main(ctx, row):
    assert "topic" not in row
    return {"topic": (await ctx.agent("label", row["text"])).unwrap(), "note": ""}
"""
TRY = "--try small --try large --expected topic --at-least 0.6"


@pytest.fixture
def server(tmp_path):
    """`small` knows only billing, and `large` both topics. Neither answers while the server `is_down`."""
    rows = [f"{topic} {n},{topic.upper()} " for n in range(20) for topic in ("billing", "delivery")]
    (tmp_path / "rows.csv").write_text("\n".join(["Text,Topic", "unlabelled,", *rows]))
    (tmp_path / "flow.py").write_text(FLOW)

    def answer(request):
        is_large = request.body["model"] == "large"
        if is_large and server.is_down:
            return Fail(503, "Down.")
        return Say(request.body["messages"][-1]["content"].split()[0] if is_large else "billing")

    with OpenAI(answer) as server:
        server.is_down = False
        yield server


def test_it_tries_each_model_on_the_labelled_rows_and_says_how_to_apply_the_best(cli, server):
    done = cli(f"evaluate flow.py rows.csv {TRY} --model large --price 1,1 --base-url {server.url}")
    assert done.returncode == 0, done.stderr
    assert "Leaving out the 1 with nothing under 'topic'" in done.stderr
    assert "These cases can't settle small" in done.stdout
    assert "of all 41" in done.stdout
    assert done.stdout.endswith(f"--model large --base-url {server.url} --price 1,1 --out OUT --override '*=large'\n")
    result = json.loads(cli("show 1 --json").stdout)["result"]
    assert (result["best"], result["variants"]["small"]["score"]) == ("large", 0.5)
    assert "Best: large" in cli("show 1").stdout
    assert "delivery 0" in cli("show 1", result["variants"]["small"]["wrong"][0] + "/case/label").stdout


def test_it_says_how_to_resume_after_an_outage(cli, server):
    server.is_down = True
    stopped = cli(f"evaluate flow.py rows.csv {TRY} --max-retries 0 --base-url {server.url}")
    assert (stopped.returncode, "its model was unavailable" in stopped.stdout) == (1, True)
    server.is_down = False
    done = cli(stopped.stderr.partition("those with: ")[2].splitlines()[0])
    assert (done.returncode, "Best: large" in done.stdout) == (0, True), done.stderr
    assert sum(request.body["model"] == "small" for request in server.requests) == 40


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--try a", "no other to agree with"), ("--try a --expected label", "Give --expected one of: 'Text', 'Topic'")],
)
def test_wrong_use_is_refused_before_any_request(cli, server, flags, message):
    refused = cli(f"evaluate flow.py rows.csv {flags} --base-url {server.url}")
    assert (refused.returncode, message in refused.stderr, server.requests) == (2, True, [])

"""Going on from a run that a program started, with a model that its name alone does not describe."""

import sqlite3
from contextlib import closing

import pytest

import subflows
from subflows import LiteLLM, OpenAICompatible, Script
from subflows.testing import FakeModel
from tests.models.clients import KEY
from tests.models.servers import Fail, OpenAI, Say

TWO = "(await ctx.agent('a', 'x')).unwrap()\nreturn (await ctx.agent('b', 'y')).unwrap()"
NAME = "hosted_vllm/big"


@pytest.fixture
def server(monkeypatch):
    """It answers job a, refuses job b once, and is where litellm sends `NAME` by default."""
    with OpenAI(Say("A."), Fail(400, "Not now."), Say("B.")) as server:
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.url)
        yield server


def fail_half_way(model):
    with pytest.raises(subflows.SubflowsError):
        subflows.run_sync(Script(TWO), model=model, store="runs.db")


def stored_text():
    with closing(sqlite3.connect("runs.db")) as db:
        return "\n".join(db.iterdump())


@pytest.mark.parametrize("line", ["resume 1", f"resume 1 --model {NAME}", "run two.script --reuse 1"])
def test_a_model_is_made_again_with_its_options_and_no_job_is_paid_twice(cli, tmp_path, server, line):
    (tmp_path / "two.script").write_text(TWO)
    options = {"temperature": 0.2, "extra_body": {"top_k": 3}, "stop": ["https://"], "max_tokens": 50}
    fail_half_way(LiteLLM(NAME, api_key=KEY, extra_headers={"x-team": KEY}, price=(1e-6, 2e-6), **options))
    assert cli(line, "--store", "runs.db").stdout == "B.\n"
    _, refused, again = (each.body for each in server.requests)
    assert again == refused
    assert (again["temperature"], again["top_k"], again["max_tokens"]) == (0.2, 3, 50)
    assert KEY not in stored_text()


def test_options_go_with_an_address_that_is_given_again(cli, server):
    fail_half_way(OpenAICompatible("big", base_url=server.url, api_key=KEY, temperature=0.2))
    assert server.url not in stored_text()
    assert cli("resume 1 --store runs.db --base-url", server.url).stdout == "B.\n"
    assert [each.body["temperature"] for each in server.requests] == [0.2] * 3


def test_a_model_that_cannot_be_made_again_is_refused_with_the_reason(cli, server):
    fail_half_way(LiteLLM(NAME, extra_body={"api_key": KEY}))
    refused = cli("resume 1 --store runs.db")
    assert (refused.returncode, "'extra_body' may hold a key" in refused.stderr) == (2, True)
    assert (len(server.requests), KEY in stored_text()) == (2, False)


def test_a_model_of_the_users_own_class_is_not_taken_for_the_provider_of_its_name(cli, server):
    class Mine:
        name = NAME
        complete = FakeModel(lambda request: 1 / 0).complete

    fail_half_way(Mine())
    refused = cli("resume 1 --store runs.db")
    assert (refused.returncode, "its class Mine is not one of ours" in refused.stderr) == (2, True)
    assert server.requests == []


def test_a_fallback_is_made_again_with_its_options(cli, monkeypatch):
    answers = Say("A."), *[Fail(404, "No such model.")] * 3, Say("B.")
    with OpenAI(*answers) as server:
        monkeypatch.setenv("HOSTED_VLLM_API_BASE", server.url)
        fail_half_way(LiteLLM(NAME, fallbacks=[LiteLLM("hosted_vllm/small", temperature=0.7)]))
        assert cli("resume 1 --store runs.db").stdout == "B.\n"
    assert (server.requests[-1].body["model"], server.requests[-1].body["temperature"]) == ("small", 0.7)


@pytest.mark.parametrize("line", ["resume 1", "run two.script --reuse 1"])
def test_an_override_holds_for_whatever_goes_on_from_its_run(cli, tmp_path, server, line):
    (tmp_path / "two.script").write_text(TWO)
    assert cli(f"run two.script --model {NAME} --override b=hosted_vllm/small").returncode == 1
    assert cli(line).stdout == "B.\n"
    assert [each.body["model"] for each in server.requests] == ["big", "small", "small"]


def test_an_override_that_fits_nothing_is_said_once(cli, tmp_path, server):
    (tmp_path / "one.script").write_text("return (await ctx.agent('a', 'x')).ok")
    assert cli(f"run one.script --model {NAME} --override c=hosted_vllm/small").stderr.count("fitted no agent") == 1
    assert "is not GLOB=MODEL" in cli("run one.script --override small").stderr

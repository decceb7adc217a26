"""`subflows check` with no file."""

import json
import re

import pytest

import subflows
from benchmarks.billing_server import CLAUDE, GPT, BillingServer
from subflows.cli import trials
from subflows.cli.commands import check_model
from subflows.core.errors import SetupError
from tests.cli.command import COMMAND, on_terminal
from tests.models.clients import HOSTED, KEY, model_on
from tests.models.servers import Direct, Fail, Messages, Ollama, Say, Silence

ADA = {"name": "Ada", "age": 36}


def working(**instead):
    """Answers each trial well, but for those that are named."""

    def answer(received):
        body = json.dumps(received.body)
        code = re.search(r'"(\d{6})"', body)
        answers = {
            "pong": Say("Pong."),
            "Ada": Say(calls=[("emit_result", ADA)]) if "emit_result" in body else Say(json.dumps(ADA)),
            "door_code": Say(f"It is {code[1]}.") if code else Say(calls=[("door_code", {})]),
            "mill": Say("a"),
            "Count": Say("1\n2\n", cut="stall"),
        }
        return next(instead.get(word, good) for word, good in answers.items() if word in body)

    return answer


@pytest.fixture
def check(cli, monkeypatch):
    def run(model, flags="--yes --json"):
        monkeypatch.setattr(check_model, "model_of", lambda args: model)
        done = cli(f"check --model any {flags}")
        assert KEY not in done.stdout + done.stderr
        return done

    return run


def statuses(done):
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0)
    return {each["name"]: each["status"] for each in report["checks"]}


ALL_HELD = {"text": "held", "schema": "held", "tool turn": "held", "cache": "not applicable", "cancel": "held"}


@pytest.mark.parametrize("provider", [*HOSTED, Ollama])
def test_a_working_model_holds_in_every_format(check, provider):
    options = {"model_info": {"supports_function_calling": True}} if provider is Ollama else {}
    with provider(working()) as server:
        done = check(model_on(server, prompt_cache=False, **options))
    assert (done.returncode, statuses(done)) == (0, ALL_HELD), done.stdout
    assert len(server.requests) == 5


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("text", {"pong": Say("Hello.")}),
        ("text", {"pong": Say("pong", usage=None)}),
        ("schema", {"Ada": Say("Ada, 36")}),
        ("schema", {"Ada": Say(json.dumps(ADA | {"age": 63}))}),
        ("schema", {"Ada": Fail(400)}),
        ("tool turn", {"door_code": Say("It is 1234.")}),
        ("tool turn", {"door_code": Say(calls=[("door_code", {})])}),
        ("cancel", {"Count": Say("1\n2\n")}),
        ("cancel", {"Count": Fail(400)}),
    ],
)
def test_each_trial_can_fail_alone(check, monkeypatch, name, instead):
    if name == "cancel":
        monkeypatch.setattr(trials, "CANCEL_AFTER", 60)
    with Direct(working(**instead)) as server:
        done = check(model_on(server))
    assert (done.returncode, statuses(done)) == (1, ALL_HELD | {name: "failed"}), done.stdout


@pytest.mark.parametrize(("kind", "name"), [(subflows.Anthropic, CLAUDE), (subflows.OpenAI, GPT)])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_cache_holds_if_it_is_written_and_then_read(check, monkeypatch, kind, name, forgets):
    monkeypatch.setattr(trials, "CANCEL_AFTER", 60)
    with BillingServer(tool_turns=1) as server:
        if forgets:
            server.before_end = lambda body: server._entries.clear()
        done = check(kind(name, base_url=server.url, api_key=KEY))
    assert statuses(done)["cache"] == ("failed" if forgets else "held"), done.stdout
    usage = json.loads(done.stdout)["usage"]
    assert (usage["cache_write_tokens"], usage["cache_read_tokens"]) == (server.written, server.read)
    assert 0 < usage["cost"] == pytest.approx(server.bill)


def test_a_key_that_stops_working_ends_it(check):
    with Direct(working(Ada=Fail(401))) as server:
        done = check(model_on(server))
    assert (statuses(done)["tool turn"], len(server.requests)) == ("not tried", 2)


def test_a_provider_that_ignores_the_marks_fails_the_cache(check):
    with Messages(working()) as server:
        assert statuses(check(model_on(server))) == ALL_HELD | {"cache": "failed"}


@pytest.mark.parametrize("status", [400, 401, 404])
@pytest.mark.parametrize("provider", [Direct, Messages])
def test_a_bad_key_or_name_stops_it_at_the_first_request(check, provider, status):
    with provider(Fail(status, f"neither {KEY} nor that model is known")) as server:
        done = check(model_on(server))
    assert (done.returncode, len(server.requests)) == (1, 1)
    assert statuses(done) == dict.fromkeys(ALL_HELD, "not tried") | {"text": "failed"}


def test_a_server_that_never_answers_is_given_up(check, monkeypatch):
    monkeypatch.setattr(trials, "SECONDS", 0.05)
    with Direct(Silence()) as server:
        assert statuses(check(model_on(server)))["text"] == "failed"


def test_a_run_that_is_cut_short_still_reports(check):
    with Direct(Silence()) as server:
        done = check(model_on(server), "--yes --json --timeout 0.05")
    assert (done.returncode, set(statuses(done).values())) == (1, {"not tried"})


def test_a_missing_key_is_wrong_use(check):
    class Keyless:
        async def complete(self, request):
            raise SetupError("it needs an API key")

    done = check(Keyless())
    assert (done.returncode, done.stdout, "needs an API key" in done.stderr) == (2, "", True)


def test_what_the_budget_cant_pay_for_is_not_tried_and_is_no_success(check):
    with Direct(working()) as server:
        done = check(model_on(server, price=(0.001, 0.001)))
    assert (done.returncode, statuses(done)["tool turn"]) == (1, "not tried")
    assert "at most $0.10." in done.stderr
    assert 0 < sum(map(sum, server.bills)) * 0.001 <= 0.1


def test_it_prints_its_plan_and_its_bill_and_stores_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SUBFLOWS_STORE", str(tmp_path / "runs.db"))
    with Direct(working()) as server:
        unpriced = cli(f"check --model served --base-url {server.url} -y")
        priced = cli(f"check --model served --base-url {server.url} -y --price 10,20")
    assert "at most 40,000 tokens" in unpriced.stderr
    assert unpriced.stdout.splitlines()[-1] == "60 tokens | cost unknown (see --price)"
    assert priced.stdout.splitlines()[-1] == "60 tokens | $0.0008"
    assert list(tmp_path.iterdir()) == []


def test_wrong_use_sends_nothing(cli, monkeypatch):
    with Direct(working()) as server:
        model = f"--model served --base-url {server.url}"
        for flags, fix in [
            (model, "Add --yes"),
            ("--yes", "Give a FILE, or a --model"),
            (f"{model} --yes --batch", "--batch is for"),
        ]:
            done = cli(f"check {flags}")
            assert (done.returncode, done.stdout, fix in done.stderr) == (2, "", True), done.stderr
    assert not server.requests


@pytest.mark.parametrize(("typed", "status", "requests"), [("\n", 1, 0), ("y\n", 0, 5)])
def test_it_asks_first(tmp_path, typed, status, requests):
    with Direct(working()) as server:
        command = [*COMMAND, "check", "--model", "served", "--base-url", server.url, "--price", "1,5"]
        with on_terminal(tmp_path, command) as (child, until, type):
            assert "at most $0.10." in until("[y/N]")
            assert not server.requests
            type(typed)
            assert (child.wait(60), len(server.requests)) == (status, requests)

import csv
import json
import re
import signal
from pathlib import Path

import pytest

from subflows.testing import FakeModel
from tests.cli.command import subflows, write

LABEL = """
async def main(ctx, row):
    return {"label": (await ctx.agent("label", row["message"])).unwrap()}
"""
GRAPH = {
    "nodes": [
        {"id": "start", "type": "start"},
        {"id": "label", "type": "agent", "config": {"prompt": "{{ input.message }}"}},
        {"id": "end", "type": "end"},
    ],
    "edges": [{"from": "start", "to": "label"}, {"from": "label", "to": "end"}],
}
MAP = "map flow.py t.csv --out o.csv --model m"


@pytest.fixture(autouse=True)
def paid(cli, monkeypatch):
    """The prompts that were sent. One that starts with `flaky` fails the first time."""
    prompts = []

    def reply(request):
        prompts.append(request.prompt)
        if request.prompt.startswith("flaky") and prompts.count(request.prompt) == 1:
            raise RuntimeError("overloaded")
        return request.prompt.upper()

    def by_name(name):
        model = FakeModel(reply)
        model.name = name
        return model

    monkeypatch.setattr("subflows.models.client.names.by_name", by_name)
    Path("flow.py").write_text(LABEL)
    return prompts


def table(*messages):
    Path("t.csv").write_text("ID, Message\n" + "".join(f"{n:03},{each}\n" for n, each in enumerate(messages)))


def column(name):
    with open("o.csv", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def hint(done):
    return re.search(r": (subflows resume .*)", done.stderr)[1]


def test_a_failed_row_keeps_its_place_and_the_printed_command_retries_only_it(cli, paid):
    table("a", "flaky", "a")
    done = cli(MAP, "--key", "id")
    assert (done.returncode, done.stdout) == (1, "Wrote 3 rows to o.csv. 1 failed.\n")
    assert (column("ID"), column("label")) == (["000", "001", "002"], ["A", "", "A"])
    assert ["overloaded" in error for error in column("error")] == [False, True, False]
    assert hint(cli("resume 1")) == "subflows resume workflow-1 flow.py"
    assert cli(hint(done)).returncode == 0
    assert (column("label"), column("error"), paid[3:]) == (["A", "FLAKY", "A"], [""] * 3, ["flaky"])


def test_a_trial_says_what_the_table_costs_and_its_rows_are_paid_for_once(cli, paid):
    Path("flow.py").write_text(LABEL.replace("    return", '    (await ctx.step("s", len, "")).unwrap()\n    return'))
    table(*"abcdef")
    trial = json.loads(cli(MAP, "--limit", "2", "--json").stdout)
    assert column("label") == ["A", "B"]
    assert trial["result"]["table_cost"] == pytest.approx(3 * trial["usage"]["cost"])
    assert "the whole table costs about $0.0000" in cli(MAP, "--limit", "1", "--model", "other").stdout
    assert cli(MAP).returncode == 0
    assert (column("label"), sorted(paid[3:])) == (list("ABCDEF"), list("cdef"))
    cli(MAP)
    assert len(paid) == 13


def test_the_latest_map_is_that_of_the_same_file(cli, paid):
    table("a", "b")
    cli(MAP)
    Path("other.py").write_text(LABEL)
    assert "no earlier run of other.py" in cli("map other.py t.csv --out p.csv --model n --reuse latest").stderr
    table("a", "b", "new")
    assert "Reusing workflow-1" in cli("map flow.py t.csv --out o.csv --reuse latest").stderr
    assert (column("label"), paid[4:]) == (["A", "B", "NEW"], ["new"])


@pytest.mark.parametrize("limit", ["--max-jobs 2", "--max-failures 0 --max-concurrency 1"])
def test_a_stopped_map_marks_the_rows_that_it_did_not_reach(cli, paid, limit):
    table("a", "flaky", *range(140))
    done = cli(f"{MAP} {limit}")
    assert (done.returncode, len(column("ID")), column("label")[0]) == (1, 142, "A")
    assert column("error")[-1].startswith("not run")
    assert cli(hint(done), "--max-jobs", "none").returncode == 0
    assert (set(column("error")), len(paid)) == ({""}, 143)


def test_results_are_not_replaced_by_nothing_but_errors(cli):
    table("a")
    cli(MAP)
    table("flaky")
    assert (cli(MAP).returncode, column("label")) == (1, ["A"])


def test_a_killed_map_has_written_nothing_and_is_resumed_from_another_folder(cli, paid, tmp_path, monkeypatch):
    source = """
        import os
        FAKE.name = "m"
        subflows.models.client.names.by_name = lambda name: FAKE
        async def main(ctx, row):
            answer = (await ctx.agent("label", row["message"])).unwrap()
            if row["message"] == "b" and not os.path.exists("../t.csv"):
                os.kill(os.getpid(), 9)
            return answer
        """
    write(tmp_path, source)
    table("a", "b")
    assert subflows(tmp_path, *MAP.split()).returncode == -signal.SIGKILL
    assert not Path("o.csv").exists()
    Path("inner").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("inner")
        assert cli("resume 1 ../flow.py --project .. --model m").returncode == 0
    assert (column("output")[1], "b" in paid) == ("re: b", False)


@pytest.mark.parametrize("kind", ["script", "graph", "saved", "typed"])
def test_every_kind_of_workflow_finds_its_column(cli, paid, kind):
    typed = "import pydantic\nclass Row(pydantic.BaseModel):\n    id: int\n    message: str\n"
    typed += LABEL.replace("row)", "row: Row)").replace('["message"]', ".message")
    Path(".subflows/workflows").mkdir(parents=True)
    file, source, name = {
        "script": ("label.py", LABEL, "label.py --sandbox"),
        "graph": ("label.json", json.dumps(GRAPH), "label.json"),
        "saved": (".subflows/workflows/label.script", LABEL, "label"),
        "typed": ("label.py", typed, "label.py"),
    }[kind]
    Path(file).write_text(source)
    table("a", "flaky")
    done = cli(f"map {name} t.csv --out o.csv --model m --key message")
    assert (done.returncode, sorted(paid)) == (1, ["a", "flaky"]), done.stderr
    assert cli(hint(done) if kind == "typed" else "resume 1").returncode == 0
    assert ("FLAKY" in Path("o.csv").read_text(), len(paid)) == (True, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--key message", "t.csv, line 4: its key, 'a', is also that of line 2"),
        ("--key name", "no column 'name'. Give --key one of: 'ID', 'Message'"),
        ("--out link.csv", "is the table that is read"),
        ("--out nowhere/o.csv", "can't write nowhere/o.csv"),
        ("--out o.txt", "can't be told from its name"),
        ("--cluster temporal://127.0.0.1:1/q", "--cluster none"),
    ],
)
def test_wrong_use_is_refused_before_any_request(cli, paid, flags, message):
    table("a", "b", "a")
    Path("link.csv").symlink_to("t.csv")
    done = cli(f"{MAP} {flags}")
    assert (done.returncode, message in done.stderr, paid) == (2, True, [])


@pytest.mark.parametrize("glob", ["label", "*/label", "rows/*/label"])
def test_an_override_may_start_at_the_rows_workflow(cli, glob):
    table("a")
    assert "fit" not in cli(MAP, "--key", "id", "--override", f"{glob}=small").stderr
    assert re.search(r'override \S+: {"model": ?"small"}', cli("show 1").stdout)

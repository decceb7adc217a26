import csv
import io
import json

import pytest

import subflows
from subflows.exports import tables
from subflows.testing import FakeModel
from tests.cli.command import write

ECHO = FakeModel(lambda request: request.prompt)


async def echo(ctx, rows):
    """Each row is a job's name, its prompt and its options."""
    await ctx.wait([ctx.agent(name, prompt, options.pop("schema", None), **options) for name, prompt, options in rows])


@pytest.fixture
def store(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SUBFLOWS_STORE", str(tmp_path / "runs.db"))
    return lambda rows, **options: subflows.run_sync(echo, rows, model=ECHO, store=tmp_path / "runs.db", **options)


def structured(name, value):
    return name, json.dumps(value), {"schema": {"type": "object"}}


def table(done):
    assert done.returncode == 0, done.stderr
    return list(csv.DictReader(io.StringIO(done.stdout, newline="")))


def test_jsonl_keeps_text_as_text_and_gives_served_outputs(cli, store):
    for _ in range(2):
        store([("text", "42", {}), structured("data", {"n": 1})], reuse="latest")
    rows = list(map(json.loads, cli("export 2").stdout.splitlines()))
    assert [(row["path"], row["output"], row["reused"], row["prompt"]) for row in rows] == [
        ("text", "42", True, "42"),
        ("data", {"n": 1}, True, '{"n": 1}'),
    ]


def test_csv_has_a_column_for_each_field_of_any_row(cli, store):
    early = [structured(f"row-{i}", {"n": i}) for i in range(250)]
    store([*early, structured("row-last", {"who": {"name": 'Zoë,\n"Z"'}, "tags": ["a"]}), ("other", "x", {})])
    rows = table(cli("export 1 'row-*' --format CSV"))
    assert [row["output.n"] for row in rows] == [*map(str, range(250)), ""]
    assert (rows[-1]["output.who.name"], rows[-1]["output.tags"]) == ('Zoë,\n"Z"', '["a"]')
    assert "fits 'rows/*'" in cli("export 1 'rows/*'").stderr


def test_an_output_that_can_have_no_columns_stays_whole(cli, store, monkeypatch):
    monkeypatch.setattr(tables, "MAX_COLUMNS", 3)
    values = [{"a.b": 1, "a": {"b": 2}}, dict.fromkeys("wxyz", 0)]
    store([structured(str(i), value) for i, value in enumerate(values)])
    assert [json.loads(row["output"]) for row in table(cli("export 1 --format csv"))] == values


def test_a_formula_stays_text_and_a_negative_number_a_number(cli, store):
    formulas, plain = ["=1+1", "+1", "-1+2", "@A1", "\t=1", " =1", "- a list"], [-3, -0.5, "-1e-7", "a=b"]
    store([structured(f"={i}", {"v": value}) for i, value in enumerate(formulas + plain)])
    rows = table(cli("export 1 --format csv"))
    assert [row["output.v"] for row in rows] == [f"'{text}" for text in formulas] + list(map(str, plain))
    assert rows[0]["path"] == "'=0"


def test_diff_says_what_changed_in_each_job(cli, store):
    store([("same", "a", {}), ("gone", "b", {}), ("edited", "c", {}), ("told", "d", {"system": "Be kind."})])
    later = [("new", "e", {}), ("same", "a", {}), ("edited", "C\x1b", {}), ("told", "d", {"system": "Be brief."})]
    store(later, reuse="latest")
    found = json.loads(cli("diff 1 2 --json").stdout)
    assert found["counts"] == {"added": 1, "removed": 1, "changed": 2, "same": 1}
    assert [(job["path"], job["change"], job["differences"]) for job in found["jobs"]] == [
        ("edited", "changed", {"prompt": ["- c", "+ C\x1b"], "output": ["- c", "+ C\x1b"]}),
        ("new", "added", {}),
        ("gone", "removed", {}),
        ("told", "changed", {"system": ["- Be kind.", "+ Be brief."]}),
    ]
    assert found["jobs"][1]["b"]["usage"]["cost"] > 0
    text = cli("diff 1 2").stdout
    assert "  prompt changed\n    - c\n    + C\\x1b\n" in text
    assert "1 added, 1 removed, 2 changed, 1 same" in text
    assert json.loads(cli("diff 2 2 --json").stdout)["jobs"] == []
    assert json.loads(cli("diff 2 1 --json").stdout)["counts"] == found["counts"]


def test_reuse_latest_finds_the_file_however_it_is_typed(cli, tmp_path, monkeypatch):
    fake = FakeModel()
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: fake)
    for name in ("flow.py", "other.py"):
        write(tmp_path, "async def main(ctx):\n    await ctx.agent('a', 'Hi')", name)
    lines = ["flow.py --rerun a", "other.py", "./flow.py:main", "flow.py --store none"]
    said = [cli(f"run {line} --reuse Latest --model m") for line in lines]
    assert [done.returncode for done in said] == [0] * 4
    assert ["Reusing workflow-1." in done.stderr for done in said] == [False, False, True, False]
    assert len(fake.requests) == 3

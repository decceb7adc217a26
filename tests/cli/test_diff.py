"""A comparison shows every change, what matters first, and a shared change once."""

import contextlib
import json
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import subflows
from subflows.exports import differences
from subflows.exports.comparisons import Comparison
from subflows.exports.differences import changed_lines, shortened
from subflows.models.protocol import Reply
from subflows.store.store import Store
from subflows.testing import FakeModel, call


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    store = tmp_path / "runs.db"
    monkeypatch.setenv("SUBFLOWS_STORE", str(store))
    return lambda *given, reply, **more: subflows.run_sync(*given, model=FakeModel(reply), store=store, **more)


def test_every_change_in_a_long_line_of_a_long_text_is_shown():
    same, gap, lead = "same\n" * 5000, "x" * 5000, "x" * 40
    assert changed_lines(f"{same}A{gap}old\n{same}end", f"{same}B{gap}new\n{same}End") == [
        "  same", f"- A{lead}...", f"+ B{lead}...", f"- ...{lead}old", f"+ ...{lead}new", "  same",
        "  ...", "  same", "- end", "+ End",
    ]  # fmt: skip


def test_a_new_paragraph_leaves_the_others_unchanged():
    assert changed_lines("a\n\nb\n\nc", "new\n\na\n\nb\n\nc") == ["+ new", "+ ", "  a"]


def test_what_is_left_out_is_counted():
    assert shortened(["- a", "+ b", "- c"], 2) == ["- a", "+ b", "  ... 3 more characters are left out"]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab\n", max_size=60), st.text("ab\n", max_size=60))
@example("a" * 30_000, "b" * 50_000)  # further than agreement is sought
def test_the_edits_lead_from_one_text_to_the_other(old, new):
    made, at = "", 0
    for start, end, new_start, new_end in differences._fine_edits(old, new):
        made, at = made + old[at:start] + new[new_start:new_end], end
    assert made + old[at:] == new


def test_changed_outputs_come_first_and_a_shared_change_comes_once(cli, run, tmp_path):
    async def flow(ctx, wording):
        async def one(ctx, n):
            return (await ctx.agent("label", f"{wording[0]} {n} as spam or ham", system=f"No. {n}{wording[1]}")).output

        async for _ in ctx.map("rows", one, range(30), key=str):
            pass

    run(flow, ["Label", ""], reply=lambda request: "ham")
    run(
        flow,
        ["Please classify", "\nBe kind."],
        reply=lambda asked: "spam" if asked.system[4:6] in ("28", "29") else "ham",
    )
    shown = [line.partition(" | ")[0] for line in cli("diff 1 2").stdout.splitlines()]
    assert shown[:5] == ["changed rows/28", "changed rows/29", "  output changed, in 2 jobs", "    - ham", "    + spam"]
    assert shown[15:-3] == [
        "changed ... and 20 more",
        "  prompt changed, in 30 jobs", "    - Label 0 as spam or ham", "    + Please classify 0 as spam or ham",
        "  system changed, in 30 jobs", "      No. 0", "    + Be kind.",
    ]  # fmt: skip
    found = json.loads(cli("diff 1 2 '*/label' --json").stdout)
    assert [(group["part"], group["count"]) for group in found["groups"]] == [
        ("output", 2),
        ("prompt", 30),
        ("system", 30),
    ]
    assert [job["path"] for job in found["jobs"][:3]] == ["rows/28/label", "rows/29/label", "rows/0/label"]
    store = Store(tmp_path / "runs.db")
    store.open()
    with (
        contextlib.closing(store),
        Comparison(store, store.run(None, "workflow-1"), store.run(None, "workflow-2")) as both,
    ):
        (group,) = both.groups(offset=1, limit=1)
        assert [job.path for job in both.jobs(offset=11, limit=2, group=group)] == ["rows/11/label", "rows/12/label"]


def test_other_sources_for_the_same_answer_are_a_change(cli, run):
    async def flow(ctx):
        await ctx.agent("asks", "Look it up.")

    for url in ("https://a.example", "https://b.example"):
        run(flow, reply=lambda request, url=url: Reply("Yes.", citations=(subflows.Citation(url),)))
    (job,) = json.loads(cli("diff 1 2 --json").stdout)["jobs"]
    assert job["differences"] == {"citations": ["- https://a.example", "+ https://b.example"]}


def test_a_different_patch_is_a_change(cli, run, tmp_path):
    async def change(ctx):
        await ctx.agent("coder", "Update the rate.", tools=["edit_file"])

    async def flow(ctx):
        await ctx.workflow("change", change, worktree=True)

    def reply(request):
        return call("edit_file", path="vat", old="19", new=rate) if len(request.messages) == 1 else "Done."

    repo = tmp_path / "repo"
    subprocess.run(["git", "init", "--quiet", repo], check=True)
    (repo / "vat").write_text("19\n")
    for rate in ("7", "21"):  # noqa: B007 - the model reads it
        run(flow, reply=reply, workspace=repo, tools=subflows.file_tools(repo, writable=True))
    patched, coder = json.loads(cli("diff 1 2 --json").stdout)["jobs"]
    assert patched["differences"]["patch"][-3:-1] == ["- +7", "+ +21"]
    assert "tool calls" in coder["differences"]


def test_all_that_a_job_or_a_run_produced_counts(cli, run):
    def look_up() -> str:
        """The rate."""
        return rate

    def reply(request):
        return call("look_up") if len(request.messages) == 1 else "Done."

    async def flow(ctx, rate):
        async def report(ctx):
            ctx.artifact("report.md", f"VAT\n{rate}")

        await ctx.agent("asks", "Look it up.", tools=["look_up"])
        await ctx.workflow("reports", report)
        ctx.artifact("logo", b"\xff" + rate.encode())
        return rate

    for rate in ("7%", "21%"):
        run(flow, rate, reply=reply, tools=[look_up])
    found = json.loads(cli("diff 1 2 --json").stdout)
    assert [(job["path"], job["differences"]) for job in found["jobs"]] == [
        ("reports", {"artifacts": ["  reports/report.md:", "  VAT", "- 7%", "+ 21%"]}),
        ("asks", {"tool results": ["- 7%", "+ 21%"]}),
    ]
    assert found["differences"]["result"] == ["- 7%", "+ 21%"]
    assert found["differences"]["artifacts"][1].startswith("- 3 bytes of application/octet-stream")
    assert "changed the run itself\n  result changed\n" in cli("diff 1 2").stdout

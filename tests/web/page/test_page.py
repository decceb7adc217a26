"""The page in a real browser. The session that drives each run shares only the store with the server."""

from typing import Literal

import anyio
import pydantic
import pytest
from playwright.async_api import expect

import subflows
from subflows.cli import main
from subflows.testing import call
from tests.stage import echo
from tests.web.page.parts import MARKUP, button, on_both_stores, row

pytestmark = pytest.mark.anyio


@on_both_stores
async def test_a_run_is_followed_live_then_cancelled_and_resumed(page, address, session, model):
    await page.goto(address)
    await expect(page.get_by_text("No runs yet")).to_be_visible()
    source = """
async def inner(ctx):
    return (await ctx.agent("held-b", "b")).unwrap()
await ctx.agent("held-a", "a")
print("halfway")
return (await ctx.workflow("inner", inner)).unwrap()
"""
    id = await session.start(subflows.Script(source, "relay"), limits=subflows.Limits(max_jobs=7))
    await page.get_by_role("link", name=id).click()
    await expect(row(page, "held-a")).to_contain_text("running")
    model.release("held-a")
    await expect(row(page, "held-a")).to_contain_text("completed")
    await expect(row(page, "held-b")).to_have_attribute("aria-level", "2")
    await expect(page.locator(".totals")).to_contain_text("2 of 7")
    await page.get_by_role("link", name="Logs").click()
    await expect(page.get_by_role("log")).to_contain_text("halfway")
    await page.get_by_role("link", name="Script").click()
    await expect(page.get_by_role("listitem").filter(has_text='print("halfway")')).to_be_visible()

    await button(page, "Cancel run").click()
    await button(page, "Yes, cancel it").click()
    await expect(page.get_by_role("status")).to_have_text("cancelled")
    assert (await session.wait(id)).status == "cancelled"

    model.release("inner/held-b")
    await button(page, "Resume").click()
    await expect(page.get_by_role("status")).to_have_text("completed")
    await page.get_by_role("link", name="Jobs").click()
    await expect(row(page, "held-a")).to_contain_text("reused")
    await page.get_by_role("link", name="Result").click()
    await expect(page.get_by_text("re: b")).to_be_visible()


async def test_markup_stays_text_in_the_page_and_in_an_exported_file(page, address, session, model, file, tmp_path):
    def answer(request):
        if request.name == "picky":
            return [call("lookup", word="tide"), {"n": MARKUP}, {"n": 2**63 + 1}][len(request.messages) // 2]
        if request.name == "broken":
            raise RuntimeError(f"error {MARKUP}")
        return echo(request)

    async def inner(ctx):
        await ctx.wait([ctx.agent("broken", "x"), ctx.agent("fine", "x")])

    async def flow(ctx):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
        await ctx.agent(f"name {MARKUP}", f"prompt {MARKUP}")
        await ctx.wait([ctx.workflow("inner", inner), ctx.agent("picky", "Count.", schema, tools=["lookup"])])
        ctx.artifact("page.html", MARKUP)
        raise ValueError(f"run {MARKUP}")

    model.answer = answer
    id = (await session.wait(await session.start(flow))).id
    exported = tmp_path / "run.html"
    assert await anyio.to_thread.run_sync(main, ["show", id, "--store", str(file), "--html", str(exported)]) == 0

    job = page.get_by_role("complementary")
    for shown in (f"{address}#/{id}", exported.as_uri()):
        requests = []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        await page.goto(shown)
        await expect(page.get_by_text(f"ValueError: run {MARKUP}")).to_be_visible()
        await row(page, f"name {MARKUP}").click()
        await expect(job.locator(".text")).to_have_text([f"re: prompt {MARKUP}", f"prompt {MARKUP}"])
        await row(page, "picky").click()
        await expect(job.locator("h3")).to_have_text(
            ["Output", "Prompt", "Tool call lookup", "Rejected reply", "Repair 1"]
        )
        for text in (str(2**63 + 1), f"tide means {MARKUP}", "failed validation: output.n"):
            await expect(job).to_contain_text(text)
        await page.get_by_role("button", name="failed").click()
        await expect(page.get_by_role("treeitem").locator("bdi")).to_have_text(["inner", "broken"])
        await row(page, "broken").click()
        await expect(job).to_contain_text(f"RuntimeError: error {MARKUP}")
        assert await page.locator("#bold, img").count() == 0
        await row(page, "inner").locator(".twist").click()
        await expect(page.get_by_role("treeitem")).to_have_count(1)

        await page.get_by_role("link", name="Artifacts").click()
        async with page.expect_download() as started:
            await page.get_by_role("link", name="page.html").click()
        download = await started.value
        assert (download.suggested_filename, (await download.path()).read_text()) == ("page.html", MARKUP)
        served = shown.startswith("http")
        await expect(page.get_by_text(f"subflows resume {id} FILE")).to_have_count(int(served))
        assert any(url.startswith("http") for url in requests) == served


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=3)


class Verdict(pydantic.BaseModel):
    approved: bool
    tone: Literal["warm", "dry"]
    signer: Person
    copies: int = 1
    note: str | None = None
    tags: list[str]
    extra: dict[str, int]


@on_both_stores
async def test_a_question_is_answered_in_a_form_made_from_its_schema(page, address, session, model):
    async def flow(ctx):
        ctx.agent("held", "x")
        return (await ctx.ask("verdict", f"Send {MARKUP}?", Verdict)).unwrap(), (await ctx.ask("why", "Why?")).unwrap()

    id = await session.start(flow)
    await page.goto(f"{address}#/{id}")
    await expect(page.get_by_text(f"Send {MARKUP}?")).to_be_visible()
    for choice in ("No", "dry"):
        await page.get_by_role("radio", name=choice).check()
    for label, text in {"Name": "Al", "Tags": "a\nb", "Extra": '{"k": 1}'}.items():
        await page.get_by_label(label).fill(text)
    model.release("held")  # what was typed outlasts an update
    await expect(page.get_by_role("status")).to_have_text("paused")
    await button(page, "Send answer").click()
    await expect(page.locator(".problem")).to_contain_text("signer.name")
    await page.get_by_label("Name").fill("Ada")
    await button(page, "Send answer").click()
    await page.get_by_label("Your answer").fill("42")
    await page.keyboard.press("Control+Enter")
    verdict = Verdict(approved=False, tone="dry", signer=Person(name="Ada"), tags=["a", "b"], extra={"k": 1})
    await expect(page.get_by_role("status")).to_have_text("completed")
    assert (await session.wait(id)).result == (verdict, "42")


async def test_the_keyboard_reaches_any_job_of_a_large_run_and_only_a_window_is_drawn(page, address, session):
    async def many(ctx):
        await ctx.wait([ctx.agent(f"n{i}", f"number {i}") for i in range(1000)])

    async def flow(ctx):
        await ctx.workflow("many", many)

    await session.run(flow)
    await page.goto(address)
    await expect(page.get_by_role("link", name="workflow-1")).to_be_visible()
    for key in ("/", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(row(page, "n0")).to_be_visible()
    for key in ("/", "Tab", "End"):
        await page.keyboard.press(key)
    await expect(row(page, "n999")).to_be_in_viewport()
    assert await page.get_by_role("treeitem").count() < 100
    for key in ("Enter", "ArrowUp"):
        await page.keyboard.press(key)
    await expect(page.get_by_role("complementary")).to_contain_text("re: number 998")
    for key in ("Escape", "Home"):
        await page.keyboard.press(key)
    await expect(page.get_by_role("complementary")).to_be_hidden()
    await expect(row(page, "many")).to_be_in_viewport()
    await page.keyboard.press("ArrowLeft")
    await expect(page.get_by_role("treeitem")).to_have_count(1)


async def test_a_retry_shows_while_it_lasts(page, address, file):
    class Busy:
        async def complete(self, request):
            raise subflows.ProviderError("overloaded", status=503, retry_after=50)

    async def flow(ctx):
        await ctx.agent("patient", "x")

    async with subflows.Session(Busy(), store=file) as session:
        await page.goto(f"{address}#/{await session.start(flow)}/jobs/0")
        await expect(row(page, "patient")).to_contain_text("retrying")
        await expect(page.get_by_role("complementary")).to_contain_text("overloaded")


async def test_a_graph_is_drawn_with_its_patches_and_is_resumed_from_the_page(page, address, model, file):
    def agent(id, **config):
        return {"id": id, "type": "agent", "config": {"prompt": f"Do {id}.", **config}}

    operations = [
        {"op": "add", "path": "/nodes/-", "value": agent("added")},
        {"op": "add", "path": "/edges/-", "value": {"from": "plan", "to": "added"}},
    ]
    patch = call("patch_workflow", operations=operations)
    model.answer = lambda request: patch if request.name == "plan" and len(request.messages) == 1 else "done"
    nodes = [
        agent("plan", can_patch=True),
        {"id": "alert", "type": "http", "config": {"url": address, "headers": {"x-key": "s3cret"}}},
        {"id": "gate", "type": "ask", "config": {"prompt": "Go on?"}},
    ]
    edges = [{"from": "plan", "to": "gate"}, {"from": "plan", "to": "alert", "when": "failure"}]
    async with subflows.Session(model, store=file) as session:
        graph = subflows.Graph({"nodes": nodes, "edges": edges}, allow_hosts=["127.0.0.1"])
        await session.wait(await session.start(graph), until="paused")
        plain = subflows.Graph({"nodes": [nodes[0], nodes[2]], "edges": edges[:1]})
        await session.wait(await session.start(plain), until="paused")

    await page.goto(f"{address}#/workflow-1/workflow")
    await expect(page.locator(".node > title")).to_have_text(
        [
            "plan: completed · agent",
            "alert: skipped · http",
            "gate: waiting · ask",
            "added: completed · agent, patched",
        ]
    )
    await expect(page.get_by_text("Patch 1, by plan")).to_be_visible()
    assert "s3cret" not in await page.content()
    await page.get_by_role("link", name="added").click()
    await expect(page.get_by_role("complementary")).to_contain_text("Do added.")

    await page.goto(f"{address}#/workflow-2/workflow")
    await page.get_by_label("Your answer").fill("yes")
    await button(page, "Send answer").click()
    await expect(page.locator(".question")).to_contain_text("answered")
    await button(page, "Resume").click()
    await expect(page.get_by_role("status")).to_have_text("completed")
    await expect(page.locator(".node[data-state=completed]")).to_have_count(3)

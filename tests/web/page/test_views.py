"""What the page shows of a run is true, and stays where the person left it."""

import json

import anyio
import pytest
from playwright.async_api import expect

import subflows
from subflows import Limits, Session
from subflows.agents.batches import batches
from subflows.store.reading import snapshots
from subflows.testing import call, reply
from subflows.web.server import serving
from tests.models.batch_server import BatchServer
from tests.stage import echo
from tests.web.page.parts import button, on_both_stores, row

pytestmark = pytest.mark.anyio


def panel(page):
    return page.get_by_role("complementary")


def tab(page, name):
    return page.get_by_role("navigation", name="Parts of the run").get_by_role("link", name=name)


def chip(page, name):
    return page.locator(".chip").filter(has_text=name)


async def many(ctx, prompts):
    await ctx.wait([ctx.agent(f"n{i}", prompt) for i, prompt in enumerate(prompts)])


async def test_a_resume_that_lacks_a_tool_is_refused_and_paid_jobs_stay_in_view(page, address, session):
    source = 'await ctx.agent("paid", "p", tools=["lookup"])\nreturn 1 / 0'
    id = (await session.wait(await session.start(subflows.Script(source)))).id
    await page.goto(f"{address}#/{id}")
    await button(page, "Resume").click()
    await expect(page.locator(".trouble")).to_contain_text("unknown tool 'lookup'")
    assert (await session.inspect(id)).error.startswith("line 2")
    await page.get_by_role("link", name="Show line 2").click()
    await expect(page.locator(".failing")).to_contain_text("return 1 / 0")

    async def raises_at_once(ctx):
        raise KeyError("early")

    await session.wait(await session.resume(id, raises_at_once))
    await tab(page, "Jobs").click()
    await expect(page.get_by_text("KeyError")).to_be_visible()
    await expect(page.locator(".totals")).to_contain_text("1 of 1")
    await row(page, "paid").click()
    await expect(panel(page)).to_contain_text("re: p")


async def test_the_banner_and_the_clocks_tell_whether_the_server_answers(page, place, session, session_for, model):
    id = await session.start(lambda ctx: ctx.agent("held", "p"))
    async with Session(store=place) as reader, serving(reader, session_for) as address:
        await page.route("**/rows?*", lambda route: route.abort())
        await page.goto(f"{address}#/{id}")
        await expect(page.locator(".trouble")).to_contain_text("does not answer")
        await page.unroute("**/rows?*")
        await expect(row(page, "held")).to_contain_text("running")
        await expect(page.locator(".trouble")).to_be_hidden()
    await expect(page.get_by_role("status")).to_contain_text("status unknown")
    frozen = await page.locator("div.work").text_content()
    await page.wait_for_timeout(1200)
    assert await page.locator("div.work").text_content() == frozen
    await expect(page.locator(".trouble")).to_contain_text("may be out of date")


async def test_a_slow_cancel_says_so(page, address, session):
    may_end = anyio.Event()

    async def stubborn():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await may_end.wait()

    await page.goto(f"{address}#/{await session.start(lambda ctx: ctx.step('s', stubborn))}")
    await button(page, "Cancel run").click()
    await button(page, "Yes, cancel it").click()
    try:
        await expect(page.get_by_role("heading", name="Cancelling")).to_be_visible()
    finally:
        may_end.set()
    await expect(page.get_by_role("status")).to_have_text("cancelled")


async def test_a_graph_shows_laps_failures_and_removals(page, address, session, model):
    def agent(id, **config):
        return {"id": id, "type": "agent", "config": {"prompt": id, **config}}

    def answer(request):
        if request.name == "plan" and len(request.messages) == 1:
            removals = [{"op": "remove", "path": path} for path in ("/edges/0", "/nodes/1")]
            return call("patch_workflow", operations=removals)
        if request.name == "flaky" or request.prompt.startswith("bad"):
            raise RuntimeError("not this time")
        return "ok"

    long = "a_finished_sibling_with_a_long_id"
    each = {"over": "input", "node": {"type": "agent", "config": {"prompt": "{{ item }}"}}}
    broken = {"id": "broken", "type": "set", "config": {"values": {"x": "1 / 0"}}}
    nodes = [
        agent("plan", can_patch=True),
        agent("doomed"),
        agent("flaky"),
        {"id": "each", "type": "map", "failure": "continue", "config": each},
    ]
    edges = [
        {"from": "plan", "to": "doomed"},
        {"from": "plan", "to": "flaky"},
        {"from": "flaky", "to": "flaky", "when": "failure", "loop": True},
        {"from": "flaky", "to": "each"},
        {"from": "each", "to": long, "when": "always"},
        {"from": "each", "to": "broken", "when": "always"},
    ]
    model.answer = answer
    graph = subflows.Graph({"nodes": [*nodes, agent(long), broken], "edges": edges})
    id = (await session.wait(await session.start(graph, ["bad 1", "good", "bad 2"]))).id
    await page.goto(f"{address}#/{id}/workflow")
    titles = page.locator(".node > title")
    for text in ("flaky: completed · agent · 2 laps, 1 of 2 laps failed", "2 of 3 items failed", "doomed: removed"):
        await expect(titles.filter(has_text=text)).to_have_count(1)
    jobs = (await session.inspect(id)).jobs
    status = jobs[long].status if long in jobs else "cancelled"
    await expect(titles.filter(has_text=f"{long}: {status}")).to_have_count(1)
    await expect(page.locator(".node .id").filter(has_text=long)).to_have_count(1)
    await page.get_by_role("link", name="broken").click()
    await expect(panel(page)).to_contain_text("zero")
    await page.get_by_role("link", name="flaky").click()
    await expect(panel(page)).to_contain_text("not this time")


async def test_a_node_whose_job_was_let_finish_is_not_drawn_as_cancelled(page, address, session, model):
    nodes = [{"id": id, "type": "agent", "config": {"prompt": id}} for id in ("held", "fails")]
    id = await session.start(subflows.Graph({"nodes": nodes}))
    await page.goto(f"{address}#/{id}/workflow")
    await expect(page.locator(".node[data-state=failed]")).to_have_count(1)
    model.release("held")
    await expect(page.locator(".node > title")).to_have_text(["held: completed · agent", "fails: failed · agent"])


async def test_back_and_reload_lead_to_the_same_place(page, address, session):
    for _ in range(110):
        await session.start(many, [])
    id = (await session.wait(await session.start(many, ["p"] * 300))).id
    top = "node => node.scrollTop"
    await page.goto(address)
    await chip(page, "completed").click()
    await button(page, "Older").click()
    await expect(page.get_by_text("Page 2")).to_be_attached()
    assert await page.locator("main").evaluate(top) == 0
    await page.get_by_role("link", name="workflow-20", exact=False).scroll_into_view_if_needed()
    await page.wait_for_function("() => Object.keys(sessionStorage).some((key) => key.includes('pages'))")
    scrolled = await page.locator("main").evaluate(top)
    await page.get_by_role("link", name="workflow-20", exact=False).click()
    await expect(page.get_by_role("status")).to_have_text("completed")
    for move in (page.go_back, page.reload):
        await move()
        await expect(page.get_by_text("Page 2")).to_be_attached()
        await expect(chip(page, "completed")).to_have_attribute("aria-pressed", "true")
        assert await page.locator("main").evaluate(top) == scrolled > 0

    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto(f"{address}#/{id}")
    await page.get_by_label("Filter jobs").fill("n2")
    await expect(row(page, "n0")).to_have_count(0)
    await page.get_by_role("tree").press("End")
    await row(page, "n299").click()
    await expect(panel(page)).to_contain_text("re: p")
    await page.go_back()
    await expect(panel(page)).to_be_hidden()
    await tab(page, "Logs").click()
    for move in (page.go_back, page.reload):
        await move()
        await expect(row(page, "n299")).to_be_in_viewport()
        await expect(page.get_by_label("Filter jobs")).to_have_value("n2")


async def test_clicks_and_unfolded_text_hold_in_a_busy_run(page, address, session, model):
    async def busy(ctx):
        ctx.agent("held", "x" * 30_000 + "the end")
        for number in range(10_000):
            await ctx.agent(f"fail{number}" if number % 2 else f"n{number}", "p")
            await anyio.sleep(0.02)

    await page.goto(f"{address}#/{await session.start(busy)}/jobs/0")
    await page.get_by_role("button", name="Show all").click(delay=70)
    for name in ("failed", "completed", "All") * 4:
        await chip(page, name).click(delay=70)
        assert await chip(page, name).get_attribute("aria-pressed") == "true"
    await page.get_by_label("Message").fill("more")
    await button(page, "Send message").click()
    await expect(panel(page)).to_contain_text("more")
    model.release("held")
    await expect(panel(page).get_by_role("heading", name="Message")).to_be_visible()
    await expect(panel(page).locator("[data-key=conversation] .text").first).to_contain_text("the end")


async def test_values_are_shown_as_they_were_stored(page, address, session, model):
    async def flow(ctx):
        await ctx.agent("a", "p")
        return {907: 1.0, 12: []}

    model.answer = lambda request: '{"9": 2.0, "1": "a, {b}"}'
    await page.goto(f"{address}#/{(await session.wait(await session.start(flow))).id}/values/0")
    assert await page.locator(".body .text").first.text_content() == json.dumps({907: 1.0, 12: []}, indent=2)
    assert await panel(page).locator(".text").first.text_content() == '{\n  "9": 2.0,\n  "1": "a, {b}"\n}'


@on_both_stores
async def test_a_resumed_run_tells_what_was_reused_and_what_belongs_to_an_earlier_attempt(
    page, address, session, model
):
    tries = []

    def answer(request):
        tries.append(request.prompt)
        if request.prompt == "old" and tries.count("old") == 1:
            raise subflows.ProviderError("overloaded", status=503, retry_after=0)
        return echo(request)

    async def flow(ctx, changed):
        ctx.log("begun")
        await many(ctx, ["p"] * 1500 + [changed] + ["p"] * 499)
        assert changed == "new"

    model.answer = answer
    id = (await session.wait(await session.start(lambda ctx: flow(ctx, "old")))).id
    await session.wait(await session.resume(id, lambda ctx: flow(ctx, "new")))
    await page.goto(f"{address}#/{id}")
    await expect(chip(page, "reused")).to_contain_text("1,999")
    await chip(page, "ran again").click()
    await expect(page.get_by_role("treeitem")).to_have_count(1)
    await expect(row(page, "n1500")).to_contain_text("prompt changed")
    await row(page, "n1500").click()
    await expect(panel(page)).to_contain_text("re: new")
    await expect(panel(page)).not_to_contain_text("overloaded")
    await tab(page, "Logs").click()
    await expect(page.locator(".logs > div")).to_contain_text(["begun", "Attempt 2", "begun"])


async def test_attachments_failed_steps_and_an_interrupted_runs_count(page, address, place, model, tmp_path):
    def divide(number):
        return number / 0

    async def flow(ctx):
        await ctx.wait([ctx.agent("reader", "p", attachments=[tmp_path / "notes.txt"]), ctx.step("step", divide, 71)])
        await ctx.wait([ctx.agent(f"held{i}", "p") for i in range(38)])

    (tmp_path / "notes.txt").write_text("hello")
    async with Session(model, store=place, on_close="suspend", limits=Limits(cancel_grace=0)) as session:
        id = await session.start(flow)
        await model.called("held0")
    await page.goto(address)
    await expect(page.locator("td.jobs")).to_contain_text("2/40")
    await page.get_by_role("link", name=id).click()
    await expect(page.locator(".totals")).to_contain_text("2 of 40")
    await expect(chip(page, "interrupted")).to_contain_text("38")
    await row(page, "reader").click()
    await expect(panel(page)).to_contain_text("notes.txt")
    await row(page, "step").click()
    for text in ("71", "return number / 0"):
        await expect(panel(page)).to_contain_text(text)


@on_both_stores
@pytest.mark.parametrize("is_large", [False, True])
async def test_a_map_is_one_row_with_counts_failures_and_pages(page, address, session, monkeypatch, is_large):
    async def item(ctx, number):
        return (await ctx.agent("fail" if number % 100 == 7 else "read", "p")).unwrap()

    async def flow(ctx):
        async for _ in ctx.map("rows", item, range(300), key=str):
            pass
        await ctx.agent("last", "p")

    monkeypatch.setattr(snapshots, "LOADED_JOBS", 100 if is_large else 20_000)
    await page.goto(f"{address}#/{(await session.wait(await session.start(flow))).id}")
    await expect(page.get_by_role("treeitem").locator("bdi")).to_have_text(["rows", "last"])
    await expect(row(page, "rows")).to_contain_text("300 of 300 items3 failed")
    await row(page, "rows").click()
    await expect(row(page, "0")).to_be_visible()
    if is_large:
        await button(page, "Later").click()
        await expect(page.get_by_text("Page 2")).to_be_visible()
    await chip(page, "failed").click()
    await expect(page.get_by_role("treeitem").filter(has_text="the model broke")).to_have_count(6)


async def test_costs_a_comparison_and_the_export(page, address, session, model):
    async def flow(ctx, prompt):
        await ctx.workflow("cheap", many, ["same"])
        await ctx.workflow("dear", many, [prompt])

    model.answer = lambda request: reply(request.prompt, input_tokens=9, cost=0.25 if request.prompt == "same" else 2)
    first = (await session.wait(await session.start(flow, "old words"))).id
    second = (await session.wait(await session.start(flow, "new words", reuse=first))).id
    await page.goto(f"{address}#/{second}/cost")
    await expect(page.locator(".facts")).to_contain_text("Saved by reuse$0.2500")
    await expect(page.locator(".bill tbody tr")).to_have_text(["dear/9$2.00", "cheap/0$0.00", "Stage9$2.00"])
    await tab(page, "Compare").click()
    await expect(page.locator(".change [data-line=removed]").first).to_contain_text("old words")
    await tab(page, "Artifacts").click()
    async with page.expect_download() as started:
        await page.get_by_role("link", name="a table (CSV)").click()
    assert "dear/n0,agent,completed,new words" in (await (await started.value).path()).read_text()


@on_both_stores
async def test_a_reply_streams_and_one_job_is_cancelled(page, address, place):
    class Talker:
        async def complete(self, request):
            request.stream("text", "So far, so")
            await anyio.sleep_forever()

    async def flow(ctx):
        return (await ctx.agent("talker", "p")).status

    async with Session(Talker(), store=place) as session:
        id = await session.start(flow)
        await page.goto(f"{address}#/{id}/jobs/0")
        await expect(panel(page)).to_contain_text("So far, so")
        await button(page, "Cancel job").click()
        assert (await session.wait(id)).result == "cancelled"


async def test_a_forecast_its_question_and_a_batch_are_shown(page, address, place, monkeypatch):
    monkeypatch.setattr(batches, "GATHER_SECONDS", 0.01)
    with BatchServer("anthropic") as server:
        server.holds = True
        async with Session(server.model(), store=place, limits=Limits(confirm_cost=1e-9)) as session:
            await page.goto(f"{address}#/{await session.start(many, ['p'] * 3)}")
            await expect(page.locator(".totals")).to_contain_text("Forecast")
            await page.get_by_role("radio", name="Yes").check()
            await button(page, "Send answer").click()
            await expect(page.locator(".card").filter(has_text="Waiting for a batch")).to_contain_text("1 request")
            await expect(row(page, "n0")).to_contain_text("in a batch")

"""Following a run in the page: its log, its messages, its filters, and a server that falls silent."""

import anyio
import pytest
from playwright.async_api import expect

import subflows
from subflows.cli import main
from subflows.store.reading import snapshots
from subflows.web import api
from tests.web.page.parts import button, on_both_stores, row

pytestmark = pytest.mark.anyio


def line(page, text):
    return page.locator(f"xpath=//div[@role='log']/div/span[.='{text}']")


async def exported(id, file):
    html = file.with_name("run.html")
    assert await anyio.to_thread.run_sync(main, ["show", id, "--store", str(file), "--html", str(html)]) == 0
    return html.as_uri()


async def test_a_log_is_still_followed_after_another_tab_unless_it_was_scrolled_up(page, address, session, model):
    async def talks(ctx):
        for name, lines in (("held-a", 1500), ("held-b", 100), ("held-c", 100)):
            await ctx.agent(name, "p")
            for number in range(lines):
                ctx.log(f"{name} {number}")

    async def visit_jobs_until_done(name):
        await page.get_by_role("link", name="Jobs").click()
        model.release(name)
        await expect(row(page, name)).to_contain_text("completed")
        await page.get_by_role("link", name="Logs").click()

    await page.goto(f"{address}#/{await session.start(talks)}/logs")
    await expect(page.get_by_text("No logs")).to_be_visible()
    model.release("held-a")
    await expect(line(page, "held-a 1499")).to_be_in_viewport()
    await visit_jobs_until_done("held-b")
    await expect(line(page, "held-b 99")).to_be_in_viewport()
    await line(page, "held-a 1200").evaluate("node => node.scrollIntoView({block: 'center'})")
    await visit_jobs_until_done("held-c")
    await expect(line(page, "held-c 99")).to_be_attached()
    await expect(line(page, "held-a 1200")).to_be_in_viewport()
    await page.reload()
    await expect(line(page, "held-a 1200")).to_be_in_viewport()


async def test_the_end_of_a_long_log_takes_one_request_and_all_of_it_is_searched(page, address, session, file):
    async def talks(ctx):
        for number in range(30_000):
            ctx.log("Ärger" if number == 15_000 else f"line {number}")

    id, requests = (await session.wait(await session.start(talks))).id, []
    page.on("request", lambda request: "before=" in request.url and requests.append(request.url))
    for shown in (f"{address}#/{id}/logs", f"{await exported(id, file)}#/{id}/logs"):
        await page.goto(shown)
        await button(page, "Show more").click()
        await expect(line(page, "line 1999")).to_be_attached()
        await expect(line(page, "line 999")).to_be_in_viewport()
        await button(page, "Go to the end").click()
        await expect(line(page, "line 29999")).to_be_in_viewport()
        await button(page, "Show earlier").click()
        await expect(page.locator(".logs > div")).to_have_count(2000)
        await expect(line(page, "line 29000")).to_be_in_viewport()
        await page.get_by_label("Search the log").fill("ärger")
        await expect(page.locator(".logs .text")).to_have_text(["Ärger"])
    assert len(requests) == 2


@on_both_stores
async def test_a_message_goes_once_and_is_shown_as_waiting_until_it_is_read(page, address, session, model):
    async def flow(ctx):
        await ctx.wait([ctx.agent("held", "p"), ctx.agent("held-other", "p")])

    id = await session.start(flow)
    await page.goto(f"{address}#/{id}/jobs/0")
    await page.get_by_label("Message").fill("About cats.")
    for _ in range(2):
        await page.keyboard.press("Control+Enter")
    waiting = page.locator(".unread .text")
    await expect(waiting).to_have_text(["About cats."])
    await session.send(id, "held-other", "Not for it.")
    await session.send(id, "h*", "For all.")
    await page.reload()
    await expect(waiting).to_have_text(["About cats.", "For all."])
    model.release("held")
    await expect(page.locator("[data-key=conversation]")).to_contain_text("For all.")
    await expect(waiting).to_have_count(0)
    await expect(page.get_by_role("complementary").get_by_text("About cats.", exact=True)).to_have_count(1)


async def test_nothing_looks_live_while_the_server_is_silent(page, address, session, monkeypatch):
    awake, find = anyio.Event(), api.Api._find

    async def suspended(self, request):
        await awake.wait()
        return await find(self, request)

    await page.clock.install()
    await page.goto(f"{address}#/{await session.start(lambda ctx: ctx.agent('held', 'p'))}/jobs/0")
    await expect(page.locator("aside .badge")).to_have_text("running")
    monkeypatch.setattr(api.Api, "_find", suspended)
    try:
        while "unknown" not in await page.get_by_role("status").inner_text():
            await page.clock.fast_forward(11_000)
        await expect(row(page, "held")).to_contain_text("unknown")
        await expect(page.locator("aside .badge")).to_have_text("unknown")
        totals = await page.locator(".totals").inner_text()
        await page.clock.fast_forward(60_000)
        assert await page.locator(".totals").inner_text() == totals
    finally:
        awake.set()
    for shown in (page.get_by_role("status"), page.locator("aside .badge")):
        await expect(shown).to_have_text("running")
    await expect(page.locator(".trouble")).to_be_hidden()

    await page.get_by_role("link", name="Runs").click()
    await expect(page.locator("td.status")).to_have_text("running")
    await page.route("**/api/runs?*", lambda route: None)
    while await page.locator("td.status").inner_text() != "unknown":
        await page.clock.fast_forward(11_000)


async def test_a_quiet_run_is_not_taken_for_a_silent_server(page, address, session, monkeypatch):
    monkeypatch.setattr(api, "_BEAT_SECONDS", 0.01)
    id = (await session.wait(await session.start(lambda ctx: ctx.agent("a", "p")))).id
    await page.goto(address)
    beat = "url => new Promise(done => new EventSource(url).addEventListener('beat', event => done(event.type)))"
    assert await page.evaluate(beat, f"api/runs/{id}/stream") == "beat"


async def each(ctx, prompts):
    await ctx.wait([ctx.agent(name, prompt) for name, prompt in prompts.items()])


@on_both_stores
async def test_jobs_are_found_by_being_new_and_in_any_letter_case(page, address, session, monkeypatch):
    first = await session.wait(await session.start(each, {"Ärger": "p", "Straße": "p"}))
    id = await session.start(each, {"Ärger": "p", "Straße": "changed", "added": "p"}, reuse=first.id)
    await session.wait(id)
    names = page.get_by_role("treeitem").locator("bdi")
    for loaded in (snapshots.LOADED_JOBS, 1):  # a large run is searched in its store
        monkeypatch.setattr(snapshots, "LOADED_JOBS", loaded)
        await page.goto(f"{address}#/{id}")
        for typed, found in (("ärger", "Ärger"), ("STRASSE", "Straße"), ("a\u0308r", "Ärger")):
            await page.get_by_label("Filter jobs").fill(typed)
            await expect(names).to_have_text([found])
        await page.get_by_label("Filter jobs").clear()
        await button(page, "new 1").click()
        await expect(names).to_have_text(["added"])


async def test_paths_can_be_told_apart_on_a_phone(page, address, session):
    paths = [f"packages/billing/{'deep/' * depth}invoice_{depth}.py" for depth in (0, 3, 30)]
    first = await session.wait(await session.start(each, dict.fromkeys(paths, "p")))
    id = await session.start(each, dict.fromkeys(paths, "changed"), reuse=first.id)
    await session.wait(id)
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto(f"{address}#/{id}")
    shows_its_end = """node => {
      const range = new Range();
      range.setStart(node.firstChild, node.firstChild.length - 12);
      range.setEndAfter(node.firstChild);
      return [...range.getClientRects()].every(box => document.elementFromPoint(box.right - 2, box.top + 7) === node);
    }"""
    for path in paths:
        await expect(row(page, path)).to_contain_text("prompt changed")
        assert await row(page, path).locator("bdi").evaluate(shows_its_end), path


async def test_a_map_and_an_evaluation_say_how_they_are_resumed(page, address, session, model, file, tmp_path):
    script, table = tmp_path / "row.script", tmp_path / "rows.csv"
    script.write_text("return 1 / 0")
    table.write_text("text\na\n")
    command = ["map", str(script), str(table), "--out", str(tmp_path / "out.csv"), "--store", str(file)]
    await anyio.to_thread.run_sync(main, [*command, "--model", "fake"])
    await session.evaluate(
        subflows.Script("return 1 / int(input)"), ["0", "1"], {"plain": {}}, score=lambda case, output: True
    )
    for id, how in (("workflow-1", "resume workflow-1 FILE, with"), ("workflow-2", 'resume="workflow-2"')):
        await page.goto(f"{address}#/{id}")
        await expect(page.locator(".summary")).to_contain_text(how)
        await expect(button(page, "Resume")).to_have_count(0)

"""Comparisons, costs, patches and evaluations lead to what matters, however much there is."""

import anyio
import pytest
from playwright.async_api import expect

import subflows
from subflows import Limits, Session
from subflows.core.usage import UnpricedUsage
from subflows.exports.parts import Differ
from subflows.session import parts_of
from subflows.store.reading import snapshots
from subflows.testing import FakeModel, call, reply
from subflows.web import changes
from subflows.web.export import save
from tests.web.page.parts import MARKUP, button, row

pytestmark = pytest.mark.anyio


async def finished(session, *arguments, **options):
    return (await session.wait(await session.start(*arguments, **options))).id


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


@pytest.fixture
def address_of(request, address, session, tmp_path):
    """Of a run's page: the server's, or with `also_exported` a file's too."""

    def address_of(id):
        if getattr(request, "param", "") != "file":
            return f"{address}#/{id}"
        store = parts_of(session).backend.store.blocking
        save(store, store.run(None, id), str(tmp_path / "run.html"))
        return f"{(tmp_path / 'run.html').as_uri()}#/{id}"

    return address_of


also_exported = pytest.mark.parametrize("address_of", ["server", "file"], indirect=True)


async def triage(ctx, system):
    await ctx.wait([ctx.agent(f"Ärger-{n:03d}", str(n), system=system) for n in range(200)])


async def test_a_comparison_has_outputs_first_a_shared_change_once_a_filter_and_pages(page, address, session, model):
    model.answer = lambda request: "billing" if "Refunds" in request.system and int(request.prompt) % 20 == 19 else "no"
    old, new = [await finished(session, triage, system) for system in ("Triage.", "Triage.\nRefunds.")]
    await page.goto(f"{address}#/{new}/compare?with={old}")
    await expect(page.locator(".change > .title")).to_have_text(["output changed10 jobs", "system changed200 jobs"])
    named = page.locator(".change").first.locator("bdi")
    await expect(named).to_have_text([f"Ärger-{n:03d}" for n in range(19, 200, 20)])
    await expect(page.locator("[data-line=added]")).to_have_text(["+ billing", "+ Refunds."])
    await link(page, "All 200 jobs").click()
    await button(page, "Next").click()
    await expect(named).to_have_text([f"Ärger-{n}" for n in range(100, 200)])
    await expect(button(page, "Next")).to_be_disabled()
    await button(page, "All").click()
    await page.get_by_label("Filter changes").press_sequentially("ärger-19")
    await expect(page.locator(".change > .title")).to_have_text(["output changed1 job", "system changed10 jobs"])
    await expect(page.get_by_label("Filter changes")).to_be_focused()


async def test_a_long_comparison_says_how_far_it_is_and_is_made_once(page, address, session, model, monkeypatch):
    model.answer = lambda request: f"{request.system} {request.prompt}"
    old, new = [await finished(session, triage, system) for system in ("A", "B")]
    compared, of_job, may_go_on = [], Differ.of_job, anyio.Semaphore(0)
    monkeypatch.setattr(Differ, "of_job", lambda *given: compared.append(1) or of_job(*given))
    monkeypatch.setattr(changes, "STEP_SECONDS", 0)

    async def one_at_a_time(route):
        await may_go_on.acquire()
        await route.continue_()

    await page.route("**/changes?*", one_at_a_time)
    await page.goto(f"{address}#/{new}/compare?with={old}")
    await expect(page.get_by_text("Comparing: 0 of 200 jobs")).to_be_visible()
    for _ in range(2):
        may_go_on.release()
    await expect(page.get_by_text("Comparing: 100 of 200 jobs")).to_be_visible()
    await expect(page.locator(".change")).to_have_count(20)
    for _ in range(20):
        may_go_on.release()
    await expect(page.get_by_text("Comparing")).to_have_count(0)
    await button(page, "Next").click()
    await expect(page.locator(".change bdi").first).to_have_text("Ärger-020")
    await button(page, "system 200").click()
    await expect(page.locator(".change > .title")).to_have_text(["system changed200 jobs"])
    assert len(compared) == 200


async def test_a_comparison_follows_a_live_run(page, address, session, model, monkeypatch):
    async def flow(ctx, name):
        await ctx.agent(name, "p")
        await ctx.agent("last", name)

    monkeypatch.setattr(changes, "STEP_SECONDS", 60)  # so that it counts as quick on any machine
    old, new = await finished(session, flow, "first"), await session.start(flow, "held")
    await page.goto(f"{address}#/{new}/compare?with={old}")
    await expect(page.locator(".change h2")).to_have_text(["added", "removed"])
    await expect(page.get_by_text("has not ended, so jobs")).to_be_visible()
    model.release("held")
    await expect(page.locator("[data-line=added]").first).to_have_text("+ re: held")


async def test_a_graph_shows_what_failed_in_a_maps_first_lap_or_inside_a_node(page, address, session, model):
    def answer(request):
        if request.prompt == "1-2":
            raise RuntimeError("down")
        return "fine"

    item = {"type": "agent", "failure": "continue", "config": {"prompt": "{{ round }}-{{ item }}"}}
    inner = {"type": "map", "config": {"over": "[1, 2, 3]", "node": item}}
    nodes = [
        {"id": "count", "type": "set", "config": {"values": {"round": "lookup('round', 0) + 1"}}},
        {"id": "each", **inner},
        {"id": "nested", "type": "map", "config": {"over": "[1]", "node": inner}},
    ]
    edges = [
        {"from": "count", "to": "each"},
        {"from": "each", "to": "nested"},
        {"from": "nested", "to": "count", "condition": "round < 2", "loop": True},
    ]
    model.answer = answer
    await page.goto(f"{address}#/{await finished(session, subflows.Graph({'nodes': nodes, 'edges': edges}))}/workflow")
    await expect(page.locator(".trouble-note")).to_have_text(["1 of 6 items failed", "1 job failed inside"])


async def test_a_patch_is_a_list_of_files_each_to_its_end(page, address, place, model, tmp_path):
    (folder := tmp_path / "checkout").mkdir()
    (folder / "a.sql").write_text("-- comment\nselect 1;\n")
    git = ["git", "-C", folder, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "a"]):
        await anyio.run_process([*git, *command])
    written = {"a.sql": "++ more\nselect 1;\n", "long.txt": "".join(f"line {n}\n" for n in range(3500)), "ü.txt": "x"}

    async def edit(ctx):
        for path, content in written.items():
            (await ctx.tool(path, "write_file", {"path": path, "content": content})).unwrap()

    async with Session(model, tools=subflows.file_tools(folder, True), store=place, workspace=folder) as session:
        id = await finished(session, lambda ctx: ctx.workflow("edit", edit, worktree=True))
    await page.goto(f"{address}#/{id}/jobs/0")
    files = page.locator(".file")
    await expect(files.locator("summary")).to_have_text(["a.sql+1−1", "long.txtnew+3,500", "ü.txtnew+1"])  # noqa: RUF001
    await expect(files.first.locator("[data-line=removed]")).to_have_text("--- comment")
    await expect(files.first.locator("[data-line=added]")).to_have_text("+++ more")
    await page.get_by_text("long.txt", exact=True).last.click()
    await expect(files.nth(1).locator("[data-line=added]")).to_contain_text("+line 3499", use_inner_text=True)


async def translate(ctx, number):
    await ctx.agent("translate", str(number))


async def languages(ctx, maps):
    for language in range(maps):
        async for _ in ctx.map(f"language-{language}", translate, range(60 if language == maps - 1 else 1), key=str):
            pass


@pytest.mark.parametrize(
    ("address_of", "maps", "is_large"),
    [("server", 25, False), ("server", 25, True), ("server", 3, True), ("file", 25, False)],
    indirect=["address_of"],
)
async def test_costs_lead_down_to_the_dearest_job(page, address_of, session, model, monkeypatch, maps, is_large):
    monkeypatch.setattr(snapshots, "LOADED_JOBS", 10 if is_large else 20_000)
    model.answer = lambda request: reply("ok", input_tokens=1, cost=41 if request.prompt == "57" else 1)
    id = await finished(session, lambda ctx: ctx.workflow("outer", languages, maps))
    rows, dearest = page.locator(".bounded tbody tr"), f"language-{maps - 1}"
    await page.goto(f"{address_of(id)}/cost")
    await expect(rows.first).to_have_text(f"{dearest}/60$100.00")
    await expect(rows).to_have_count(maps)
    await link(page, f"{dearest}/").click()
    await expect(rows.last).to_have_text("All others10$10.00")
    await button(page, "Next").click()
    await expect(rows).to_have_count(11)
    await button(page, "Previous").click()
    await expect(rows.first).to_have_text("57/1$41.00")
    await link(page, "57/").click()
    await link(page, "translate").click()
    await expect(page.get_by_role("complementary").locator("h2")).to_have_text(f"outer/{dearest}/57/translate")
    await link(page, "The whole run").click()
    await expect(rows).to_have_text([f"outer/{59 + maps}${99 + maps}.00"])


async def test_costs_tell_apart_names_that_begin_with_a_slash(page, address, session, model):
    async def flow(ctx):
        await ctx.wait([ctx.agent(name, "p") for name in ("/srv/a.py", "/srv/b.py", "/etc/c")])

    model.answer = lambda request: reply("ok", input_tokens=1, cost=1)
    await page.goto(f"{address}#/{await finished(session, flow)}/cost")
    await link(page, "/srv/").click()
    await expect(page.locator(".bounded tbody tr")).to_have_text(["a.py1$1.00", "b.py1$1.00"])


async def test_a_live_run_shows_its_costs_its_pace_and_its_overrides(page, address, session, model):
    async def inner(ctx):
        await ctx.agent("paid", "p")
        await ctx.wait([ctx.agent(f"held{n}", "p") for n in range(3)])

    model.answer = lambda request: reply("ok", input_tokens=1, cost=2)
    options = {"limits": Limits(max_concurrency=1), "overrides": {"*/paid": {"system": MARKUP}}}
    await page.goto(f"{address}#/{await session.start(lambda ctx: ctx.workflow('outer', inner), **options)}/cost")
    await expect(page.locator(".bounded tbody tr")).to_have_text(["paid1$2.00"])
    await expect(page.locator(".summary")).to_contain_text("Its pace is limited by max_concurrency.")
    await link(page, "Overrides").click()
    await expect(page.locator(".part").filter(has_text="Overrides")).to_contain_text(MARKUP)


async def test_only_a_web_page_is_a_link_among_the_sources(page, address, session, model):
    addresses = ["https://bank.example@example.com/a", "javascript:alert(1)", "data:text/html,x", "../api/runs"]
    cited = [subflows.Citation(url, MARKUP, "the passage") for url in addresses]
    search = subflows.ProviderCall("web_search", '{"query": "tides"}')
    model.answer = lambda request: subflows.Reply("At six.", citations=cited, provider_calls=[search])

    async def flow(ctx):
        await ctx.agent("tides", "When?")

    await page.goto(f"{address}#/{await finished(session, flow)}/jobs/0")
    job = page.get_by_role("complementary")
    await expect(job.locator("h3")).to_have_text(["Output", "Sources", "Prompt", "Run by the provider web_search"])
    shown = [f"{MARKUP} {where}the passage" for where in ("example.com", *addresses[1:])]
    await expect(job.locator("li")).to_have_text(shown)
    await expect(job.locator("a")).to_have_attribute("href", addresses[0])
    await expect(job.locator("a")).to_have_attribute("rel", "noopener noreferrer")


async def test_a_limited_answer_is_marked(page, address, session, model):
    async def flow(ctx):
        await ctx.agent("eager", "p", tools=["lookup"], max_turns=2, on_limit="answer")

    model.answer = lambda request: call("lookup", word="a") if len(request.messages) == 1 else "So far."
    await page.goto(f"{address}#/{await finished(session, flow)}/jobs/0")
    await expect(row(page, "eager")).to_contain_text("limited by turns")
    await expect(page.get_by_role("complementary")).to_contain_text("it had used up its turns")


@also_exported
async def test_an_evaluation_is_a_plot_that_leads_to_the_wrong_cases(page, address_of, session):
    async def label(ctx, number):
        return (await ctx.agent("label", str(number))).unwrap()

    def variant(wrong, usage):
        def answer(request):
            return subflows.Reply("no" if int(request.prompt) in wrong else "yes", usage=usage)

        return {"*": {"model": FakeModel(answer)}}

    variants = {
        "dear": variant((), subflows.Usage(1, 1, 0.1)),
        "cheap": variant(range(3, 40, 4), subflows.Usage(1, 1, 0.001)),
        "<b>unpriced": variant((), UnpricedUsage(1, 1)),
    }
    report = await session.evaluate(label, range(40), variants, score=lambda _, said: said == "yes", at_least=0.7)
    assert (report.best, report.likely) == ("dear", "cheap")
    await page.goto(address_of(report.id))
    await link(page, "Evaluation").click()
    await expect(page.locator(".point text")).to_have_text(["dear (best)", "cheap (likely)", "<b>unpriced"])
    await expect(page.locator(".plot")).to_contain_text("cost unknown")
    dear, cheap, unpriced = [await each.bounding_box() for each in await page.locator(".point circle").all()]
    assert cheap["x"] < dear["x"] < unpriced["x"]
    assert dear["y"] < cheap["y"]
    bar = await page.locator(".bar line").bounding_box()
    proved, unproved, _ = [await each.bounding_box() for each in await page.locator(".point path").all()]
    assert proved["y"] + proved["height"] <= bar["y"] + bar["height"] + 3 < unproved["y"] + unproved["height"]
    await page.locator(".point circle").nth(1).click()
    await expect(page.locator(".wrong tbody tr")).to_have_text([f"Case {n}noJobs" for n in range(3, 40, 4)])
    await link(page, "Case 7").click()
    await expect(page.get_by_role("complementary").locator("h2")).to_have_text("cheap/7/case")
    await page.locator(".wrong").get_by_role("link", name="Jobs").first.click()
    await expect(row(page, "label")).to_have_attribute("title", "cheap/3/case/label")

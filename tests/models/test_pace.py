"""`max_concurrency="auto"`: how wide and how fast requests go."""

import json

import anyio
import pytest

import subflows
from subflows import Limits, ProviderError, Reply, Session, Usage
from subflows.cli.display.progress import Progress
from subflows.models.client import descriptors, widths
from subflows.models.profiles.table import Abilities
from subflows.models.protocol import Request
from subflows.models.providers.chat.stream import ChatStream
from subflows.models.rate_headers import stated_limits
from subflows.models.wire.failures import Stalled
from subflows.models.wire.lines import Line
from subflows.models.wire.requests import Exchange
from subflows.models.wire.transport import Response, Transfer
from tests.models.hosted import ANTHROPIC, OPENAI, Hosted
from tests.models.provider import Provider

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]

PROMPT = "Revenue grew in every region. " * 200
LARGE = {"requests": 800, "input": 400_000}


@pytest.fixture(autouse=True)
def _uncounted_descriptors(monkeypatch):
    monkeypatch.setattr(widths, "DESCRIPTORS", descriptors.Descriptors())


async def fan(ctx, count, **options):
    for result in await ctx.wait([ctx.agent(f"job-{i}", PROMPT, **options) for i in range(count)]):
        result.unwrap()


async def row(ctx, number):
    (await ctx.agent("read", PROMPT)).unwrap()


async def rows(ctx, count, window=None):
    async for _, result in ctx.map("rows", row, range(count), window=window):
        result.unwrap()


async def seconds_of(work):
    began = anyio.current_time()
    await work
    return anyio.current_time() - began


@pytest.mark.parametrize(
    ("provider", "jobs", "most_refused"),
    [
        ({"headers": ANTHROPIC, **LARGE}, 300, 0),
        ({"headers": OPENAI, "first_token": None, **LARGE}, 300, 0),
        ({"headers": ANTHROPIC, "output": 20_000, "median": 30}, 200, 0),
        ({"headers": OPENAI, "requests": 50, "median": 1}, 100, 0),
        ({"requests": 200}, 300, 60),
        ({"at_once": 64}, 300, 0),
        ({"at_once": 64, "first_token": None}, 300, 0),
    ],
)
async def test_a_run_takes_about_the_least_time_that_its_provider_allows(provider, jobs, most_refused):
    model = Hosted(**provider)
    took = await seconds_of(subflows.run(fan, jobs, model=model))
    assert took < 1.15 * model.least()
    assert model.refused <= most_refused


async def test_sessions_that_share_a_key_share_its_limit():
    model, began = Hosted(headers=OPENAI, **LARGE), anyio.current_time()
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(lambda: subflows.run(fan, 200, model=model))
    assert anyio.current_time() - began < 1.15 * model.least()
    assert model.refused < 20


async def test_an_endpoint_starts_at_16_and_other_models_share_16():
    silent, own = Hosted(first_token=None, spread=0), [Provider(latency=9), Provider(latency=9)]
    async with Session(silent) as session:
        for model in (silent, *own):
            await session.start(lambda ctx, model=model: fan(ctx, 40, model=model))
        await anyio.sleep(5)
        assert (silent.open, own[0].flying + own[1].flying) == (16, 16)


@pytest.mark.parametrize(("of_session", "of_run", "peak"), [(20, "auto", 20), (20, None, 20), ("auto", 30, 30)])
async def test_a_number_is_a_fixed_cap(of_session, of_run, peak):
    model = Hosted(headers=OPENAI, **LARGE)
    async with Session(model, limits=Limits(max_concurrency=of_session)) as session:
        await session.run(fan, 60, limits=Limits(max_concurrency=of_run))
    assert model.peak == peak


async def test_auto_is_the_only_word_that_the_limit_takes():
    with pytest.raises(subflows.UsageError, match='must be "auto", a whole number'):
        Limits(max_concurrency="fast")


async def test_a_server_that_takes_one_at_a_time_is_soon_sent_few():
    model = Hosted(at_once=1)
    async with Session(model) as session:
        id = await session.start(fan, 80)
        await anyio.sleep(300)
        assert (model.peak, session.workflows[id].limited_by) == (16, "server")
        assert model.open <= 5
        assert "limited by the server" in Progress().summary(session.workflows[id])


@pytest.mark.parametrize("slow", [{"at_once": 1}, {"headers": OPENAI, "requests": 20}])
async def test_a_slow_model_holds_up_no_other_in_its_run(slow):
    async def mixed(ctx):
        for i in range(100):
            ctx.agent(f"slow-{i}", PROMPT, model=local)
        return await seconds_of(fan(ctx, 100))

    local, hosted = Hosted(**slow), Hosted(headers=OPENAI, spread=0, **LARGE)
    assert await subflows.run(mixed, model=hosted) < 9


async def test_a_user_waits_little_behind_anothers_many_runs():
    async with Session(Hosted(headers=OPENAI, requests=30, spread=0)) as session:
        bulk = session.child(owner="bulk")
        for _ in range(30):
            await bulk.start(fan, 5)
        await anyio.sleep(60)
        assert await seconds_of(session.child(owner="other").run(fan, 1)) < 6 + 3 * 2


async def test_models_that_fall_back_on_each_other_never_wait_for_each_other():
    def down(request):
        raise ProviderError("no", status=400)

    first, second = Provider(down, quota_id=1), Provider(down, quota_id=2)
    first.fallbacks, second.fallbacks = [second], [first]

    async def both(ctx):
        return await ctx.wait([ctx.agent(f"job-{i}", "x", model=(first, second)[i % 2]) for i in range(100)])

    with anyio.fail_after(60):
        assert {result.error for result in await subflows.run(both, model=first)} == {"no"}


async def test_requests_leave_descriptors_free(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 256))
    model = Hosted(headers=OPENAI, spread=0, requests=10_000)
    async with Session(model) as session:
        id = await session.start(fan, 250)
        await anyio.sleep(5)
        assert session.workflows[id].limited_by == "open_files"
    assert 64 < model.peak <= 193


async def test_a_default_window_follows_the_width_and_a_given_one_holds():
    model = Hosted(headers=OPENAI, spread=0, requests=10_000)
    async with Session(model) as session:
        id = await session.start(lambda ctx: rows(ctx, 60, window=40))
        await anyio.sleep(5)
        assert session.workflows[id].limited_by == "window"
        await session.wait(id)
        assert model.peak == 40
        await session.run(rows, 250)  # the first 50 go alone
        assert model.peak == 200


@pytest.mark.parametrize(
    ("limits", "what"),
    [(Limits(), "rate_limit"), (Limits(max_concurrency=2), "max_concurrency"), (Limits(token_budget=9000), "budget")],
)
async def test_a_record_says_what_limits_its_run(limits, what):
    async with Session(Hosted(headers=OPENAI, requests=20, spread=0)) as session:
        id = await session.start(lambda ctx: ctx.wait([ctx.agent(f"job-{i}", "x") for i in range(40)]), limits=limits)
        await anyio.sleep(3)
        assert session.workflows[id].limited_by == what
        assert (await session.wait(id)).limited_by is None


async def test_confirm_cost_asks_before_a_wide_run_has_spent_much():
    model = Hosted(headers=OPENAI, spread=0, requests=10_000)
    model.costs["output"] = 4000  # $0.018 a job
    async with Session(model, limits=Limits(confirm_cost=1)) as session:
        id = await session.start(lambda ctx: ctx.wait([ctx.agent(f"job-{i}", "x") for i in range(300)]))
        record = await session.wait(id, until="paused")
        assert record.questions
        assert 0.018 * 16 < record.usage.cost <= 1.1


async def test_few_replies_are_cut_off_by_a_budget_before_their_length_is_known():
    class Long(Hosted):
        cut = 0

        async def complete(self, request):
            await super().complete(request)
            written = min(3000, request.max_output_tokens)
            self.cut += written < 3000
            return Reply("ok", usage=Usage(10, written), finish="length" if written < 3000 else "stop")

    async def short_prompts(ctx):
        return await ctx.wait([ctx.agent(f"job-{i}", "x") for i in range(200)])

    model = Long(headers=OPENAI, spread=0, requests=10_000)
    results = await subflows.run(short_prompts, model=model, limits=Limits(token_budget=700_000))
    assert (all(result.ok for result in results), model.cut <= 16) == (True, True)


@pytest.mark.parametrize(
    ("limit", "remaining", "reset", "rate"),
    [
        ("600", "10", "59s", 10), ("600", "10", "soon", 10), ("600", "10", "", 10), ("1000", "900", "2h46m40s", 0.01),
        ("-1", "-1", "0", None), ("0", "0", "0s", None), ("nan", "1", "", None), ("inf", "1", "", None),
        ("60", "61", "", None), ("60", "nan", "", None), ("many", "1", "", None), ("60", "", "", None),
    ],
)  # fmt: skip
async def test_only_sensible_headers_state_a_limit(limit, remaining, reset, rate):
    fields = {"limit": limit, "remaining": remaining, "reset": reset}
    limits = stated_limits({f"x-ratelimit-{field}-requests": value for field, value in fields.items()})
    assert [each.rate for each in limits.values()] == ([rate] if rate else [])


async def test_a_request_stalls_only_if_no_reply_ahead_of_it_grows():
    line, outcomes = Line(), {}

    async def send(name, at, first_word, words):
        async def body():
            await anyio.sleep(first_word - at)
            for _ in range(words):
                yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': 'word '}}]})}\n\n".encode()
                await anyio.sleep(1)

        await anyio.sleep(at)
        transfer = Transfer(ChatStream(Exchange(Request("a", "a", "x", []), "model", Abilities())), stall_timeout=10)
        transfer.line = line
        try:
            with transfer.running(lambda piece: None):
                await transfer.receive(Response(200, {}, body()))
        except Stalled:
            outcomes[name] = round(anyio.current_time() - began)

    began = anyio.current_time()
    async with anyio.create_task_group() as group:
        group.start_soon(send, "first", 0, 1, 30)
        group.start_soon(send, "queued", 0, 31, 30)
        group.start_soon(send, "lost", 35, 999, 1)
        group.start_soon(send, "passes it", 40, 40.5, 1)
    assert outcomes == {"lost": 50}

"""The model client by itself, and what it holds for a request that is still waiting for its turn."""

import sqlite3
import weakref
from contextlib import closing

import anyio
import pytest

import subflows
from subflows import LimitError, Limits, ProviderError, Request, Session
from subflows.agents.attachments import parts
from subflows.core.scheduling.ledgers import Ledger
from subflows.core.scheduling.slots import FlowGate, RootGate, Slot
from subflows.core.scheduling.tasks import current_tasks
from subflows.models.client import tokenizer
from subflows.models.client.callers import Caller, CallGroup
from subflows.models.client.client import ModelClient
from tests.models.provider import Provider, fan
from tests.models.test_outages import down_for

pytestmark = pytest.mark.anyio

HELD_UP = {
    "a stated rate": lambda: Provider(requests_per_minute=1),
    "stated tokens": lambda: Provider(lambda request: subflows.Reply("ok"), tokens_per_minute=1),
    "a 429": lambda: Provider(down_for(10**6, status=429, retry_after=100)),
    "an outage": lambda: Provider(down_for(10**6, status=503, retry_after=100)),
}


@pytest.mark.fake_clock
async def test_a_call_with_no_job_is_retried_priced_and_kept_within_its_budget():
    model, tasks, limits = Provider(down_for(2, status=503)), current_tasks(), Limits(token_budget=100)
    client, ledger = ModelClient(model), Ledger(limits)
    client.open(tasks)
    caller = Caller(limits, [ledger], Slot(tasks, FlowGate(RootGate(tasks, 1), 1, 0), 0), CallGroup())

    def request(prompt):
        return Request("call", "call", prompt, [{"role": "user", "content": prompt}])

    reply = await client.call(client.names.default, request("hi"), caller)
    assert (reply.usage, len(model.sent) > 1) == (subflows.Usage(3, 5, pytest.approx(23e-6)), True)
    assert (ledger.charged[0], caller.slot.is_held) == (8, False)
    with pytest.raises(LimitError, match="budget exceeded"):
        await client.call(client.names.default, request("word " * 100), caller)


@pytest.mark.parametrize("make_model", HELD_UP.values(), ids=list(HELD_UP))
async def test_a_crash_would_charge_nothing_for_requests_that_wait(make_model, tmp_path):
    model, settled = make_model(), anyio.Event()

    def on_event(event):
        if event.type in ("job.ended", "job.retrying") and event.path == "job-0":
            settled.set()

    limits = Limits(cost_budget=10, max_output_tokens=1000, max_concurrency=1)
    async with Session(model, store=tmp_path / "runs.db", limits=limits, on_event=on_event) as session:
        id = await session.start(fan, 200)
        await settled.wait()
        await anyio.wait_all_tasks_blocked()
        await session.inspect(id)
        with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
            (charged,) = db.execute("SELECT json_extract(data, '$.charged[1]') FROM runs").fetchone()
        assert len(model.sent) <= 3
        assert charged < 0.0045 * len(model.sent)


@pytest.mark.fake_clock
@pytest.mark.parametrize(
    ("make_model", "limits"),
    [*((make, None) for make in HELD_UP.values()), (lambda: Provider(latency=100), Limits(token_budget=5000))],
    ids=[*HELD_UP, "a budget"],
)
async def test_a_request_that_waits_holds_no_copy_of_its_attachments(make_model, limits, monkeypatch):
    class Messages(list):
        pass

    copies, expand = [], parts.expand

    async def watched(*arguments):
        request, cuts = await expand(*arguments)
        request.messages = Messages(request.messages)
        copies.append(weakref.ref(request.messages))
        return request, cuts

    async def flow(ctx):
        handles = [ctx.agent(f"job-{i}", "Read.", attachments=b"manual " * 1000) for i in range(200)]
        await anyio.sleep(10)
        kept = {id(request.messages) for _, request in model.sent}  # by this test's model
        alive = [copy for copy in copies if copy() is not None and id(copy()) not in kept]
        waiting = [handle for handle in handles if handle.result is None]
        for handle in waiting:
            handle.cancel()
        return len(alive), len(waiting) > 190, len(copies) > 0

    async def count_at_once(texts):  # the fake clock would run on while a thread counts
        return tokenizer.Count(1000, 7000, 0, 0)

    monkeypatch.setattr(parts, "expand", watched)
    monkeypatch.setattr(tokenizer, "count", count_at_once)
    model = make_model()
    assert await subflows.run(flow, model=model, limits=limits) == (0, True, True)


@pytest.mark.fake_clock
async def test_an_outage_of_one_model_holds_none_of_the_budget_that_another_needs():
    def refuse(request):
        raise ProviderError("down", status=503)

    async def flow(ctx):
        stuck = [ctx.agent(f"stuck-{i}", "x", model=down) for i in range(50)]
        results = await fan(ctx, 20)
        for handle in stuck:
            handle.cancel()
        return results

    down, began = Provider(refuse), anyio.current_time()
    results = await subflows.run(flow, model=Provider(), limits=Limits(token_budget=2000))
    assert (all(result.ok for result in results), anyio.current_time() - began < 5) == (True, True)

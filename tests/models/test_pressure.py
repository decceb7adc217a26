"""Fan-outs over real HTTP: budgets, faults, cancelling and keys.

Each runs at full size on a few formats, and small on the rest. SUBFLOWS_TEST_FULL=1 runs all at full size.
"""

import logging
import os
import random
from collections import Counter, defaultdict

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import subflows
from subflows import Limits, Session
from tests.models.clients import CLASSES, HOSTED, KEY, model_on, number_in
from tests.models.servers import Anthropic, Direct, Fail, Gemini, OpenAI, Say, Silence

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("provider", HOSTED)]

FULL = bool(os.environ.get("SUBFLOWS_TEST_FULL"))
PRICES = {OpenAI: (0.15e-6, 0.6e-6), Anthropic: (3e-6, 15e-6), Gemini: (0.3e-6, 2.5e-6), Direct: (1e-6, 4e-6)}
PRICES |= dict.fromkeys(CLASSES, PRICES[Direct])


async def fan_out(ctx, count):
    return await ctx.wait([ctx.agent(f"job-{number}", f"Count to #{number}.") for number in range(count)])


@pytest.mark.parametrize("budget", ["token_budget", "cost_budget"])
async def test_a_budget_is_never_passed_and_mostly_used(provider, budget, anyio_backend):
    chosen = (provider, budget, anyio_backend[0]) == (Anthropic, "cost_budget", "trio")
    jobs = 500 if FULL or chosen or provider is Direct else 30
    per_input, per_output = (1, 1) if budget == "token_budget" else PRICES[provider]
    limit = jobs * (10 * per_input + 60 * per_output)  # about three fifths of what the jobs would use

    def answer(received):
        return Say("Done.", usage=(14, random.Random(number_in(received)).randint(20, 200)))

    with provider(answer) as server:
        model = model_on(server, price=PRICES[provider] if provider in CLASSES else None)
        async with Session(model, limits=Limits(max_concurrency=64, **{budget: limit})) as session:
            results = await session.run(fan_out, jobs)
            [record] = session.workflows.values()
    billed = sum(read * per_input + written * per_output for read, written in server.bills)
    assert 0.8 * limit <= billed <= limit
    usage = record.usage
    assert billed == pytest.approx(usage.cost if budget == "cost_budget" else usage.input_tokens + usage.output_tokens)
    assert {result.error_kind for result in results} == {None, "budget"}


async def test_when_one_call_in_five_fails_all_complete_and_no_text_is_doubled(provider, anyio_backend, monkeypatch):
    jobs = 300 if FULL or provider is Direct or (provider, anyio_backend[0]) == (Gemini, "asyncio") else 30
    if not FULL:
        monkeypatch.setattr("subflows.models.client.retries.back_off", lambda tries, clock: 0.01)
    tries, faults, heard = Counter(), [], defaultdict(str)

    def answer(received):
        number = number_in(received)
        tries[number] += 1
        chance = random.Random(f"{number} {tries[number]}")
        if chance.random() >= 0.2:
            return Say(["One, ", "two, ", f"{number}."])
        halves = [Say(["One, ", "tw"], cut="reset"), Say("One, ", cut="eof"), Say("Uno, ", cut="error")]
        faults.append(fault := chance.choice([Fail(500), Silence(hang_up=True), *halves]))
        return fault

    with provider(answer) as server:
        async with Session(model_on(server), limits=Limits(max_concurrency=64)) as session:
            retries = 0
            async for event in session.events(id := await session.start(fan_out, jobs)):
                retries += event.type == "job.retrying"
                if event.type == "text":
                    heard[event.path] = ("" if event.data.get("reset") else heard[event.path]) + event.data["text"]
            results = session.workflows[id].result
    expected = {f"job-{number}": f"One, two, {number}." for number in range(jobs)}
    assert [result.unwrap() for result in results] == list(expected.values())
    assert heard == expected
    assert len(server.requests) - jobs == retries == len(faults) > jobs / 10


async def test_cancel_all_closes_every_connection_and_nothing_follows(provider):
    jobs, slots = (500, 64) if FULL or provider is Direct else (40, 12)

    def answer(received):
        return [Silence(), Say("Half", cut="stall"), Silence(), Say(cut="stall")][number_in(received) % 4]

    with provider(answer) as server:
        async with Session(model_on(server), limits=Limits(max_concurrency=slots)) as session:
            for _ in range(2):
                await session.start(fan_out, jobs // 2)
            await server.until_requests(slots)
            await session.cancel_all()
            await server.until_disconnected()
    assert len(server.requests) == slots


async def test_an_echoed_key_is_in_no_record_event_log_trace_or_store(provider, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    spans, tracer = InMemorySpanExporter(), TracerProvider()
    tracer.add_span_processor(SimpleSpanProcessor(spans))
    options = {"store": tmp_path / "runs.db", "traces": subflows.Traces(tracer, content=True)}

    async def main(ctx):
        (await fan_out(ctx, 20))[0].unwrap()

    with provider(Fail(429, f"{KEY} is busy", {"Retry-After": "0"}), Fail(401, f"{KEY} is wrong")) as server:
        async with Session(model_on(server), limits=Limits(max_concurrency=1), **options) as session:
            id = await session.start(main)
            events = [event async for event in session.events(id)]
            record = await session.inspect(id)
    assert len(server.requests) == 2  # the queued jobs failed unsent
    places = {
        "record": repr([record, record.error, *record.jobs]),
        "events": repr([event.data for event in events]),
        "traces": "".join(span.to_json() for span in spans.get_finished_spans()),
        "store": b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file()).decode("latin-1"),
        "log": caplog.text + "".join(capfd.readouterr()),
    }
    assert [place for place, text in places.items() if KEY in text] == []
    assert all("[hidden] is wrong" in places[place] for place in ("record", "events", "store"))
    assert "chat" in places["traces"]

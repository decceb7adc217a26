import itertools
import math
import random

import anyio
import pytest

import subflows
from subflows import Limits, ProviderError, Reply, Session
from subflows.testing import FakeModel
from tests.models.provider import Provider, fan

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]


def failing(times, **fault):
    left = itertools.count()

    def behave(request):
        if next(left) < times:
            raise ProviderError("it broke", **fault)
        return 5

    return behave


@pytest.mark.parametrize(
    ("fault", "requests"),
    [({"status": 408}, 3), ({"status": 429}, 3), ({"status": 529}, 3), ({"retry": True}, 3), ({"status": 400}, 1),
     ({"status": 401}, 1), ({"status": 429, "lasting": True}, 1), ({"status": 503, "retry_after": 86400}, 1)],
)  # fmt: skip
async def test_only_passing_faults_are_retried(fault, requests):
    model = Provider(failing(2, **fault))
    (result,) = await subflows.run(fan, 1, model=model)
    assert (len(model.sent), result.error_kind) == (requests, None if requests == 3 else "provider")


@pytest.mark.parametrize("status", [429, 500])
async def test_retries_back_off_honour_retry_after_and_end(status):
    model, events = Provider(failing(99, status=status, retry_after=3)), []
    (result,) = await subflows.run(fan, 1, model=model, limits=Limits(max_retries=4), on_event=events.append)
    times = [time for time, _ in model.sent]
    assert (result.error, len(times), [event.type for event in events].count("job.retrying")) == ("it broke", 5, 4)
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= 3 - 1e-6


async def test_a_fakes_failure_is_never_retried():
    fake = FakeModel(failing(1, status=500))
    assert ((await subflows.run(fan, 1, model=fake))[0].ok, len(fake.requests)) == (False, 1)


async def test_one_429_stops_every_child_session_on_that_model_and_frees_its_slot():
    limited, other = Provider(failing(1, status=429, retry_after=30)), Provider()
    async with Session(limited, limits=Limits(max_concurrency=1)) as root:
        first = await root.start(fan, 1)
        await anyio.wait_all_tasks_blocked()
        await root.run(lambda ctx: ctx.agent("other", "x", model=other))
        await root.child().run(lambda ctx: ctx.agent("queued", "x", timeout=1))
        await root.wait(first)
    began = limited.sent[0][0]
    assert other.sent[0][0] - began < 1
    assert [time - began >= 30 for time, _ in limited.sent] == [False, True, True]


def fixed_window(rate):
    counts = {}

    def wait(now):
        counts[int(now)] = counts.get(int(now), 0) + 1
        return 0 if counts[int(now)] <= rate else 1 - now % 1

    return wait


def sliding_window(rate):
    times = [-math.inf] * rate

    def wait(now):
        if now - times[-rate] < 1:
            return times[-rate] + 1 - now
        times.append(now)
        return 0

    return wait


def bucket(rate, size=None):
    size = size or rate
    level, last = size, None

    def wait(now):
        nonlocal level, last
        level, last = min(size, level + (now - (now if last is None else last)) * rate), now
        if level < 1:
            return (1 - level) / rate
        level -= 1
        return 0

    return wait


@pytest.mark.parametrize(
    ("limiter", "least"),
    [(fixed_window, 14), (sliding_window, 14), (bucket, 14), (lambda rate: bucket(rate, 5), 14.75)],
)
@pytest.mark.parametrize("header", [lambda wait: wait, math.ceil, lambda wait: None], ids=["exact", "whole", "none"])
@pytest.mark.parametrize(("slots", "latency"), [(16, 0.01), (64, 0.2)])
async def test_300_jobs_at_20_a_second_waste_few_requests_and_little_time(limiter, least, header, slots, latency):
    allows, began = limiter(20), anyio.current_time()

    def behave(request):
        if wait := allows(anyio.current_time() - began):
            raise ProviderError("slow down", status=429, retry_after=header(wait))
        return 5

    model = Provider(behave, latency)
    results = await subflows.run(fan, 300, model=model, limits=Limits(max_concurrency=slots))
    assert all(result.ok for result in results)
    assert (len(model.sent) < 375, anyio.current_time() - began < 1.3 * least) == (True, True)


async def test_a_client_that_is_slow_to_send_and_read_still_learns_the_rate():
    allows, processor, began = sliding_window(20), anyio.Lock(), anyio.current_time()

    class Busy:
        async def complete(self, request):
            async with processor:
                await anyio.sleep(0.009)
            refused = allows(anyio.current_time())
            async with processor:
                await anyio.sleep(0.006)
            if refused:
                raise ProviderError("slow down", status=429, retry_after=1)
            return Reply("ok")

    assert all(result.ok for result in await subflows.run(fan, 300, model=Busy()))
    assert anyio.current_time() - began < 1.3 * 14


async def test_the_pace_recovers_once_the_limit_is_gone():
    model = Provider(failing(1, status=429, retry_after=1), latency=1)
    await subflows.run(fan, 1000, model=model)
    times = [time for time, _ in model.sent]
    assert times[-1] - times[-160] < 11


async def test_a_bad_key_fails_the_queued_jobs_unsent_and_a_later_run_tries_again():
    model = Provider(failing(4, status=401))
    async with Session(model, limits=Limits(max_concurrency=4)) as session:
        assert {result.error for result in await session.run(fan, 100)} == {"it broke"}
        assert len(model.sent) <= 4
        model.behave = lambda request: 5
        assert (await session.run(fan, 1))[0].ok


async def test_requests_and_tokens_a_minute_are_kept():
    by_requests, by_tokens = Provider(requests_per_minute=30), Provider(lambda r: 50, tokens_per_minute=1000)
    for model in (by_requests, by_tokens):
        assert all(
            result.ok for result in await subflows.run(fan, 40, model=model, limits=Limits(max_output_tokens=50))
        )
    times = [time for time, _ in by_requests.sent]
    assert [later - earlier for earlier, later in itertools.pairwise(times)] == pytest.approx([2] * 39, abs=0.02)
    times = [time for time, _ in by_tokens.sent]
    busiest = max(sum(start <= time < start + 60 - 1e-6 for time in times) for start in times)
    assert 700 < busiest * by_tokens.tokens / 40 <= 1000


async def test_a_fallback_takes_over_after_a_few_tries():
    spare = Provider()
    model = Provider(failing(99, status=503), fallbacks=[Provider(failing(99, status=400)), spare])
    assert (await subflows.run(fan, 1, model=model))[0].ok
    assert (len(model.sent), len(spare.sent)) == (3, 1)


async def test_a_failed_workflow_sends_no_retry():
    async def flow(ctx):
        ctx.agent("a", "x")
        await anyio.sleep(1)
        raise KeyError

    model, began = Provider(failing(1, status=500, retry_after=100)), anyio.current_time()
    with pytest.raises(KeyError):
        await subflows.run(flow, model=model)
    assert (len(model.sent), anyio.current_time() - began) == (1, pytest.approx(1))


class Streaming:
    """Streams each try's pieces, and breaks off in all tries but the last."""

    def __init__(self, tries):
        self.tries = {}
        self.script = tries

    async def complete(self, request):
        number = self.tries[request.path] = self.tries.get(request.path, -1) + 1
        request.stream("reasoning", "Hm.")
        for piece in self.script[number]:
            request.stream("text", piece)
            await anyio.sleep(random.random())
        if number + 1 < len(self.script):
            raise ProviderError("the stream broke off", retry=True)
        return Reply("".join(self.script[number]))


def heard(events, type, path):
    text = ""
    for event in events:
        if (event.type, event.path) == (type, path):
            text = event.data["text"] if event.data.get("reset") else text + event.data["text"]
    return text


@pytest.mark.parametrize(
    ("tries", "resets"),
    [
        ([["Hel", "lo"]], False),
        ([["Hel", "l"], ["H"], ["He", "llo"]], False),
        ([["Hel", "p"], ["He", "llo"]], True),
        ([["Hello", " there"], ["Hello"]], True),
    ],
)
async def test_every_reader_hears_each_answer_once_however_it_was_retried(tries, resets):
    called, quick, slow = [], [], []

    async def read(id, into, pause):
        async for event in session.events(id):
            into.append(event)
            await anyio.sleep(pause)

    async with Session(Streaming(tries), on_event=called.append) as session, anyio.create_task_group() as group:
        id = await session.start(fan, 3)
        group.start_soon(read, id, quick, 0)
        group.start_soon(read, id, slow, 0.7)
        await session.wait(id)
        late = [event async for event in session.events(id)]
    for events in (called, quick, slow, late):
        for path in ("job-0", "job-1", "job-2"):
            assert (heard(events, "text", path), heard(events, "reasoning", path)) == ("Hello", "Hm.")
            assert [event.type for event in events if event.path == path][-1] == "job.ended"
        assert any("reset" in event.data for event in events) == resets
    assert len(called) == len(quick) > len(late)

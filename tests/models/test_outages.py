"""The circuit breaker: a queue waits while its provider answers nobody, and never for one request's own failure."""

import anyio
import pytest

import subflows
from subflows import Limits, ProviderError, Session
from tests.models.provider import Provider, fan

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]

OUTAGES = {
    "503": {"status": 503},
    "503 with a wait": {"status": 503, "retry_after": 20},
    "unreachable": {"retry": True, "billed": False},
    "429": {"status": 429},
    "429 with a wait": {"status": 429, "retry_after": 20},
}
every_outage = pytest.mark.parametrize("fault", OUTAGES.values(), ids=list(OUTAGES))


def down_for(seconds, **fault):
    end = anyio.current_time() + seconds

    def behave(request):
        if anyio.current_time() < end:
            raise ProviderError("it is down", **fault)
        return 5

    return behave


def refusing(names, **fault):
    def behave(request):
        if request.name in names:
            raise ProviderError(f"not {request.name}", **fault)
        return 5

    return behave


def failed(results):
    return {result.name for result in results if not result.ok}


@every_outage
@pytest.mark.parametrize("jobs", [1, 2, 500])
async def test_an_outage_fails_no_job_and_is_probed_by_few_requests(fault, jobs):
    model, began = Provider(down_for(300, **fault), latency=1), anyio.current_time()
    assert failed(await subflows.run(fan, jobs, model=model)) == set()
    assert len(model.sent) - jobs < 100
    assert anyio.current_time() - began < 300 + 35 + 1.2 * jobs / 16


@every_outage
async def test_only_one_request_probes_at_a_time(fault):
    model = Provider(down_for(300, **fault))
    async with Session(model) as session:
        await session.start(fan, 200)
        await anyio.sleep(30)
        model.peak, before = 0, len(model.sent)
        await anyio.sleep(200)
        assert (model.peak, len(model.sent) > before + 3) == (1, True)


@every_outage
@pytest.mark.parametrize("jobs", [1, 200])
@pytest.mark.parametrize("timeout", [3, 600])
async def test_the_queue_fails_together_at_the_outage_timeout(fault, jobs, timeout):
    model, began = Provider(down_for(10**6, **fault)), anyio.current_time()
    limits = None if timeout == 600 else Limits(outage_timeout=timeout)
    results = await subflows.run(fan, jobs, model=model, limits=limits)
    said = f"Provider answered no request for {timeout} s (outage_timeout). The last error: it is down"
    assert {(result.error_kind, result.error) for result in results} == {("provider", said)}
    assert anyio.current_time() - began == pytest.approx(timeout, abs=0.1)
    assert len(model.sent) < 100


async def test_a_run_that_comes_late_waits_its_own_time():
    async with Session(Provider(down_for(150, status=503)), limits=Limits(outage_timeout=100)) as root:
        early = await root.start(fan, 20)
        await anyio.sleep(90)
        assert failed(await root.child().run(fan, 20)) == set()
        assert len(failed((await root.wait(early)).result)) == 20


@pytest.mark.parametrize(("retries", "requests"), [(0, 50), (2, 150)])
async def test_a_max_retries_that_the_user_set_comes_first(retries, requests):
    model, began = Provider(down_for(10**6, status=503)), anyio.current_time()
    results = await subflows.run(fan, 50, model=model, limits=Limits(max_retries=retries))
    assert ({result.error for result in results}, len(model.sent)) == ({"it is down"}, requests)
    assert anyio.current_time() - began < 5


async def test_a_user_who_asks_for_endless_retries_outlasts_any_outage():
    model = Provider(down_for(5000, status=503))
    assert failed(await subflows.run(fan, 50, model=model, limits=Limits(max_retries=None))) == set()


async def test_a_fallback_takes_the_queue_at_once_and_gives_it_back():
    spare = Provider(latency=1)
    model = Provider(down_for(20, status=503), latency=1, fallbacks=[spare])
    began = anyio.current_time()
    assert failed(await subflows.run(fan, 1000, model=model)) == set()
    assert (300 < len(spare.sent) < 650, len(model.sent) + len(spare.sent) < 1050) == (True, True)
    assert anyio.current_time() - began < 70


async def test_an_outage_that_may_be_billed_is_not_waited_out():
    model = Provider(down_for(10**6, retry=True, billed=True))
    assert (len(failed(await subflows.run(fan, 1, model=model))), len(model.sent)) == (1, 9)


async def test_a_probe_that_hangs_or_is_cancelled_is_replaced():
    class Hanging:
        def __init__(self):
            self.sent = []

        async def complete(self, request):
            self.sent.append(request.name)
            if len(self.sent) <= 3:
                raise ProviderError("down", status=503)
            if len(self.sent) <= 5:
                await anyio.sleep_forever()
            return subflows.Reply("ok")

    async def flow(ctx):
        handles = {f"job-{i}": ctx.agent(f"job-{i}", "x") for i in range(10)}
        await anyio.sleep(10)
        handles.pop(model.sent[3]).cancel()
        await anyio.sleep(1)
        hanging = handles.pop(model.sent[4])
        results = await ctx.wait(handles.values())
        hanging.cancel()
        return results

    model, began = Hanging(), anyio.current_time()
    results = await subflows.run(flow, model=model, limits=Limits(max_concurrency=3))
    assert ([result.ok for result in results], anyio.current_time() - began) == ([True] * 8, pytest.approx(70, abs=1))


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize("bad", [{"job-0"}, {"job-0", "job-1", "job-2", "job-3"}, {f"job-{i}" for i in range(50, 150)}])
async def test_a_403_is_its_own_jobs_failure(bad, slots):
    model = Provider(refusing(bad, status=403, lasting=True))
    assert failed(await subflows.run(fan, 200, model=model, limits=Limits(max_concurrency=slots))) == bad


async def test_a_key_that_is_forbidden_everything_is_not_tried_for_every_job():
    model = Provider(down_for(10**6, status=403, lasting=True))
    assert (len(failed(await subflows.run(fan, 200, model=model))), len(model.sent) <= 32) == (200, True)


async def test_one_401_among_answers_is_its_own_jobs_failure():
    assert failed(await subflows.run(fan, 200, model=Provider(refusing({"job-3"}, status=401)))) == {"job-3"}


async def test_a_request_that_always_gets_500_spends_its_own_retries_and_holds_up_no_other():
    model, began = Provider(refusing({"job-0"}, status=500), latency=0.1), anyio.current_time()
    results = await subflows.run(fan, 200, model=model)
    assert (failed(results), results[0].error, len(model.sent)) == ({"job-0"}, "not job-0", 199 + 9)
    assert max(time for time, request in model.sent if request.name != "job-0") - began < 1.5


@pytest.mark.parametrize("fault", [{"status": 401}, {"status": 403, "lasting": True}, {"status": 500}])
async def test_one_users_refusals_neither_fail_nor_delay_another(fault):
    async def bad(ctx):
        return await ctx.wait([ctx.agent(f"bad-{i}", "x") for i in range(50)])

    model = Provider(refusing({f"bad-{i}" for i in range(50)}, **fault))
    async with Session(model, limits=Limits(max_concurrency=2)) as root:
        for head_start in (0, 30):
            await root.child().start(bad)
            await anyio.sleep(head_start)
            began = anyio.current_time()
            assert failed(await root.child().run(fan, 20)) == set()
            assert anyio.current_time() - began < 2


async def test_a_breaker_that_nobody_has_used_for_a_while_is_closed():
    model = Provider(down_for(50, status=503), latency=10)
    async with Session(model) as session:
        assert len(failed(await session.run(fan, 16, limits=Limits(outage_timeout=5)))) == 16
        await anyio.sleep(100)
        began = anyio.current_time()
        await session.run(fan, 16)
        assert anyio.current_time() - began == pytest.approx(10)

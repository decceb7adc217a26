import dataclasses

import pytest

import subflows
from subflows import Limits, ProviderError, Reply, Session, Usage, UsageError, WrapperModel
from subflows.agents.batches import batches
from subflows.models.client.client import ModelClient
from subflows.models.configs import NotStorable
from subflows.models.traits import ModelTraits
from subflows.testing import FakeModel
from tests.models.batch_server import FULL_PRICE, BatchServer

pytestmark = pytest.mark.anyio


class Echo:
    name = "echo"
    price = (1e-6, 1e-6)

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.calls = 0

    async def complete(self, request):
        self.calls += 1
        return Reply(f"re: {request.messages[-1]['content']}", usage=Usage(10, 10))


class Down(Echo):
    async def complete(self, request):
        raise ProviderError("down", status=400, billed=False)


class Redact(WrapperModel):
    async def complete(self, request):
        messages = [{**message, "content": message["content"].replace("secret", "x")} for message in request.messages]
        reply = await super().complete(dataclasses.replace(request, messages=messages))
        return dataclasses.replace(reply, text=reply.text + "!")


class Cheap(WrapperModel):
    price = (1e-9, 1e-9)


async def ask(ctx):
    return await ctx.agent("a", "a secret")


async def text(ctx):
    return (await ask(ctx)).unwrap()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(batches, "GATHER_SECONDS", 0.01)
    monkeypatch.setattr(batches, "POLL_SECONDS", (0.02, 0.02))
    with BatchServer("anthropic") as server:
        yield server


@pytest.mark.parametrize("batch", [False, True])
def test_a_wrapper_has_the_traits_of_its_model(batch):
    options = {"price": (1, 2), "requests_per_minute": 5, "fallbacks": ["local"], "max_tokens": 9, "top_k": 3}
    model = subflows.Anthropic("claude-sonnet-5-5", api_key="key", batch=batch, **options)
    assert ModelTraits.of(WrapperModel(WrapperModel(model))).config() == model.config()
    own, wrapped = ModelTraits.of(model), ModelTraits.of(Redact(WrapperModel(model)))
    assert dataclasses.replace(wrapped, answered_by=(), own_server=False, config=own.config) == own
    with pytest.raises(NotStorable, match="Redact"):
        wrapped.config()


def test_a_wrapper_takes_a_name_and_refuses_what_is_no_model():
    assert WrapperModel("anthropic/claude-sonnet-5-5").name == "anthropic/claude-sonnet-5-5"
    with pytest.raises(UsageError, match="a model is a name"):
        WrapperModel(Echo)


async def test_a_batch_goes_through_every_wrapper(server):
    result = await subflows.run(ask, model=Redact(Redact(server.model())), limits=Limits(cost_budget=1))
    assert (result.output, server.sizes) == ("re: a x!!", [1])
    assert result.usage.cost == pytest.approx(FULL_PRICE / 2)


async def test_a_wrapper_may_answer_in_place_of_a_batch(server):
    class Canned(WrapperModel):
        async def complete(self, request):
            return Reply("canned", usage=Usage(1, 1, 0.5))

    result = await subflows.run(ask, model=Canned(server.model()))
    assert (result.output, result.usage.cost, server.sizes) == ("canned", 0.5, [])


async def test_a_batch_takes_one_request_from_a_call(server):
    class Twice(WrapperModel):
        async def complete(self, request):
            await super().complete(request)
            return await super().complete(request)

    result = await subflows.run(ask, model=Twice(server.model()))
    assert "a second request" in result.error
    assert result.usage.cost == pytest.approx(server.bill)


async def test_the_wrapped_models_fallbacks_go_through_the_wrapper_and_its_own_do_not(server):
    assert await subflows.run(text, model=Redact(Redact(Down(fallbacks=[Echo()])))) == "re: a x!!"
    assert await subflows.run(text, model=Redact(Down(fallbacks=[server.model()]))) == "re: a x!"
    assert server.sizes == [1]
    wrapper = Redact(Down())
    wrapper.fallbacks = [Echo()]
    assert await subflows.run(text, model=wrapper) == "re: a secret"


async def test_a_recording_answers_inside_its_wrapper():
    class Recording(FakeModel):
        async def play_back(self, request, fingerprint):
            return Reply(f"{fingerprint.partition(':')[0]}: {request.messages[-1]['content']}")

    assert await subflows.run(text, model=Redact(Redact(Recording()))) == "agent: a x!!"


async def test_a_wrappers_price_goes_before_the_cost_that_its_model_reports(server):
    for model, share in (Echo(), 1), (FakeModel(), 1), (server.model(), 0.5):
        usage = (await subflows.run(ask, model=Redact(Cheap(model)), limits=Limits(cost_budget=1e-5))).usage
        assert usage.cost == pytest.approx((usage.input_tokens + usage.output_tokens) * 1e-9 * share)
        assert usage.cost > 0


async def test_stored_results_are_served_unless_the_wrapper_may_change_them(tmp_path):
    class Renamed(WrapperModel):
        name = "other"

    model, store = Echo(), tmp_path / "runs.db"
    async with Session(model, store=store) as session:
        first = (await session.wait(await session.start(text))).id
    for wrapper, calls in (WrapperModel, 0), (Cheap, 0), (Redact, 1), (Renamed, 1):
        model.calls = 0
        await subflows.run(text, model=wrapper(model), store=store, reuse=first)
        assert model.calls == calls


async def test_a_stored_conversation_is_not_continued_past_its_wrapper(tmp_path):
    public, store = Echo(own_server=False), tmp_path / "runs.db"
    first = await subflows.run(ask, model=Redact(public), store=store)

    async def go_on(ctx):
        return await ctx.agent("b", "more", resume=first.id)

    assert "Give that model" in (await subflows.run(go_on, model=public, store=store)).error
    assert (await subflows.run(go_on, model=Redact(public), store=store)).ok


def test_a_model_that_the_environment_names_is_that_model(monkeypatch):
    monkeypatch.setenv("SUBFLOWS_MODEL", "anthropic/claude-sonnet-5-5")
    default = ModelClient(None).names.default
    assert type(default.model) is subflows.Anthropic
    assert default.traits.cache_rules is not None

"""Which model a name means, and which server may see a conversation."""

import pytest

import subflows
from subflows import LiteLLM, OpenAICompatible, Profile, Session
from subflows.models.client.endpoints import Endpoints
from subflows.testing import FakeModel
from tests.models.provider import Provider

pytestmark = pytest.mark.anyio

NAME = "openai/gpt-4o"


@pytest.fixture
def public(monkeypatch):
    """Stands for the provider that any bare name leads to."""
    model = Provider(latency=0.002, name=NAME, own_server=False)
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: model)
    return model


def private(name=NAME):
    return Provider(latency=0.002, name=name)


def ask(**options):
    async def flow(ctx):
        return await ctx.agent("a", "secret", **options)

    return flow


async def test_a_model_passed_to_one_call_serves_no_other_by_its_name(public):
    mine = private()
    async with Session(Provider()) as root:
        await root.child().run(ask(model=mine))
        await root.child().run(ask(model=NAME))
        await root.run(ask(model=NAME))
    assert (len(mine.sent), len(public.sent)) == (1, 2)


async def test_a_fallback_passed_to_one_call_serves_no_other_by_its_name(public):
    def refuse(request):
        raise subflows.ProviderError("no", status=400)

    spare = private()
    async with Session(Provider()) as root:
        await root.child().run(ask(model=Provider(refuse, fallbacks=[spare])))
        await root.child().run(ask(model=NAME))
    assert (len(spare.sent), len(public.sent)) == (1, 1)


@pytest.mark.parametrize("where", ["session", "profile"])
async def test_the_session_and_its_profiles_give_a_name_its_meaning(public, where):
    mine = private()
    session = Session(mine) if where == "session" else Session(Provider(), profiles=[Profile("p", model=mine)])
    async with session:
        await session.child().run(ask(model=NAME))
    assert (len(mine.sent), public.sent) == (1, [])


@pytest.mark.parametrize("name", [NAME, "gpt-4o"])
@pytest.mark.parametrize("where", ["call", "session", "profile"])
async def test_a_private_conversation_never_goes_to_the_public_provider_of_that_name(public, tmp_path, where, name):
    store, mine = tmp_path / "runs.db", private(name)
    options = {"call": {"model": mine}, "session": {}, "profile": {"profile": "p"}}[where]
    first = await subflows.run(
        ask(**options),
        model=mine if where == "session" else Provider(),
        profiles=[Profile("p", model=mine)],
        store=store,
    )
    refused = await subflows.run(ask(resume=first.id), model=NAME, store=store)
    assert f"talked to {name} on a server of your choosing" in refused.error
    assert public.sent == []

    again = private(name)
    await subflows.run(ask(resume=first.id, model=again), model=NAME, store=store)
    await subflows.run(ask(resume=first.id), model=again, store=store)
    assert ([len(request.messages) for _, request in again.sent], public.sent) == ([3, 3], [])
    assert (await subflows.run(ask(resume=first.id), model=FakeModel(), store=store)).ok
    assert (await subflows.run(ask(resume=first.id, model=NAME), model=NAME, store=store)).ok  # the user's own choice


async def test_a_public_conversation_is_continued_by_its_models_name(public, tmp_path):
    first = await subflows.run(ask(model=NAME), model=Provider(), store=tmp_path / "runs.db")
    await subflows.run(ask(resume=first.id), model=Provider(), store=tmp_path / "runs.db")
    assert [len(request.messages) for _, request in public.sent] == [1, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda key="a" * 9, port=1, **options: LiteLLM(
            NAME, api_key=key, api_base=f"http://127.0.0.1:{port}", **options
        ),
        lambda key="a" * 9, port=1, **options: OpenAICompatible(
            NAME, api_key=key, base_url=f"http://127.0.0.1:{port}", **options
        ),
    ],
)
async def test_models_share_a_limiter_and_a_breaker_only_with_the_same_key_and_address(make):
    endpoints = Endpoints()
    endpoints.tasks = subflows.core.scheduling.tasks.current_tasks()
    models = [make(), make(temperature=1), make(key="b" * 9), make(port=2), make(extra_headers={"x-org": "b"})]
    first, *others = map(endpoints.get, models)
    assert [(each.limiter is first.limiter, each.breaker is first.breaker) for each in others] == [
        (True, True),
        (False, False),
        (False, False),
        (False, False),
    ]

"""Whatever several child sessions do at once, no key, address, prompt or failure crosses between them."""

import json
import re
from contextlib import ExitStack

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import Limits, OpenAICompatible, ProviderError, Reply, Session, UsageError
from tests.models.servers import Direct, Fail, Say
from tests.simulation.clocks import fake_clock_options

NAME = "openai/gpt-4o"
FAULTS = {
    "bad key": {"status": 401},
    "forbidden": {"status": 403, "lasting": True},
    "bad request": {"status": 400},
    "server error": {"status": 500},
    "overloaded": {"status": 529, "retry_after": 300},
}


class Server:
    """Echoes the prompt, in its answers and its errors. A prompt that names a fault gets it."""

    own_server = True

    def __init__(self, name, secret="", fault=None):
        self.name, self.secret, self.fault = name, secret, fault
        self.seen = []

    async def complete(self, request):
        self.seen.append(str(request.messages))
        await anyio.sleep(0.1)
        if fault := self.fault or FAULTS.get(request.prompt.partition(": ")[2]):
            raise ProviderError(f"{self.secret} refused {request.prompt}", **fault)
        return Reply(f"{self.secret} says {request.prompt}")


USERS = st.lists(
    st.fixed_dictionaries(
        {
            "arrives": st.sampled_from([0, 0.05, 5, 700]),
            "own_fault": st.sampled_from([None, None, {"status": 429, "retry_after": 800}, *FAULTS.values()]),
            "shared_fault": st.sampled_from([None, None, *FAULTS]),
            "routes": st.lists(st.sampled_from(["session", "name", "own", "steal"]), min_size=1, max_size=8),
        }
    ),
    min_size=2,
    max_size=4,
)


def users_in(text):
    return {int(number) for number in re.findall(r"user-(\d)", text)}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=100)
@given(users=USERS, slots=st.sampled_from([1, 3, 16]))
def test_nothing_crosses_between_child_sessions(backend, users, slots):
    shared, public = Server("shared"), Server(NAME)
    own = [Server(NAME, f"key-of-user-{number}", user["own_fault"]) for number, user in enumerate(users)]
    conversations = {}

    async def flow(ctx, number):
        user, handles = users[number], []
        for index, route in enumerate(user["routes"]):
            fault = None if route == "own" else user["shared_fault"]
            options = {"session": {}, "name": {"model": NAME}, "own": {"model": own[number]}}.get(route)
            if options is not None:
                handles.append(ctx.agent(f"{route}-{index}", f"user-{number}: {fault}", **options))
                continue
            for id in [id for id, owner in conversations.items() if owner != number]:
                with pytest.raises(UsageError, match="unknown conversation"):
                    ctx.agent("steal", "x", resume=id)
        results = await ctx.wait(handles)
        conversations.update({result.id: number for result in results})
        return results

    async def play(root, number):
        user, events = users[number], []
        await anyio.sleep(user["arrives"])
        results = await root.child(f"owner-{number}", on_event=events.append).run(flow, number)
        assert users_in(repr([results, events])) <= {number}
        for result in results:
            fault = user["own_fault"] if result.name.startswith("own") else user["shared_fault"]
            assert result.ok == (fault is None), result

    async def main():
        async with Session(shared, limits=Limits(max_concurrency=slots)) as root, anyio.create_task_group() as group:
            for number in range(len(users)):
                group.start_soon(play, root, number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("subflows.models.client.names.by_name", lambda name: public)
        anyio.run(main, backend=backend, backend_options=fake_clock_options(backend))
    for number, server in enumerate(own):
        assert users_in("".join(server.seen)) <= {number}
        assert bool(server.seen) == ("own" in users[number]["routes"])
    assert all(len(users_in(request)) == 1 and "key-of" not in request for request in shared.seen + public.seen)


@pytest.mark.anyio
async def test_on_the_wire_each_key_goes_with_its_own_users_prompts_to_its_own_address(monkeypatch):
    def answer(received):
        if "user-0" in received.headers.get("authorization", ""):
            return Fail(429, "slow down", {"Retry-After": "800"})
        return Say("ok")

    async def flow(ctx, number):
        mine = OpenAICompatible(NAME, base_url=servers[number % 2].url, api_key=f"key-of-user-{number}")
        handles = [ctx.agent("own", f"user-{number}", model=mine), ctx.agent("name", f"user-{number}", model=NAME)]
        return [result.ok for result in await ctx.wait(handles)]

    with ExitStack() as stack:
        *servers, public = (stack.enter_context(Direct(answer)) for _ in range(3))
        monkeypatch.setattr(
            "subflows.models.client.names.by_name", lambda name: OpenAICompatible(name, base_url=public.url)
        )
        async with subflows.Session(Server("shared"), limits=Limits(max_retries=0)) as root:
            outcomes = [await root.child(f"owner-{number}").run(flow, number) for number in range(4)]
    assert outcomes == [[False, True], [True, True], [True, True], [True, True]]
    seen = [[(users_in(str(each.headers)), users_in(json.dumps(each.body))) for each in server.requests]
            for server in (*servers, public)]  # fmt: skip
    assert seen == [[({0}, {0}), ({2}, {2})], [({1}, {1}), ({3}, {3})], [(set(), {number}) for number in range(4)]]

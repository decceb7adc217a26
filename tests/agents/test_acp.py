import json
import os
import sys
from pathlib import Path

import pytest

from subflows import ACPAgent, Budget, Limits, Profile, Session, UsageError
from subflows.testing import FakeModel
from tests.cli.command import subflows, write
from tests.models.servers import OpenAI, Say
from tests.tools.checkouts import repo, scratch  # noqa: F401

pytestmark = pytest.mark.anyio

HERE = Path(__file__).parent
COUNT = {"type": "object", "properties": {"turns": {"type": "integer"}}, "required": ["turns"]}


def session_with(agent=None, allow=(), **options):
    agent = agent or ACPAgent(sys.executable, ["-S", HERE / "acp_agent.py"], allow=allow)
    return Session(FakeModel(), profiles=[Profile("coder", runner=agent)], **options)


async def one(ctx, prompt):
    return await ctx.agent("job", prompt, COUNT if prompt == "count" else None, profile="coder")


async def isolated(ctx, prompt):
    result = await ctx.workflow("work", one, prompt, worktree=True)
    return result.output.unwrap(), result.diff


@pytest.mark.parametrize("answer", [True, False, None])
async def test_its_permission_requests_are_approvals_and_its_doings_are_events(repo, monkeypatch, answer):
    monkeypatch.setenv("OPENAI_API_KEY", "planted")
    async with session_with(allow=["edit"] * (answer is None), workspace=repo) as session:
        id = await session.start(isolated, "edit")
        if answer is not None:
            assert "made.txt" in (await session.wait(id, "paused")).questions["work/job/approve-1"].text
            await session.answer(id, "work/job/approve-1", answer)
        text, diff = (await session.wait(id)).result
        types = [event.type async for event in session.events(id) if event.path == "work/job"]
    assert (text, "+keys: False" in diff) == (("reject_once", False) if answer is False else ("allow_once", True))
    assert {"text", "tool.started", "tool.ended"} <= set(types)
    assert not (repo / "made.txt").exists()


async def test_an_answer_is_repaired_in_the_same_conversation_and_each_turn_is_charged():
    async with session_with() as session:
        result = await session.run(one, "count")
    assert (result.output, result.usage.cost) == ({"turns": 2}, 0.5)


async def test_a_message_during_its_turn_becomes_the_next_turn():
    async with session_with() as session:
        id = await session.start(one, "steer")
        await session.wait(id, "paused")
        assert await session.send(id, "job", "Leave the file alone.") == ["job"]
        await session.answer(id, "job/approve-1", False)
        result = (await session.wait(id)).result
    assert ("Leave the file alone." in result.output, result.usage.cost) == (True, 0.5)


async def test_a_budget_that_is_spent_starts_no_more():
    async def many(ctx):
        return [
            r.error_kind for r in await ctx.wait([ctx.agent(str(i), "end_turn", profile="coder") for i in range(4)])
        ]

    async with session_with(limits=Limits(cost_budget=0.6)) as session:
        assert sorted(await session.run(many), key=bool) == [None, None, "budget", "budget"]


@pytest.mark.parametrize("limits", [Limits(cost_budget=2.5), Limits(token_budget=2500)])
@pytest.mark.parametrize("holder", ["session", "run", "subflow"])
async def test_it_is_stopped_by_the_report_that_passes_a_budget(limits, holder):
    async def main(ctx):
        return (await ctx.workflow("part", one, "spend 20", limits=limits if holder == "subflow" else None)).output

    async with session_with(allow="think", limits=limits if holder == "session" else None) as session:
        record = await session.wait(await session.start(main, limits=limits if holder == "run" else None))
    assert (record.result.error_kind, record.result.usage.cost, record.usage.cost) == ("budget", 3, 3)
    assert "budget exceeded" in record.result.error


@pytest.mark.parametrize("stored", [False, True])
async def test_agents_at_once_share_a_lasting_budget_and_are_charged_once(stored, tmp_path):
    async def main(ctx):
        first = await one(ctx, "spend 2")
        others = await ctx.wait([ctx.agent(str(i), "spend 20", profile="coder") for i in range(3)])
        return [result.error_kind for result in (first, *others)]

    budget = Budget("team", cost=12)
    store = tmp_path / "runs.db" if stored else None
    async with session_with(allow="think", budget=budget, store=store) as session:
        record = await session.wait(await session.start(main))
        spent = await session.spent(budget)
    assert record.result == [None, "budget", "budget", "budget"]
    assert 12 < spent.cost == record.usage.cost <= 15


async def test_a_key_that_comes_letter_by_letter_is_in_no_event():
    agent = ACPAgent(sys.executable, ["-S", HERE / "acp_agent.py"], env={"API_KEY": "sk-planted-key"})
    events = []
    async with session_with(agent, on_event=events.append) as session:
        result = await session.run(one, "spell")
    said = ["".join(event.data["text"] for event in events if event.type == type) for type in ("text", "reasoning")]
    assert [*said, result.output] == ["It is [hidden], or sk"] * 3


async def test_it_has_the_hosts_proxy_and_certificates_and_the_password_is_in_no_event(monkeypatch):
    events = []
    async with session_with(on_event=events.append) as session:
        monkeypatch.setenv("https_proxy", "http://ann:planted-word@127.0.0.1:9")
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/company.pem")
        result = await session.run(one, "proxy")
    assert result.output == "http://ann:[hidden]@127.0.0.1:9 /etc/company.pem"
    assert "planted-word" not in str([event.data for event in events])


async def test_allow_covers_only_what_the_file_tools_could_do(repo, tmp_path_factory):
    outside = str(tmp_path_factory.mktemp("outside") / "notes.txt")
    (repo / "app.py").write_text("")
    (repo / ".env").write_text("A=1")
    (repo / "link").symlink_to(outside)
    here = [{"path": str(repo / "app.py")}]
    covered = [
        {"kind": "edit", "locations": here, "rawInput": {"file_path": "app.py", "new_string": "/etc/hosts"}},
        {"kind": "move", "rawInput": {"source": "app.py", "destination": "new/app.py"}},
        {"kind": "read", "locations": here},
        {"kind": "search", "rawInput": {"pattern": "def main", "path": "."}},
        {"kind": "search"},
    ]
    asked = [
        {"kind": "edit"},
        {"kind": "edit", "locations": [*here, {"path": outside}], "rawInput": {"path": "app.py"}},
        {"kind": "edit", "locations": here, "content": [{"type": "diff", "path": outside, "newText": ""}]},
        {"kind": "edit", "locations": here, "rawInput": {"edits": [{"filePath": ".git/hooks/pre-commit"}]}},
        {"kind": "edit", "locations": here, "rawInput": {"changes": {outside: {"add": {}}}}},
        {"kind": "edit", "rawInput": {"path": "notes.txt", "cwd": os.path.dirname(outside)}},
        {"kind": "edit", "rawInput": {"path": "link"}},
        {"kind": "edit", "rawInput": {"path": "~/.bashrc"}},
        {"kind": "edit", "rawInput": {"uri": f"file://{outside}"}},
        {"kind": "delete", "rawInput": {"path": "."}},
        {"kind": "move", "rawInput": {"source": "app.py", "destination": "../app.py"}},
        {"kind": "read", "rawInput": {"paths": ["app.py", ".env"]}},
        {"kind": "search", "rawInput": {"pattern": "x", "path": os.path.dirname(outside)}},
    ]
    questions = []

    async def refuse(notification):
        if notification.question:
            questions.append(session.workflows[notification.id].questions[notification.question].text)
            await session.answer(notification.id, notification.question, False)

    kinds = ["read", "search", "edit", "delete", "move"]
    async with session_with(allow=kinds, workspace=repo, notify=refuse) as session:
        record = await session.wait(await session.start(one, f"ask {json.dumps(covered + asked)}"))
    assert json.loads(record.result.output) == [True] * len(covered) + [False] * len(asked)
    assert (len(questions), outside in questions[1]) == (len(asked), True)


async def test_a_cancel_ends_the_process_and_what_it_had_reported_is_charged():
    async with session_with() as session:
        id = await session.start(one, "hang")
        async for event in session.events(id):
            if event.type == "text":
                pid = int(event.data["text"])
                await session.cancel(id)
        assert session.workflows[id].usage.cost == 0.25
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(
    ("prompt", "why"),
    [
        ("crash", "out of memory"),
        ("max_tokens", "cut off"),
        ("refusal", "refused"),
        ("cancelled", "broke its turn off"),
    ],
)
async def test_a_turn_that_did_not_end_well_is_no_answer(prompt, why):
    async with session_with() as session:
        assert why in (await session.run(one, prompt)).error


async def test_a_missing_program_and_an_unknown_kind_are_explained():
    async with session_with(ACPAgent("no-such-agent")) as session:
        assert "can't start the agent no-such-agent" in (await session.run(one, "go")).error
    with pytest.raises(UsageError, match="'edit'"):
        ACPAgent("agent", allow=["write"])


def test_the_command_line_offers_one_as_a_profile(tmp_path):
    write(tmp_path, "async def main(ctx):\n    return (await ctx.agent('a', 'end_turn', profile='coder')).unwrap()")
    done = subflows(tmp_path, "run", "flow.py", "--acp", f"coder={sys.executable} {HERE / 'acp_agent.py'}")
    assert done.stdout == "half an answer\n", done.stderr


@pytest.mark.skipif("SUBFLOWS_TEST_ACP" not in os.environ, reason="SUBFLOWS_TEST_ACP names no Python with deepagents")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_agent_of_others_edits_a_worktree(repo):
    async def work(ctx):
        return await ctx.agent("job", "Write a note.", COUNT, profile="coder")

    async def main(ctx):
        result = await ctx.workflow("work", work, worktree=True)
        return result.output.unwrap(), result.diff

    writing = Say(calls=[("write_file", {"file_path": "/note.txt", "content": "a note\n"})])
    with OpenAI(writing, Say("Done."), Say('{"turns": 3}')) as model:
        # It reports to nobody unless told to. Even so, any other address leads to this server too.
        env = {"LANGSMITH_TRACING": "false", "HTTPS_PROXY": model.url, "HTTP_PROXY": model.url, "NO_PROXY": "127.0.0.1"}
        agent = ACPAgent(os.environ["SUBFLOWS_TEST_ACP"], ["-I", HERE / "deep_agent.py", model.url], env=env)
        async with session_with(agent, workspace=repo) as session:
            id = await session.start(main)
            record = await session.wait(id, "paused")
            assert record.error is None
            (name,) = record.questions
            await session.answer(id, name, True)
            output, diff = (await session.wait(id)).result
    assert (output, "+a note" in diff, "Write a note." in str(model.requests[-1].body)) == ({"turns": 3}, True, True)

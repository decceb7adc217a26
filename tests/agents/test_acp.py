import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from subflows import ACPAgent, Budget, Limits, Profile, Session, Usage, UsageError
from subflows.agents.acp.meter import Meter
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


def play(*steps):
    return f"play {json.dumps(steps)}"


@pytest.mark.parametrize(
    ("kind", "options", "answer", "chosen"),
    [
        ("execute", "allow_always reject_once", None, "allow_always"),
        ("edit", "allow_always allow_once", None, "allow_once"),
        ("edit", "allow_always reject_once", True, "allow_always"),
        ("edit", "allow_always reject_always reject_once", False, "reject_once"),
        ("switch_mode", "allow_always reject_always", False, "reject_always"),
        ("fetch", "allow_always", False, "cancelled"),
        ("fetch", "reject_once", None, "reject_once"),
    ],
)
async def test_always_needs_a_person_unless_allow_covers_every_later_call(repo, kind, options, answer, chosen):
    prompt = play({"call": {"kind": kind, "rawInput": {"path": "app.py"}}, "options": options.split()})
    async with session_with(allow=["execute", "edit", "switch_mode"], workspace=repo) as session:
        id = await session.start(one, prompt)
        record = await session.wait(id, "paused")
        assert ["from now on" in each.text for each in record.questions.values()] == [True] * (answer is not None)
        if answer is not None:
            await session.answer(id, "job/approve-1", answer)
        assert (await session.wait(id)).result.output == chosen


def chunk(text, id=None):
    return {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}, "messageId": id}


async def test_its_messages_stay_apart_and_the_last_one_answers_a_schema():
    link = chunk("", "b") | {"content": {"type": "resource_link", "name": "a", "uri": "file:///a.py"}}
    call = {"sessionUpdate": "tool_call", "toolCallId": "1", "title": "Look"}
    prompt = play(chunk("First", "a"), call, chunk("Se", "b"), chunk("e "), link, chunk("4", "c"), chunk("2", "c"))

    async def main(ctx):
        plain = await ctx.agent("plain", prompt, profile="coder")
        return plain.output, (await ctx.agent("typed", prompt, int, profile="coder")).output

    events = []
    async with session_with(on_event=events.append) as session:
        assert await session.run(main) == ("See file:///a.py\n\n42", 42)
    texts = [event.data["text"] for event in events if (event.type, event.path) == ("text", "plain")]
    assert "".join(texts) == "First\n\nSee file:///a.py\n\n42"


def running(total, **parts):
    return {"sessionUpdate": "usage_update", "used": 1, "size": 1, "cumulativeUsage": {"totalTokens": total, **parts}}


def of_a_call(total, **parts):
    return {"sessionUpdate": "token_usage", "usage": {"totalTokens": total, **parts}}


def of_the_turn(total, **parts):
    return {"usage": {"totalTokens": total, **parts}}


@pytest.mark.parametrize(
    ("steps", "tokens"),
    [
        ([running(500), running(1500)], (1500, 0, 0, 0, 0)),
        ([running(100, inputTokens=80), running(30, outputTokens=10)], (100, 30, 0, 0, 0)),
        ([running(100), running(100, inputTokens=80, outputTokens=20)], (100, 0, 0, 0, 0)),
        ([of_a_call(100, outputTokens=20, thoughtTokens=5), of_a_call(50, cachedReadTokens=40)], (130, 20, 40, 0, 5)),
        ([of_a_call(60), running(60), running(100), of_a_call(40), of_the_turn(100)], (100, 0, 0, 0, 0)),
        ([of_the_turn(100, inputTokens=3, outputTokens=7, cachedWriteTokens=90)], (93, 7, 0, 90, 0)),
        ([of_the_turn("many")], (0, 0, 0, 0, 0)),
    ],
    ids=["total", "reset", "split later", "calls", "all ways", "turn", "nonsense"],
)
async def test_its_tokens_are_charged_once_however_it_reports_them(steps, tokens):
    budget = Budget("team", tokens=10**6)
    async with session_with(budget=budget) as session:
        usage = (await session.run(one, play(*steps, chunk("Done.")))).usage
        spent = await session.spent(budget)
    assert usage == Usage(*tokens[:2], 0.25, *tokens[2:])
    assert (spent.input_tokens, spent.output_tokens) == tokens[:2]


@seed(1)
@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 50), st.booleans()), min_size=1), st.randoms())
def test_two_accounts_of_the_same_tokens_are_charged_once_in_any_order(calls, random):
    of_calls, totals, total = [], [], 0
    for read, written, is_split in calls:
        total += read + written
        of_calls.append(of_a_call(read + written, **{"outputTokens": written} if is_split else {}))
        totals.append(running(total))
    meter = Meter()
    while accounts := [each for each in (of_calls, totals) if each]:
        more = meter.note(random.choice(accounts).pop(0))
        assert min(more.input_tokens, more.output_tokens) >= 0
    usage = meter.take()
    assert usage.input_tokens + usage.output_tokens == total


WAYS = [
    {"id": "chatgpt", "name": "Login with ChatGPT", "description": "Or set OPENAI_API_KEY."},
    {"id": "new-api-key", "name": "Make an API key in your browser"},
    {"id": "setup-api-key", "name": "API key", "type": "terminal"},
    {"id": "codex-api-key", "name": "Use CODEX_API_KEY"},
    {"id": "openai-api-key", "name": "Use OPENAI_API_KEY"},
    {"id": "own", "name": "Own", "type": "env_var", "vars": [{"name": "OWN"}, {"name": "URL", "optional": True}]},
    {"id": "cached_token", "name": "Your last login"},
]


async def signing_in(right_way, guarded="session/new", prompt="tried", **options):
    agent = ACPAgent(sys.executable, ["-S", HERE / "acp_agent.py", json.dumps(WAYS), right_way, guarded], **options)
    async with session_with(agent) as session:
        return await session.run(one, prompt)


@pytest.mark.parametrize(
    ("guarded", "options", "tried"),
    [
        ("session/new", {"env": {"OPENAI_API_KEY": "planted"}}, "openai-api-key"),
        ("session/prompt", {"env": {"OPENAI_API_KEY": "planted"}}, "openai-api-key codex-api-key"),
        ("session/new", {"env": {"OWN": "planted"}}, "own"),
        ("session/new", {}, "cached_token"),
        ("nothing", {"auth": "chatgpt"}, "chatgpt"),
    ],
)
async def test_it_is_signed_in_by_a_way_that_needs_no_person_or_was_chosen(guarded, options, tried):
    assert (await signing_in(tried.split()[-1], guarded, **options)).output == f"tried {tried}"


async def test_it_is_not_signed_in_unasked_nor_given_a_prompt_again_that_it_has_begun():
    assert (await signing_in("cached_token", "nothing")).output == "tried"
    assert "Authentication required 1" in (await signing_in("cached_token", "nothing", "expire")).error


async def test_no_login_is_opened_and_the_error_names_the_choices():
    error = (await signing_in("chatgpt", env={"CODEX_API_KEY": "planted"})).error
    assert "{'tried': ['codex-api-key', 'openai-api-key', 'cached_token']}" in error
    assert [text in error for text in ("auth=", "'chatgpt' (Login", "'own' (OWN)", "setup")] == [1, 1, 1, 0]
    assert "is none of its ways" in (await signing_in("setup-api-key", auth="setup-api-key")).error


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

import contextlib

import anyio
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import subflows
from subflows.exports import recordings
from subflows.exports.jobs import matching
from subflows.store.store import Store
from subflows.testing import FakeModel, Replay, call

pytestmark = pytest.mark.anyio

SYSTEM = "You answer questions about tides.\nYou are brief, and you say so when you do not know the answer to one."
PNG = b"\x89PNG\r\n\x1a\n picture"


class Count(pydantic.BaseModel):
    n: int


class Unnamed:
    calls = 0

    async def complete(self, request):
        self.calls += 1
        return subflows.Reply("from a model of my own", extra={"signature": "opaque"})


@subflows.tool(once=True)
def look_up(word: str) -> str:
    """Look a word up."""
    return word.upper() * 200


def answer(request):
    turn = sum(message["role"] == "assistant" for message in request.messages)
    match request.name:
        case "tools" if turn == 0:
            return [call("look_up", word="ebb"), call("look_up", word="flow")]
        case "repaired":
            return {"n": 2 if turn else "two"}
        case "down":
            raise ConnectionError("http://10.1.2.3/v1 refused the key sk-secret")
        case "cut" | "refused":
            return subflows.Reply("Well", finish="length" if request.name == "cut" else "refusal")
        case "silent" if turn == 0:
            return subflows.Reply("", finish="empty")
    return f"{request.name} on {request.model}\nafter {len(request.messages)}"


async def everything(ctx, changes):
    def agent(name, prompt="Go.", schema=None, **options):
        options = {"prompt": prompt, "output_schema": schema, "system": SYSTEM, **options, **changes.get(name, {})}
        return ctx.agent(name, options.pop("prompt"), options.pop("output_schema"), **options)

    first = await agent("tools", tools=["look_up"])
    jobs = [
        agent("more", resume=first.id),
        agent("chat", history=[{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Gone."}]),
        agent("repaired", schema=Count),
        agent("files", attachments=[b"some text", PNG]),
        agent("named", model="acme/large"),
        agent("own", model=ctx.deps),
        *map(agent, ["down", "cut", "refused", "silent"]),
    ]
    return [(result.output, result.error_kind) for result in [first, *await ctx.wait(jobs)]]


@pytest.fixture
def record(tmp_path):
    async def record(workflow, input, reply=answer, **options):
        place = tmp_path / "runs.db"
        for _ in range(2):  # so that the recorded run's jobs are served ones
            value = await subflows.run(workflow, input, model=FakeModel(reply), store=place, reuse="latest", **options)
        with contextlib.closing(Store(place)) as store:
            store.open()
            run = store.run(None, "workflow-2")
            (tmp_path / "run.yaml").write_text("".join(recordings.as_recording(run, matching(run, None))), "utf-8")
        return value, tmp_path / "run.yaml"

    return record


async def test_a_recording_stands_in_for_every_model(record):
    own = Unnamed()
    value, path = await record(everything, {}, tools=[look_up], deps=own)
    limits = subflows.Limits(cost_budget=1)
    assert await subflows.run(everything, {}, model=Replay(path), tools=[look_up], deps=own, limits=limits) == value
    assert own.calls == 1
    assert [kind for _, kind in value[-4:]] == ["provider", "output", "provider", None]
    text = path.read_text()
    assert (text.count("questions about tides"), text.count('"ebb"')) == (1, 1)
    assert not [word for word in ("sk-secret", "10.1.2.3", "opaque") if word in text]


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"more": {"prompt": "Stop."}}, "message 6 changed\n  user:\n- Go.\n+ Stop."),
        ({"down": {"prompt": "Stop."}}, "- Go.\n+ Stop."),
        ({"chat": {"system": SYSTEM + "\nRhyme."}}, "+ Rhyme."),
        ({"named": {"model": "acme/small"}}, "- acme/large\n+ acme/small"),
        ({"repaired": {"output_schema": int}}, "schema changed"),
        ({"files": {"attachments": [b"other text", PNG]}}, "+ attaches attachment-1"),
    ],
)
async def test_a_changed_request_ends_the_run_with_the_difference(record, changes, shown):
    _, path = await record(everything, {}, tools=[look_up], deps=Unnamed())
    with pytest.raises(AssertionError) as raised:
        await subflows.run(everything, changes, model=Replay(path), tools=[look_up], deps=Unnamed())
    assert shown in str(raised.value)


async def test_a_job_may_be_renamed_and_a_new_one_is_shown_beside_the_nearest(record):
    async def rows(ctx, rows):
        return [(await ctx.agent(name, prompt)).output for name, prompt in rows.items()]

    value, path = await record(rows, {"a": "Count the boats.", "b": "Name the red buoy."})
    assert await subflows.run(rows, {"c": "Name the red buoy."}, model=Replay(path)) == value[1:]
    with pytest.raises(AssertionError, match=r"- Name the red buoy.\n\+ Name the green buoy"):
        await subflows.run(rows, {"c": "Name the green buoy."}, model=Replay(path))


async def test_the_loser_of_a_race_loses_again(record):
    async def race(ctx, _):
        winner, rest = await ctx.wait([ctx.agent("slow", "Go."), ctx.agent("fast", "Go.")], "first")
        for loser in rest:
            loser.cancel()
        return winner.name

    _, path = await record(race, None, lambda request: anyio.sleep_forever() if request.name == "slow" else "Done.")
    assert await subflows.run(race, model=Replay(path)) == "fast"


async def test_a_compacted_conversation_is_replayed(record):
    words = iter(["ebb", "flow", "neap"])

    def reply(request):
        word = next(words, None) if request.tools else None
        return call("look_up", word=word) if word else "Notes, or the end."

    async def long(ctx, _):
        return (await ctx.agent("long", "Go.", profile="short")).unwrap()

    def options(compact):
        return {"tools": [look_up], "profiles": [subflows.Profile("short", tools=["look_up"], compact=compact)]}

    value, path = await record(long, None, reply, **options(250))
    assert "summary:" in path.read_text()
    for compact in (250, True):
        assert await subflows.run(long, model=Replay(path), **options(compact)) == value


@given(st.text(st.sampled_from("a é-.:#'\"\\\n\r\t\0\x1b\x85\u2028\ufeff😀"), max_size=200))
def test_any_text_is_read_back_as_it_was(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.yaml"
    job = recordings._dump({"job": "a", "messages": [{"user": text}]})
    path.write_text(f"subflows recording: 1\n---\n{job}---\njob: b\n", "utf-8-sig", newline="\r\n")
    assert recordings.read_recording(path)["a"].messages == [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('{"path": "a"}', "does not begin with"),
        ("subflows recording: 1\n---\njob: [", "not valid YAML"),
        ("subflows recording: 1\n---\njob: a\nmesages: []", "line 3: mesages"),
        ("subflows recording: 1\n---\njob: a\ncontinues: b", "no job above"),
    ],
)
def test_a_damaged_recording_is_refused_with_its_place(tmp_path, text, error):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(subflows.UsageError, match=error):
        Replay(tmp_path / "bad.yaml")

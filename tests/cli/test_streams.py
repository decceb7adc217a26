from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from subflows import Event
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress, Streams
from tests.cli.command import write


def event(type, path, **data):
    return Event(type, "workflow-1", path, 0, data)


def test_agents_that_write_at_once_get_whole_harmless_lines_under_their_names(capsys):
    progress = Progress(stream=True)
    for each in [
        event("reasoning", "a", text="Hm."),
        event("text", "b", text="Wro"),
        event("text", "a", text="One \x1b"),
        event("job.retrying", "b", error="busy\n503", seconds=2),
        event("text", "b", text="Right\r", reset=True),
        event("text", "a", text="[2J\ntwo"),
        event("text", "b", text="\n"),
        event("tool.started", "a", tool="add", arguments='{"x": 1}'),
        event("tool.ended", "a", tool="add", error="no"),
    ]:
        progress.on_event(each)
    assert capsys.readouterr().err.splitlines() == [
        "a ~ Hm.",
        "b | Wro",
        "retrying   b in 2.0 s: busy 503",
        "b ! starts its reply again",
        "a | One \\x1b[2J",
        "b | Right",
        "a | two",
        'a > add {"x": 1}',
        "a < add failed: no",
    ]


@given(st.lists(st.sampled_from(["word ", "x" * 70, "\n", " ", "", "é"]), max_size=40))
def test_lines_are_the_same_however_the_text_was_cut_and_lose_nothing(pieces):
    def shown(pieces):
        streams = Streams()
        with mock.patch.object(terminal, "say") as say:
            for piece in pieces:
                streams.on_event(event("text", "a", text=piece))
            streams.on_event(event("job.ended", "a"))
        return [call.args[0].removeprefix("a | ") for call in say.call_args_list]

    lines = shown(pieces)
    assert lines == shown(["".join(pieces)])
    assert "".join("".join(lines).split()) == "".join("".join(pieces).split())
    assert all(len(line) < 120 for line in lines)


def test_only_the_flag_shows_what_agents_do(cli, tmp_path):
    source = """
        def double(n: int): return 2 * n
        TOOLS, model = [double], FakeModel(lambda request: "8" if request.messages[1:] else call("double", n=4))
        async def main(ctx): return (await ctx.agent("a", "x", tools=["double"], model=model)).output
        """
    write(tmp_path, source)
    streamed = cli("run flow.py --stream")
    assert (streamed.stdout, 'a > double {"n": 4}\na < double done\na | 8\n' in streamed.stderr) == ("8\n", True)
    assert "double" not in cli("run flow.py").stderr

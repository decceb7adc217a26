import json
from pathlib import Path

import subflows as sdk
from subflows.cli import main
from tests.cli.command import subflows, write
from tests.graphs.shapes import chain, edge, node

ROOT = Path(__file__).parent.parent.parent


def test_convert_draw_and_schema(tmp_path, capsys):
    for source in (ROOT / "tests/cases/graphs/enki.toml", ROOT / "examples/release_note.yaml"):
        for suffix, flags in ((".json", []), (".yaml", ["--yaml"])):
            assert main(["convert", str(source), *flags]) == 0
            (copy := tmp_path / f"copy{suffix}").write_text(capsys.readouterr().out)
            assert sdk.load(copy).definition == sdk.load(source).definition
    graph = chain(
        node('a"] --> <b>'), node("end", "function", name="f"), edges=[edge("end", "end", "1 < 2", loop=True)]
    )
    copy.write_text(json.dumps(graph))
    assert main(["draw", str(copy)]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "flowchart TD",
        '  n0["a#34;#93; --#62; #60;b#62;: agent"]',
        '  n1["end: function"]',
        "  n0 --> n1",
        '  n1 -.->|"loop, 1 #60; 2"| n1',
    ]
    assert main(["schema"]) == 0
    assert "nodes" in json.loads(capsys.readouterr().out)["required"]


def test_check_tries_a_graph_without_calling_anything(tmp_path):
    get = node("get", "http", url="http://127.0.0.1:1/")
    graph = chain(get, node("a", model="dear/model"), edges=[edge("a", "a", loop=True)])
    (tmp_path / "flow.json").write_text(json.dumps(graph))
    refused = subflows(tmp_path, "check", "flow.json", "--json")
    assert (refused.returncode, "allow_hosts" in json.loads(refused.stdout)["refused"]) == (1, True)
    checked = subflows(tmp_path, "check", "flow.json", "--allow-host", "127.0.0.1:1")
    assert checked.stdout.startswith("source: a valid graph\ndry run: completed; jobs: 3, agents among them: 2\ninput")


def test_chat_streams_and_a_later_chat_goes_on(tmp_path):
    source = """
    async def main(ctx, input):
        said = [message["content"] for message in input["history"]]
        assert input["request"] != "break"
        return (await ctx.agent("reply", f"{input['request']} {len(said)} {said[-2:-1]}", model=FAKE)).unwrap()
    """
    write(tmp_path, source)
    first = subflows(tmp_path, "chat", "flow.py", input="one\r\n\nbreak\ntwo")
    assert (first.returncode, first.stdout) == (1, "re: one 0 []\nre: two 2 ['one']\n")
    assert "reply | re: one 0 []" in first.stderr
    (saved := tmp_path / ".subflows" / "workflows").mkdir()
    echo = chain(node("said", "set", values={"said": "string(size(input.history)) + input.request"}), name="My echo")
    (saved / "echo.json").write_text(json.dumps(echo))
    assert subflows(tmp_path, "chat", "my echo", input="a\nb\n").stdout == "0a\n2b\n"
    assert subflows(tmp_path, "chat", "flow.py", input="three\n").stdout == "re: three 4 ['two']\n"
    assert subflows(tmp_path, "chat", "echo", "--new", input="c\n").stdout == "0c\n"

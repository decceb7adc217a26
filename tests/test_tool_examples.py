import json
import runpy
from pathlib import Path

import pytest

import subflows
import subflows.cli
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assistant(request):
    if request.messages[-1]["role"] == "tool":
        return request.messages[-1]["content"]
    if request.name == "reply":
        return call("recall", words=request.prompt)
    return "done" if request.prompt.endswith("?") else call("remember", fact=request.prompt)


async def test_notes_outlast_the_session_and_belong_to_their_owner():
    async def tell(message, owner=None):
        example = runpy.run_path(str(EXAMPLES / "memory.py"))
        model = FakeModel(assistant)
        return json.loads(
            await subflows.run(example["main"], message, model=model, tools=example["TOOLS"], owner=owner)
        )

    for fact in ("Ana approves releases.", "Lunch is at noon.", "Bo approves releases now.", "Lunch is at noon."):
        await tell(fact)
    assert await tell('Who "approved" NOT (the release*?') == ["Ana approves releases.", "Bo approves releases now."]
    assert await tell("When is lunch?") == ["Lunch is at noon."]
    assert await tell("When is lunch?", owner="someone else") == await tell("?") == []


def test_only_claims_whose_quotes_are_in_the_files_are_kept(tmp_path, monkeypatch, capsys):
    (tmp_path / "outside.md").write_text("Refunds take a year.")
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/terms.md").write_bytes(b"# Terms\r\nRefunds take\r\nfive days.\r\nShipping is free.\r\n")
    monkeypatch.chdir(tmp_path / "shop")

    def claim(statement, line, quote, path="terms.md"):
        return {"statement": statement, "path": path, "line": line, "quote": quote}

    def researcher(request):
        if request.name == "research-2":
            assert request.prompt.count("does not say") == 3
            return [claim("Free.", 4, "Shipping is free."), claim("Invented.", 2, "Refunds are instant.")]
        if request.messages[-1]["role"] != "tool":
            return call("search_files", pattern="Refunds")
        assert request.messages[-1]["content"] == "terms.md:2: Refunds take"
        return [
            claim("Five days.", 2, "Refunds take five days."),
            claim("Free.", 1, "Shipping is free."),
            claim("Invented.", 2, "Refunds are instant."),
            claim("A year.", 1, "Refunds take a year.", "../outside.md"),
        ]

    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel(researcher))
    assert not subflows.cli.main(["run", str(EXAMPLES / "cite.py"), "How long do refunds take?"])
    assert capsys.readouterr().out.splitlines() == [
        "Five days.",
        '    terms.md:2: "Refunds take five days."',
        "Free.",
        '    terms.md:4: "Shipping is free."',
    ]

"""An attachment arrives whole, or its job fails before any request."""

import pytest

import subflows
from subflows import ProviderError
from subflows.session import dry_session
from subflows.testing import FakeModel
from tests.agents.test_attachments import PNG, Viewer
from tests.models.batch_server import BatchServer

pytestmark = pytest.mark.anyio


class Real(Viewer):
    stands_in = False

    def __init__(self, name, reply=None, fallbacks=(), **abilities):
        super().__init__(reply, **abilities)
        self.name, self.fallbacks = name, fallbacks


def refuse(request):
    raise ProviderError("no such model", status=404, billed=False)


async def look(ctx):
    return await ctx.agent("reader", "Look.", attachments=ctx.artifact("scan.png", PNG))


@pytest.mark.parametrize(("content", "cause"), [(PNG, "can't see"), (b"all is well\n" * 500, "context of 1,000")])
async def test_a_cut_fails_the_job_before_any_request(content, cause):
    async def main(ctx):
        return await ctx.agent("reader", "Read it.", attachments=ctx.artifact("evidence", content))

    result = await subflows.run(main, model=(model := Viewer(context_tokens=1000)))
    assert (result.status, result.error_kind, model.requests) == ("failed", "input", [])
    assert all(part in result.error for part in ("evidence", cause, "allow_cuts=True"))


async def test_the_prompt_counts_against_the_context_too():
    async def main(ctx):
        prompts = {"short": "Read it.", "long": "Read it well. " * 150}
        return [(await ctx.agent(*each, attachments=b"all is well\n" * 150)).error_kind for each in prompts.items()]

    assert await subflows.run(main, model=Viewer(context_tokens=1000)) == [None, "input"]


async def test_a_fallback_that_would_miss_something_is_passed_over():
    blind, seeing = Real("blind"), Real("seeing", images=True)
    assert (await subflows.run(look, model=Real("first", refuse, [blind, seeing], images=True))).ok
    result = await subflows.run(look, model=Real("first", refuse, [blind], images=True))
    assert (result.error_kind, len(blind.requests), len(seeing.requests)) == ("input", 0, 1)
    assert "the fallback blind" in result.error


async def test_a_conversation_is_not_continued_by_a_model_that_would_miss_its_attachment():
    async def main(ctx):
        return await ctx.agent("more", "And?", resume=(await look(ctx)).id, model=blind)

    blind = Real("blind")
    result = await subflows.run(main, model=Real("seeing", images=True))
    assert (result.error_kind, blind.requests) == ("input", [])


@pytest.mark.parametrize("sees", [True, False])
async def test_a_dry_run_fails_where_the_real_one_would(sees):
    async with subflows.Session(model := Real("real", images=sees)) as session, dry_session(session) as dry:
        result = await dry.run(look)
    assert (result.error_kind, model.requests) == (None if sees else "input", [])


async def test_a_cut_joins_no_batch():
    async def main(ctx):
        return await ctx.agent("reader", "Read it.", attachments=b"%PDF-1.7 and nothing more")

    with BatchServer("anthropic") as server:
        result = await subflows.run(main, model=server.model())
    assert (result.error_kind, list(server.batches)) == ("input", [])


async def test_a_fake_model_stands_in_for_one_that_sees():
    assert (await subflows.run(look, model=FakeModel())).ok


async def test_a_profile_file_can_allow_cuts(tmp_path, caplog):
    for name, word in {"lenient": "True", "strict": "no", "unsure": "maybe"}.items():
        (tmp_path / f"{name}.md").write_text(f"---\nallow_cuts: {word}\n---\nRead.")

    async def main(ctx):
        return [(await ctx.agent(name, "Look.", profile=name, attachments=PNG)).ok for name in ("lenient", "strict")]

    async with subflows.Session(Viewer(), profiles=subflows.load_profiles(tmp_path)) as session:
        assert await session.run(main) == [True, False]
    assert "`allow_cuts` must be true or false" in caplog.text

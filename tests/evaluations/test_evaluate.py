import json
import random
import subprocess
from collections import Counter
from typing import Literal

import anyio
import pytest
from anyio.lowlevel import checkpoint

import subflows
from subflows import Limits, ProviderError, Session, UsageError
from subflows.evaluations import evaluator
from subflows.testing import FakeModel, call, reply

pytestmark = pytest.mark.anyio

PRICES = {"small": 1, "medium": 3, "large": 10, None: 2}


def variants(*names, glob="label"):
    return {name: {glob: {"model": name}} for name in names}


class Models(FakeModel):
    """`small` is wrong about every second case, and the others about none."""

    def __init__(self, before=None):
        super().__init__(self.answer)
        self.before = before
        self.calls = Counter()

    async def answer(self, request):
        if self.before is not None and (text := await self.before(request)) is not None:
            return reply(text, cost=1)
        self.calls[request.model, request.name, request.prompt] += 1
        is_wrong = request.model == "small" and int(request.prompt.split()[0]) % 2
        text = "no" if is_wrong else "yes"
        return reply(text if request.output_schema is None else json.dumps(text), cost=PRICES[request.model])

    def count(self, name):
        return sum(count for (model, job, _), count in self.calls.items() if name in (model, job))


async def label(ctx, case):
    return (await ctx.agent("label", str(case), Literal["yes", "no"])).unwrap()


async def stages(ctx, case):
    async def read(ctx, part):
        return (await ctx.agent("read", f"{case} {part}")).id

    async for _, result in ctx.map("parts", read, ["a"]):
        draft = await ctx.agent("draft", f"{case} draft", resume=result.unwrap())
    return (await ctx.agent("label", f"{case} {draft.unwrap()}", Literal["yes", "no"])).unwrap()


async def is_yes(case, output):
    return output == "yes"


async def test_it_picks_the_cheapest_that_is_good_enough_and_spends_little():
    model = Models()
    async with Session(model) as session, session.child("ann") as child:
        report = await child.evaluate(
            label, range(5000), variants("large", "medium", "small"), score=is_yes, at_least=0.9
        )
        stored = child.workflows[report.id]
    assert (report.best, report.likely) == ("medium", "medium")
    assert [each.stopped for each in report.values()] == ["dearer", "passed", "failed"]
    assert report["medium"].low >= 0.9 > report["small"].high
    assert (model.count("large"), model.count("medium")) == (10, report["medium"].cases)
    assert model.count("medium") < 90
    assert {case % 2 for case in report["small"].wrong} == {1}
    assert all(path in stored.jobs for path in stored.result["variants"]["small"]["wrong"])
    assert json.loads(json.dumps(stored.result))["best"] == "medium"
    assert "$15,000.00" in str(report)
    assert "overrides={'*/label': {'model': 'medium'}}" in str(report)


async def test_too_few_cases_prove_nothing_and_it_says_how_many_would():
    async with Session(Models()) as session:
        report = await session.evaluate(label, range(20), variants("medium"), score=is_yes, at_least=0.9)
    assert (report.best, report.likely, report["medium"].stopped) == (None, "medium", "cases")
    assert f"About {report['medium'].needed} would" in str(report)
    assert "unproved: medium" in str(report)


async def test_the_report_does_not_depend_on_timing():
    reports = []
    for seed, slots in ((1, 2), (2, 50)):

        async def dawdle(request, chance=random.Random(seed)):  # noqa: B008
            for _ in range(chance.randrange(9)):
                await checkpoint()

        async with Session(Models(dawdle), limits=Limits(max_concurrency=slots)) as session:
            reports.append(await session.evaluate(label, range(300), variants("small"), score=is_yes, at_least=0.7))
    assert reports[0] == reports[1]


async def test_a_variant_of_the_last_stage_pays_for_no_other_but_reports_them(monkeypatch):
    monkeypatch.setattr(evaluator, "STRETCH", 8)
    model, steps = Models(), []

    async def workflow(ctx, case):
        await ctx.step("note", steps.append, case)
        return await stages(ctx, case)

    async with Session(model) as session:
        report = await session.evaluate(workflow, range(12), variants("small", "large"), score=is_yes)
    assert [model.count(stage) for stage in ("read", "draft", "label")] == [12, 12, 24]
    assert (report["small"].cost, report["large"].cost) == (5, 14)
    assert (report["small"].score, report["large"].score, report.best) == (0.5, 1, None)
    assert len(steps) == 24


async def test_two_nameless_models_of_one_class_share_no_answer():
    given = {answer: {"label": {"model": FakeModel(lambda _, said=answer: f'"{said}"')}} for answer in ("no", "yes")}
    async with Session(Models()) as session:
        report = await session.evaluate(label, range(20), given, score=is_yes, at_least=0.5)
    assert (report["no"].score, report["yes"].score) == (0, 1)
    assert "overrides=report['yes'].overrides" in str(report)


async def test_a_case_may_ask_a_person():
    async def workflow(ctx, case):
        return (await ctx.ask("sure", "Sure?")).unwrap()

    async def on_event(event):
        if event.type == "run.paused":
            await session.answer(event.run_id, "plain/0/case/sure", "yes")

    async with Session(Models(), on_event=on_event) as session:
        assert (await session.evaluate(workflow, [0], {"plain": {}}, score=is_yes))["plain"].score == 1


@pytest.mark.parametrize(("changes", "requests"), [(False, 2), (True, 3)])
async def test_a_shared_agents_tools_really_run_and_its_answer_stands_only_if_they_agree(changes, requests):
    looked = []

    def look() -> str:
        """Look."""
        looked.append(True)
        return str(len(looked) if changes else 0)

    def answer(request):
        is_first_turn = request.name == "research" and len(request.messages) == 1
        return reply(call("look") if is_first_turn else request.messages[-1]["content"], cost=1)

    async def workflow(ctx, case):
        found = await ctx.agent("research", "Look.", tools=["look"])
        return (await ctx.agent("label", found.unwrap())).unwrap()

    model, outputs = FakeModel(answer), []
    async with Session(model, tools=[look]) as session:
        report = await session.evaluate(
            workflow, [0], variants("a", "b"), score=lambda _, output: not outputs.append(output)
        )
    assert outputs == (["1", "2"] if changes else ["0", "0"])
    assert sum(request.name == "research" for request in model.requests) == requests
    assert report["a"].cost == report["b"].cost == 3


async def test_a_shared_agent_changes_each_variants_worktree(tmp_path):
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "Start"]):
        subprocess.run([*git, *command], check=True)  # noqa: ASYNC221

    def answer(request):
        is_first_turn = request.name == "edit" and len(request.messages) == 1
        return call("write_file", path="new.txt", content="hello") if is_first_turn else "done"

    async def edit(ctx):
        (await ctx.agent("edit", "Write.", tools=["write_file"])).unwrap()

    async def workflow(ctx, case):
        edited = await ctx.workflow("copy", edit, worktree=True)
        await ctx.agent("label", "Review.")
        return edited.diff

    model = FakeModel(answer)
    async with Session(model, tools=subflows.file_tools(tmp_path, True), workspace=tmp_path) as session:
        report = await session.evaluate(workflow, [0], variants("a", "b"), score=lambda _, diff: "+hello" in diff)
    assert report["a"].score == report["b"].score == 1
    assert sum(request.name == "edit" for request in model.requests) == 2


async def test_it_resumes_to_the_same_report_without_repeating_a_call_or_a_failure(tmp_path):
    refusals, judged = Counter(), []

    async def refuse_some(request):
        if request.name == "draft" and request.prompt.startswith("3 "):
            refusals[request.prompt] += 1
            raise ProviderError("too long", status=400)

    async def judge(case, output):
        judged.append(case)
        if len(judged) in (8, 21) and is_killed:
            scope.cancel()
        return output == "yes"

    async def evaluate(model, **options):
        async with Session(model, store=tmp_path / f"{is_killed}.db", limits=Limits(max_concurrency=1)) as session:
            return await session.evaluate(stages, range(14), variants("small", "large"), score=judge, **options)

    is_killed = False
    whole = await evaluate(Models(refuse_some))
    assert (whole["large"].failed, whole["large"].wrong, refusals.total()) == (1, [3], 1)
    is_killed, model = True, Models(refuse_some)
    judged.clear()
    for resume in (None, "workflow-1"):
        with anyio.CancelScope() as scope:
            await evaluate(model, resume=resume)
        assert scope.cancelled_caught
    assert await evaluate(model, resume="workflow-1") == whole
    counts = len(judged), refusals.total()
    assert await evaluate(model, resume="workflow-1") == whole
    assert (len(judged), refusals.total()) == counts
    assert set(model.calls.values()) == {1}
    with pytest.raises(UsageError, match="workflow-1 had other at_least"):
        await evaluate(model, resume="workflow-1", at_least=0.5)


async def test_a_budget_leaves_cases_unscored_and_a_resume_goes_on(tmp_path):
    model = Models()
    async with Session(model, store=tmp_path / "runs.db", limits=Limits(max_concurrency=1)) as session:
        arguments = label, range(12), variants("medium")
        short = await session.evaluate(*arguments, score=is_yes, limits=Limits(cost_budget=20))
        assert (short["medium"].score, short["medium"].stopped) == (1, "limit")
        assert 0 < short["medium"].cases < 8
        with pytest.raises(UsageError, match="is an evaluation"):
            await session.resume(short.id, label)
        whole = await session.evaluate(*arguments, score=is_yes, limits=Limits(cost_budget=100), resume=short.id)
        assert (whole["medium"].cases, whole["medium"].cost, model.count("medium")) == (12, 3, 12)
        assert await session.evaluate(*arguments, score=is_yes, resume=short.id) == whole


async def test_an_outage_is_unscored_even_if_the_workflow_passes_over_it():
    async def fail(request):
        if request.model == "large":
            raise ProviderError("no such key", status=401)
        if request.prompt == "4":
            raise ProviderError("overloaded", status=503)

    async def careless(ctx, case):
        return (await ctx.agent("label", str(case))).output

    async with Session(Models(fail), limits=Limits(max_retries=0)) as session:
        report = await session.evaluate(careless, range(30), variants("medium", "large"), score=is_yes)
    assert (report["medium"].score, report["medium"].cases, report["medium"].unscored) == (1, 29, 1)
    assert (report["large"].score, report["large"].stopped) == (None, "unavailable")
    assert "no such key" in str(report)


@pytest.mark.fake_clock
async def test_a_long_outage_of_a_shared_stage_scores_no_variant_0():
    async def fail(request):
        if request.name == "read":
            raise ProviderError("no connection", retry=True)

    async with Session(Models(fail), limits=Limits(max_retries=None, outage_timeout=60)) as session:
        report = await session.evaluate(stages, range(30), variants("medium", "large"), score=is_yes)
    assert [(each.score, each.stopped) for each in report.values()] == [(None, "unavailable")] * 2


async def test_a_workflow_that_always_fails_scores_0_and_is_not_run_on_every_case():
    async def typo(ctx, case):
        return (await ctx.agent("label", str(case))).ouptut

    async with Session(Models()) as session:
        report = await session.evaluate(typo, range(1000), variants("medium"), score=is_yes)
    assert (report["medium"].score, report["medium"].cases, report["medium"].stopped) == (0, 50, "errors")
    assert "ouptut" in str(report)


async def test_an_unknown_price_is_not_taken_for_free():
    class Unpriced:
        async def complete(self, request):
            return subflows.Reply('"yes"')

    given = {"unpriced": {"*": {"model": Unpriced()}}, **variants("large")}
    async with Session(Models()) as session:
        report = await session.evaluate(label, range(40), given, score=is_yes, at_least=0.5)
    assert (report["unpriced"].cost, report["unpriced"].stopped, report.best) == (None, "passed", "large")
    assert "large is the cheapest with a known price" in str(report)


async def test_a_glob_that_fitted_nothing_is_no_evidence(caplog):
    given = variants("small", glob="lable") | variants("large")
    async with Session(Models()) as session:
        report = await session.evaluate(label, range(40), given, score=is_yes, at_least=0.5)
    assert (report["small"].stopped, report.best, report.likely) == ("unmatched", "large", "large")
    assert "'lable' fitted no agent" in str(report)
    assert "such as 'label'" in caplog.text


async def test_without_a_score_it_is_agreement_with_the_first():
    async def refuse(request):
        if request.model == "large" and request.prompt == "0":
            raise ProviderError("refused", status=400)

    async with Session(Models(refuse)) as session:
        report = await session.evaluate(label, range(21), variants("large", "small"))
    assert (report["small"].score, report["small"].cases, report["large"].wrong) == (0.5, 20, [0])


async def test_agreement_on_free_text_is_refused():
    async def write(ctx, case):
        return (await ctx.agent("label", str(case))).unwrap().upper()

    model = Models()
    async with Session(model) as session:
        with pytest.raises(UsageError, match="free text"):
            await session.evaluate(write, range(100), variants("large", "small"))
    assert model.calls.total() == 10


async def test_cases_may_be_a_table():
    pandas = pytest.importorskip("pandas")

    async def row(ctx, case):
        return await label(ctx, case.pop("n"))

    async with Session(Models()) as session:
        report = await session.evaluate(row, pandas.DataFrame({"n": [1, 2]}), variants("small"), score=is_yes)
    assert report["small"].wrong == [{"n": 1}]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(
    ("score", "error"),
    [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: 7, UsageError), (lambda *_: None, UsageError)],
)
async def test_a_mistake_in_the_score_is_raised(score, error, is_stored, tmp_path):
    async with Session(Models(), store=tmp_path / "runs.db" if is_stored else None) as session:
        with pytest.raises(error, match="while scoring the output of 'small/0/case'"):
            await session.evaluate(label, [1], variants("small"), score=score)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cases": []}, "no cases"),
        ({"cases": "cases.csv"}, "was given text"),
        ({"variants": ["small"]}, "variants maps names to overrides"),
        ({"variants": {"small": {"model": "small"}}}, "in the variant 'small', an override is a glob"),
        ({"at_least": 90}, "above 0 and below 1"),
        ({"score": None}, "no other to agree with"),
        ({"resume": "workflow-1"}, "needs a store"),
    ],
)
async def test_a_wrong_call_is_refused_before_any_run(changes, message):
    async with Session(Models()) as session:
        with pytest.raises(UsageError, match=message):
            await session.evaluate(label, **{"cases": [1], "variants": variants("small"), "score": is_yes} | changes)
        assert not session.workflows

import json
import time
from pathlib import Path
from typing import Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import subflows
from subflows.schemas.compiler import Invalid, compile_schema
from subflows.testing import FakeModel
from subflows_sandbox.shared.schemas.answers import MAX_RECOVERED_REPLY, MAX_REPLY, OutputError, read_answer, recover

CASES = json.loads((Path(__file__).parents[1] / "cases" / "replies.json").read_text(encoding="utf-8"))


class Finding(pydantic.BaseModel, extra="forbid"):
    title: str
    score: int
    tags: list[str] = []


LEAK = '{"title": "Leak", "score": 3}'
RACE = '{"title": "Race", "score": 1}'

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)
containers = st.lists(json_values, max_size=4) | st.dictionaries(st.text(), json_values, max_size=4)
noise = st.lists(st.sampled_from([*"{}[]\"',:\\ \n1a", "```", "<think>", "</think>", "//", "/*", "NaN", LEAK])).map(
    "".join
)


@pytest.fixture(params=["type", "json schema"])
def compile_either(request):
    """Compiles a type as itself, or as its JSON Schema."""
    if request.param == "type":
        return compile_schema
    return lambda kind: compile_schema(pydantic.TypeAdapter(kind).json_schema())


@pytest.mark.anyio
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_a_job_gives_each_recorded_reply_its_result(case):
    results = []

    async def main(ctx):
        results.append(await ctx.agent("job", "Answer.", case["schema"]))

    await subflows.run(main, model=FakeModel(lambda _: case["reply"]), limits=subflows.Limits(output_retries=0))
    (result,) = results
    if "output" in case:
        assert result.ok, result.error
        assert json.dumps(result.output) == json.dumps(case["output"])
    else:
        assert result.error_kind == "output"
        assert all(part in result.error for part in case["error"]), result.error


@pytest.mark.parametrize(
    "reply",
    [
        f"```JSON\r\n{LEAK}\r\n```",
        f"```json\n{LEAK}",
        f"~~~\n{LEAK}\n~~~",
        f"<answer>{LEAK}</answer>",
        f"It's the 5\" disk [1], see [the docs](x) and {{this}}: {LEAK}",
        f"Open with {{ and score in [0, 10): {LEAK} :-}}",
        f'The shape is {{"title": string, "score": int}}, so {LEAK}',
        f"```python\nx = {{1: 2}}\nprint(x[1])\n```\n```json\n{LEAK}\n```",
        f'{LEAK}\nAgain: {{"score": 3, "title": "Leak"}}',
        f'First {{"title": "Leak"}}, or rather {LEAK}',
        f'<thinking>{{"title": "Ra</thinking>{LEAK}',
        f"<THINK>{RACE}</THINK><think>[</think>{LEAK}",
        f"Maybe {RACE}.</think>{LEAK}",
        f'Maybe {{"title": </think>{LEAK}',
        f"{LEAK}<think>or {RACE}</think>",
        json.dumps(json.dumps(LEAK)),
        f"```json\n{json.dumps(LEAK)}\n```",
        f"Here: {json.dumps(LEAK)}",
        f'{{"finding": {LEAK}}}',
        f'{{"response": {{"data": {LEAK}}}}}',
        json.dumps({"result": LEAK}),
        f'\ufeff```json\n{{"result": {LEAK},}}\n```',
        "{'title': 'Leak', 'score': 3}",
        '{title: "Leak", score: 3}',
        '{\n// it\'s bad\n"title": "Leak", /* } */ "score": 3, // of 5\n}',
        '{"title": "Leak", "score": 3, "score": 3}',
    ],
)
def test_the_one_valid_reading_is_recovered(reply, compile_either):
    schema = compile_either(Finding)
    answer = read_answer(reply, schema)
    assert answer.json == '{"title":"Leak","score":3}'
    assert answer.value == schema.validate(LEAK).value


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (int, "```json\n42\n```", 42),
        (int, "```42```", 42),
        (int, "<think>41?</think> 42", 42),
        (int, '{"result": 42}', 42),
        (bool, "\ufeffFalse\n", False),
        (str, '"a\tb <think> {}"', "a\tb <think> {}"),
        (str, '```json\n"text"\n```', "text"),
        (Literal["yes", "no"], "no\n", "no"),
        (Literal["yes", "no"], "```\nno\n```", "no"),
        (list[int], '{"numbers": [1, 2,],}', [1, 2]),
        (list[int], "- [ ] check\n[4, 5]", [4, 5]),
        (list[Finding], "Each is {title: string}. I found none:\n```json\n[]\n```", []),
        (list[str], '["a,]", "True", "http://x", "it\\\'s",]', ["a,]", "True", "http://x", "it's"]),
        (list[Finding], json.dumps([LEAK]), [json.loads(LEAK)]),
        (dict[str, list[int] | None], '{"a": "[1,]", "b": None}', {"a": [1], "b": None}),
        (tuple[str, list[int]], '["[1]", "[1]"]', ["[1]", [1]]),
        (Finding, '{"title": "[1]", "score": 3, "tags": "[\\"[2]\\"]"}', {"title": "[1]", "score": 3, "tags": ["[2]"]}),
    ],
)
def test_recovery_follows_the_schema_at_any_root(kind, reply, expected, compile_either):
    assert json.loads(read_answer(reply, compile_either(kind)).json) == expected


@pytest.mark.parametrize(
    ("kind", "reply", "message"),
    [
        (Finding, f"```json\n{LEAK}\n```\n```json\n{RACE}\n```", "two different answers"),
        (Finding, f"{LEAK}\n{RACE}", "two different answers"),
        (Finding, f'{LEAK} No, wait: {{"title": "Ra', "cut off"),
        (Finding, f"[{LEAK}, ", "cut off"),
        (Finding, f'{{"result": {LEAK}', "cut off"),
        (Finding, f"<think>{LEAK}", "inside its thinking"),
        (Finding, f"<think>{LEAK}</think>", "structured output missing"),
        (Finding, f"[{LEAK}, {RACE}]", "failed validation: output: "),
        (Finding, f'{{"a": oops, "b": {LEAK}}}', "not valid JSON"),
        (Finding, f'{{"best": {LEAK}, "note": 1}}', "failed validation"),
        (Finding, f'{{"error": {LEAK}}}', "failed validation"),
        (Finding, f'{LEAK}, "tags": []}}', "brackets don't match"),
        (Finding, '{"title": "Leak", "score": 3, "score": 4}', 'key "score" appears twice'),
        (Finding, '{"title": "Leak", "score": 1, "score": true}', 'key "score" appears twice'),
        (Finding, '{"title": "Leak", "score": true}', "output.score: true"),
        (Finding, '{"result": {"title": "Leak", "score": "high"}}', "output.score: "),
        (Finding, '{"title": "C:\\dir", "score": 3}', "not valid JSON"),
        (Finding, '{"title": "\\ud83d", "score": 3}', "surrogate"),
        (list[Finding], 'Use [] for none. [{"title": "Leak"}]', "score"),
        (list[int], "[1, 2, ...]", "not valid JSON"),
        (list[int], "[1, 2, // ... and 40 more\n]", "not valid JSON"),
        (list[int], "[1,,]", "not valid JSON"),
        (list[int], "[1 2]", "structured output"),
        (list[float], "[-Infinity]", "Infinity is not a JSON number"),
        (float, "NaN", "NaN is not a JSON number"),
        (float, "1e999", "too large"),
        (int, "I see 2 problems with that.", "structured output missing"),
        (str, "I can't help with that.", "structured output missing"),
        (str, '{"error": "no access"}', "failed validation"),
        (bool, '{"unsafe": true}', "failed validation"),
    ],
)
def test_nothing_is_guessed(kind, reply, message, compile_either):
    with pytest.raises(OutputError, match=r"^structured output (missing|failed validation): ") as caught:
        read_answer(reply, compile_either(kind))
    assert message in str(caught.value)


def test_a_model_of_defaults_does_not_swallow_a_wrapped_answer():
    class Report(pydantic.BaseModel):
        bugs: list[str] = []

    assert read_answer('{"result": {"bugs": ["leak"]}}', compile_schema(Report)).value.bugs == ["leak"]


HOSTILE = {
    "braces": "{",
    "brackets": "[",
    "objects": '{"a":',
    "pairs": "{} ",
    "quotes": '"',
    "escaped quotes": '\\"',
    "apostrophes": "[ '\\' ]",
    "backticks": "`",
    "fences": '```"',
    "thinking": "<think>",
    "thoughts": "</think>",
    "comments": "[/*",
    "intervals": "[1, ",
    "digits": "9",
}


@pytest.mark.parametrize("unit", HOSTILE.values(), ids=HOSTILE)
@pytest.mark.parametrize("prefix", ["", '{"title": ['])
def test_a_hostile_reply_fails_soon_and_briefly(prefix, unit):
    # Quadratic work on this much text would take minutes.
    reply = prefix + unit * (200_000 // len(unit))
    started = time.process_time()
    with pytest.raises(OutputError) as caught:
        read_answer(reply, compile_schema(Finding))
    assert time.process_time() - started < 5
    assert len(str(caught.value)) < 500


def test_limits_are_named_when_passed():
    anything = compile_schema(True)
    assert read_answer("[" * 100 + "]" * 100, anything).json.count("[") == 100
    assert len(read_answer(json.dumps("x" * 2 * MAX_RECOVERED_REPLY), anything).value) == 2 * MAX_RECOVERED_REPLY
    for reply, message in [
        ("[" * 101 + "]" * 101, "more than 100 levels"),
        (json.dumps("x" * MAX_REPLY), "longer than 4,000,000"),
        (" ".join(f"[{i}]" for i in range(200)), "more than 100 pieces"),
    ]:
        with pytest.raises(OutputError, match=message):
            read_answer(reply, anything)


def test_an_error_stays_short_however_much_is_wrong(compile_either):
    reply = json.dumps([{"title": ["x" * 1000], "k" * 1000: 1}] * 500)
    with pytest.raises(OutputError, match=r"output\[0\].*and more$") as caught:
        read_answer(reply, compile_either(list[Finding]))
    assert len(str(caught.value)) < 2500


def test_recovery_leaves_validation_to_its_caller():
    schema = compile_schema(Finding)
    reply = f'Sure: {{"result": {LEAK}}}'
    steps = recover(reply, schema.shape)
    assert next(steps) == reply
    assert json.loads(steps.send(Invalid("no"))) == {"result": json.loads(LEAK)}
    verdict = schema.validate(steps.send(Invalid("no")))
    with pytest.raises(StopIteration) as done:
        steps.send(verdict)
    assert done.value.value is verdict


@given(json_values, st.booleans())
def test_valid_json_comes_back_unchanged_and_validates_again(value, ascii_only):
    schema = compile_schema(True)
    answer = read_answer(json.dumps(value, ensure_ascii=ascii_only, indent=1), schema)
    assert repr(answer.value) == repr(value)
    assert schema.validate(answer.json) == answer


@given(containers, st.sampled_from(["```json\n%s\n```", "Here: %s. Done.", "<think>[1]</think>%s", "\ufeff%s"]))
def test_dressing_never_changes_an_answer(value, dressing):
    answer = read_answer(dressing % json.dumps(value), compile_schema({"type": ["array", "object"]}))
    assert repr(answer.value) == repr(value)


@given(containers, st.data())
def test_a_cut_off_answer_is_never_completed_or_mined(value, data):
    text = json.dumps(value)
    with pytest.raises(OutputError):
        read_answer(text[: data.draw(st.integers(0, len(text) - 1))], compile_schema(True))


@given(noise)
def test_noise_gives_the_answer_in_it_or_an_output_error(reply):
    try:
        found = read_answer(reply, compile_schema(Finding)).json
    except OutputError:
        found = None
    assert found is None or (found == '{"title":"Leak","score":3}' and LEAK in reply)

"""A model is sent only what it takes, and the stand-in servers refuse what real ones were recorded refusing."""

import json
import re
from contextlib import aclosing
from importlib.util import find_spec
from pathlib import Path

import anthropic
import pytest

import subflows
from subflows import ProviderError
from subflows.models.profiles.efforts import EFFORTS
from subflows.models.profiles.rows import ROWS
from subflows.models.profiles.table import profile_of
from subflows.models.protocol import EMIT_RESULT, Resources
from subflows.models.wire.failures import Failures
from tests.models.clients import KEY, QUESTION, ask, model_on
from tests.models.servers import Anthropic, Direct, Fail, Messages, OpenAI, Provider, Responses, Say
from tests.models.test_offered_tools import LOOK, SCHEMA, sent

pytestmark = pytest.mark.anyio

TRAFFIC = Path(__file__).parents[3] / "shared" / "cases" / "traffic"
recorded = pytest.mark.skipif(not TRAFFIC.is_dir(), reason="the recordings of providers' traffic are not here")
NO_MODE = {"model_info": {"supports_response_schema": False}}


async def second_try(server, model, **fields):
    """The body that follows a refusal."""
    with pytest.raises(ProviderError) as raised:
        await ask(model, **fields)
    assert (raised.value.retry, raised.value.billed) == (True, False)
    await ask(model, **fields)
    return server.requests[1].body


@pytest.mark.parametrize(("sampling", "is_older"), [({"temperature": 0}, True), ({"top_k": 3}, True), ({}, False)])
async def test_sampling_goes_to_claude_under_the_version_that_has_it(sampling, is_older):
    with Messages(Say("Done.")) as server:
        await ask(model_on(server, "claude-haiku-4-5"), sampling=sampling)
    (received,) = server.requests
    assert sampling.items() <= received.body.items()
    assert (received.headers["anthropic-version"] == "2023-06-01") == is_older


async def test_bedrock_gets_that_version_in_the_body():
    with Provider(Fail(400)) as server:
        aws = {"aws_access_key": "id", "aws_secret_key": KEY, "aws_region": "us-east-1", "base_url": server.url}
        async with anthropic.AsyncAnthropicBedrock(**aws) as client:
            with pytest.raises(ProviderError):
                await ask(subflows.Anthropic("anthropic.claude-haiku-4-5", client=client, temperature=0))
    assert server.requests[0].body["anthropic_version"] == "bedrock-2023-05-31"


async def test_a_batch_that_may_have_sampling_gets_that_version():
    with Provider(Fail(400)) as server:
        model = subflows.Anthropic("claude-haiku-4-5", base_url=server.url, api_key=KEY)
        async with aclosing(Resources()) as resources:
            with pytest.raises(ProviderError):
                await model._send_for_batch(resources, "post", "/", content=b"{}", headers={"x-more": "1"})
    assert {"anthropic-version": "2023-06-01", "x-more": "1"}.items() <= server.requests[0].headers.items()


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"temperature": 0, "extra_headers": {"Anthropic-Version": "2026-10-21"}}, "in version 2026-10-21"),
        ({"temperature": 0, "reasoning_effort": "low"}, "while it thinks"),
        ({"temperature": 0, "top_p": 0.5}, "beside temperature"),
    ],
)
async def test_sampling_that_claude_would_refuse_is_refused_first_or_dropped(options, why):
    with Messages(Say("Done.")) as server:
        with pytest.raises(ProviderError, match=why):
            await ask(model_on(server, "claude-sonnet-4-6", **options))
        assert not server.requests
        assert (await ask(model_on(server, "claude-sonnet-4-6", drop_params=True, **options))).text == "Done."


@pytest.mark.parametrize("provider", [Messages, Anthropic])
@pytest.mark.parametrize(("field", "count"), [({"type": ["string", "null"]}, 16), ({"type": "string"}, 24)])
async def test_a_schema_at_claudes_limits_is_asked_for_through_a_tool(provider, field, count):
    schema = {"type": "object", "properties": {f"f{n}": field for n in range(count)}}
    assert (await sent(provider, output_schema=schema))["tools"][0]["name"] == EMIT_RESULT


@pytest.mark.parametrize("provider", [Messages, Anthropic, Direct])
async def test_a_schema_that_proves_too_complex_goes_by_tool_and_others_do_not(provider):
    with provider(Fail(400, "Schema is too complex for compilation."), Say("{}")) as server:
        model = model_on(server)
        assert EMIT_RESULT in json.dumps(await second_try(server, model, output_schema=SCHEMA))
        await ask(model, output_schema={"type": "integer"})
    assert "tools" not in server.requests[2].body


@pytest.mark.parametrize(("provider", "name"), [(OpenAI, "deepseek/deepseek-v4-flash"), (Responses, "deepseek-v4-pro")])
async def test_deepseek_is_not_forced_to_call_a_tool(provider, name):
    assert "tool_choice" not in await sent(provider, name, output_schema=SCHEMA)


@pytest.mark.parametrize(("provider", "name"), [(OpenAI, None), (Responses, None), (Messages, "claude-haiku-4-5")])
async def test_a_model_that_refuses_to_be_forced_is_not_forced_again(provider, name):
    with provider(Fail(400, "tool_choice 'required' is incompatible with thinking enabled"), Say("{}")) as server:
        assert "tool_choice" not in await second_try(server, model_on(server, name, **NO_MODE), output_schema=SCHEMA)


async def test_a_refusal_of_the_users_own_tool_choice_is_final():
    with Responses(Fail(400, "bad tool_choice")) as server, pytest.raises(ProviderError) as raised:
        await ask(model_on(server, tool_choice="required", **NO_MODE), output_schema=SCHEMA)
    assert not raised.value.retry


CALLED = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": ""}}]},
    {"role": "tool", "tool_call_id": "c", "content": "Seen."},
]


async def test_deepseek_gets_a_reasoning_field_on_a_past_call_that_had_none():
    body = await sent(OpenAI, "deepseek/deepseek-v4-flash", messages=CALLED, tools=[LOOK])
    assert not body["messages"][1]["reasoning_content"].strip()
    with Direct(Say("Done.")) as server:  # at an address that says nothing of it
        body = await second_try(server, model_on(server, "deepseek-v4-flash"), messages=CALLED, tools=[LOOK])
    assert not body["messages"][1]["reasoning_content"].strip()


@pytest.mark.parametrize("provider", [Responses, Direct, OpenAI])
@pytest.mark.parametrize(
    ("name", "wanted", "nearest"),
    [
        ("gpt-6.2-sol", "none", "low"),
        ("gpt-6-luna", "minimal", "low"),
        ("gpt-6-luna", "none", "none"),
        ("gpt-5.4", "max", "xhigh"),
        ("gpt-5-mini", "none", "minimal"),
    ],
)
async def test_gpt_gets_the_nearest_effort_that_it_has(provider, name, wanted, nearest):
    body = await sent(provider, f"openai/{name}" if provider is OpenAI else name, reasoning=wanted)
    assert (body.get("reasoning_effort") or body["reasoning"]["effort"]) == nearest


@pytest.mark.parametrize(
    ("provider", "name", "said"),
    [
        (Responses, "gpt-9", "Unsupported value: 'xhigh' is not supported. Supported values are: 'low' and 'high'."),
        (Direct, None, "Unsupported value: 'xhigh' is not supported. Supported values are: 'low' and 'high'."),
        (Messages, None, "This model does not support effort level 'xhigh'. Supported levels: high, low, max."),
    ],
)
async def test_a_refusal_that_lists_the_efforts_corrects_the_table(provider, name, said):
    with provider(Fail(400, said), Say("Done.")) as server:
        assert 'effort": "high"' in json.dumps(await second_try(server, model_on(server, name), reasoning="xhigh"))


def test_no_effort_in_the_table_is_one_that_litellms_denies():
    import litellm

    rows = {name: row for name, row in litellm.model_cost.items() if row.get("litellm_provider") == "openai"}
    denied = [
        (name, effort)
        for name, row in rows.items()
        for effort in EFFORTS
        if row.get(f"supports_{effort}_reasoning_effort") is False
    ]
    assert len(denied) > 20
    assert [(name, effort) for name, effort in denied if effort in profile_of(name).efforts] == []


@pytest.mark.parametrize("provider", [Responses, Direct, OpenAI])
async def test_a_400_for_an_unknown_model_is_lasting(provider):
    answer = Fail(400, "The requested model does not exist.", fields={"code": "model_not_found"})
    with provider(answer) as server, pytest.raises(ProviderError, match="Check the model's name") as raised:
        await ask(model_on(server))
    assert raised.value.lasting


def test_each_row_of_the_table_has_a_source():
    for row in ROWS:
        assert row.sources, row.names
        for kind, _, place in (source.partition(":") for source in row.sources):
            assert kind in ("https", "sdk", "recording"), row.names
            if kind == "sdk":
                package, _, file = place.partition("/")
                assert (Path(find_spec(package).origin).parent / file).is_file(), place


@recorded
def test_a_rows_recording_is_of_a_model_that_it_names():
    cited = [(row, source[10:]) for row in ROWS for source in row.sources if source.startswith("recording:")]
    assert cited
    for row, name in cited:
        assert re.search(row.names, json.loads((TRAFFIC / f"{name}.json").read_bytes())["model"], re.IGNORECASE)


# By the end of a recording's name: what the stand-in objects to in its request.
OBJECTIONS = {
    "9ed32a": "effort level 'xhigh'",
    "c98224": "expected shape",
    "3277ed": "'properties' is not supported",
    "3abd2a": "recursive",
    "fb9997": "union types",
    "7d819a": "optional parameters",
    "6c51cc": "strict tools",
    "843709": "temperature: range",
    "419745": "URL sources",
    "cf81f1": "variant `image_url`",
    "07d471": "variant `file`",
    "b2ed76": "variant `video_url`",
    "f3ec3c": "No tool output",
    "8f9b28": "this tool_choice",
    "d15da0": "temperature: range",
    "13c7bc": "Failed to load",
    "0f9d10": "variant `video_url`",
    "0cf3e2": "Logprobs",
    "d87f9a": "temperature: range",
    "c734a8": "variant `input_audio`",
    "58e6fa": "Previous response",
    "8f0e48": "'system'",
    "9cb11f": "temperature: range",
    "1503ba": "required following item",
    "a63907": "Web search options",
    "8c4c49": "file type",
}
# These turn on what only the real server knows: its models, keys and limits.
UNKNOWN_MODEL = {"84db84", "063576", "8dc745", "a0ebad", "ac24e9", "0ea2de"}
BAD_KEY = {"80072b", "d141c4", "31034f"}
TOO_LONG = {"c633db", "1a92fe", "014b2a", "758a7f", "86b1b9", "b621e1", "ecb7be"}


@pytest.fixture(scope="module")
def refused():
    cases = {path.stem[-6:]: json.loads(path.read_bytes()) for path in TRAFFIC.glob("*/*.json")}
    return {name: case for name, case in cases.items() if case["status"] == 400}


@recorded
@pytest.mark.parametrize("name", OBJECTIONS)
def test_a_stand_in_refuses_what_was_recorded_being_refused(refused, name):
    case = refused[name]
    with {"messages": Anthropic, "chat": OpenAI, "responses": Responses}[case["format"]]() as server:
        assert any(OBJECTIONS[name] in objection for objection in server.objections(case["request"]))


@recorded
@pytest.mark.parametrize(
    ("names", "fix", "is_lasting"),
    [(UNKNOWN_MODEL, "the model's name", True), (BAD_KEY, "the API key", True), (TOO_LONG, "Shorten", False)],
)
def test_a_recorded_400_names_its_fix(refused, names, fix, is_lasting):
    for name in names:
        error = Failures("provider", "model", {}).rejected(400, refused[name]["body"], {})
        assert (fix in str(error), error.lasting, error.retry) == (True, is_lasting, False), name

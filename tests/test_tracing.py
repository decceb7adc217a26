import json

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

import subflows
from subflows.models.protocol import ProviderCall
from subflows.testing import FakeModel, call, reply
from tests.agents.test_tool_images import giving, look, looks, png

pytestmark = pytest.mark.anyio


class Recorder:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("host").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def lineages(self):
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def lineage(span):
            return f"{lineage(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(lineage, spans.values()))


@pytest.fixture
def recorder():
    return Recorder()


async def shop(recorder, content):
    def stock(item: str) -> str:
        with recorder.span("query"):
            return "PRIVATE result"

    async def broken() -> None:
        raise ValueError("PRIVATE error")

    def total() -> int:
        with recorder.span("sum"):
            return 1

    def answer(request):
        if request.messages[-1]["role"] == "tool":
            return reply("PRIVATE answer", input_tokens=7, output_tokens=2)
        return reply([call("stock", item="PRIVATE argument"), call("broken")], input_tokens=3, output_tokens=1)

    async def inner(ctx):
        await ctx.agent("clerk", "PRIVATE prompt", system="PRIVATE system", tools=["stock", "broken"])

    async def main(ctx):
        ctx.log("PRIVATE log")
        with recorder.span("own"):
            await ctx.wait([ctx.workflow("inner", inner), ctx.step("total", total)])

    model = FakeModel(answer)
    model.name = "gemini/flash"
    with recorder.span("request") as request:
        traces = subflows.Traces(recorder.provider, content)
        await subflows.run(main, model=model, tools=[stock, broken], traces=traces)
        assert get_current_span() is request


async def test_spans_nest_under_the_callers_and_hold_no_content(recorder):
    await shop(recorder, content=False)
    run = "request > invoke_workflow main"
    clerk = f"{run} > invoke_workflow inner > invoke_agent clerk"
    assert recorder.lineages() == [
        "request",
        run,
        f"{run} > invoke_workflow inner",
        clerk,
        f"{clerk} > chat flash",
        f"{clerk} > chat flash",
        f"{clerk} > execute_tool broken",
        f"{clerk} > execute_tool stock",
        f"{clerk} > execute_tool stock > query",
        f"{run} > own",
        f"{run} > step total",
        f"{run} > step total > sum",
    ]
    first, second = recorder.named("chat flash")
    assert first.kind is SpanKind.CLIENT
    assert first.attributes["gen_ai.provider.name"] == "gcp.gemini"
    assert first.attributes["gen_ai.response.finish_reasons"] == ("tool_call",)
    assert second.attributes["gen_ai.usage.input_tokens"] == 7
    assert recorder.named("invoke_workflow main")[0].attributes["subflows.usage.input_tokens"] == 10
    names = ("invoke_workflow inner", "invoke_agent clerk", "execute_tool stock")
    assert [recorder.named(name)[0].attributes["gen_ai.agent.name"] for name in names] == ["inner", "clerk", "clerk"]
    assert recorder.named("execute_tool broken")[0].status.status_code is StatusCode.ERROR
    assert "PRIVATE" not in "".join(span.to_json() for span in recorder.exporter.get_finished_spans())


async def test_content_is_recorded_when_asked_for(recorder):
    await shop(recorder, content=True)
    last = recorder.named("chat flash")[1].attributes
    messages = json.loads(last["gen_ai.input.messages"])
    assert messages[0] == {"role": "user", "parts": [{"type": "text", "content": "PRIVATE prompt"}]}
    assert [each["parts"][0]["type"] for each in messages[1:]] == ["tool_call", *["tool_call_response"] * 2]
    assert messages[1]["parts"][0]["arguments"] == {"item": "PRIVATE argument"}
    answer = {"role": "assistant", "parts": [{"type": "text", "content": "PRIVATE answer"}]}
    assert json.loads(last["gen_ai.output.messages"]) == [answer]
    assert "PRIVATE system" in last["gen_ai.system_instructions"]
    assert recorder.named("execute_tool stock")[0].attributes["gen_ai.tool.call.result"] == "PRIVATE result"
    assert recorder.named("execute_tool broken")[0].status.description == "ValueError: PRIVATE error"


@pytest.mark.fake_clock
async def test_each_attempt_has_a_span_and_a_cancel_is_no_error(recorder):
    class Flaky:
        failures = iter([503, 400])

        async def complete(self, request):
            if request.name == "slow":
                await anyio.sleep_forever()
            raise subflows.ProviderError("no", status=next(self.failures))

    async def main(ctx):
        slow = ctx.agent("slow", "Wait.")
        failed = await ctx.agent("flaky", "Try.")
        slow.cancel()
        failed.unwrap()

    with pytest.raises(subflows.JobError):
        await subflows.run(main, model=Flaky(), traces=subflows.Traces(recorder.provider))
    assert [span.attributes.get("error.type") for span in recorder.named("chat")] == ["503", "400", None]
    reasons = [span.attributes.get("gen_ai.response.finish_reasons") for span in recorder.named("chat")]
    assert reasons == [None, None, ("error",)]
    assert recorder.named("invoke_agent flaky")[0].attributes["error.type"] == "provider"
    assert recorder.named("invoke_workflow main")[0].status.status_code is StatusCode.ERROR
    (slow,) = recorder.named("invoke_agent slow")
    assert (slow.attributes["subflows.status"], slow.status.status_code) == ("cancelled", StatusCode.UNSET)


async def test_a_parked_run_ends_its_spans_and_a_resumed_one_shows_what_it_reused(recorder, tmp_path, caplog):
    async def main(ctx):
        await ctx.agent("draft", "Write.")
        return (await ctx.ask("send", "Send it?")).unwrap()

    options = {"store": tmp_path / "runs.db", "traces": subflows.Traces(recorder.provider)}
    async with subflows.Session(FakeModel(), **options) as session:
        await session.wait(id := await session.start(main), until="paused")
    async with subflows.Session(FakeModel(), **options) as session:
        await session.answer(id, "send", "yes")
        await session.resume(id, main)
        await session.wait(id)
    for name in ("invoke_workflow main", "ask send"):
        assert [span.attributes["subflows.status"] for span in recorder.named(name)] == ["paused", "completed"]
    assert [span.attributes["subflows.reused"] for span in recorder.named("invoke_agent draft")] == [False, True]
    assert len(recorder.named("chat")) == 1
    assert not caplog.records


@pytest.mark.parametrize("content", [False, True])
async def test_a_providers_search_is_part_of_its_call(recorder, content):
    searches = [ProviderCall("web_search", '{"query": "PRIVATE"}'), ProviderCall("web_search", "NaN", "PRIVATE limit")]
    usage = subflows.Usage(100, 1, cache_write_tokens=90)
    source = {"url": "https://example.com/PRIVATE", "title": "", "text": ""}
    replies = [
        subflows.Reply(usage=usage, finish="paused", provider_calls=searches),
        subflows.Reply("Found.", citations=[subflows.Citation(**source)]),
    ]

    async def main(ctx):
        (await ctx.agent("a", "Look.", tools=["web_search"])).unwrap()

    traces = subflows.Traces(recorder.provider, content)
    await subflows.run(main, model=FakeModel(lambda _: replies.pop(0)), tools=[subflows.WebSearch()], traces=traces)
    first, second = (span.attributes for span in recorder.exporter.get_finished_spans() if span.name.startswith("chat"))
    assert first["gen_ai.response.finish_reasons"] == ("pause_turn",)
    assert first["gen_ai.usage.cache_write.input_tokens"] == 90
    assert first["subflows.provider_calls"] == ("web_search", "web_search")
    assert ("PRIVATE" in "".join(span.to_json() for span in recorder.exporter.get_finished_spans())) == content
    if not content:
        return
    (paused,) = json.loads(first["gen_ai.output.messages"])
    assert [part[part["type"]] for part in paused["parts"]] == [
        {"type": "web_search", "arguments": {"query": "PRIVATE"}},
        {"type": "web_search", "arguments": "NaN"},
        {"type": "web_search", "error": "PRIVATE limit"},
    ]
    assert json.loads(second["gen_ai.input.messages"])[1] == paused
    assert json.loads(second["gen_ai.output.messages"])[0]["parts"][0]["citations"] == [source]
    assert json.loads(first["gen_ai.tool.definitions"]) == [{"type": "web_search", "name": "web_search"}]


async def test_an_image_in_a_tools_result_is_a_part_with_no_content(recorder):
    traces = subflows.Traces(recorder.provider, content=True)
    await subflows.run(look, model=FakeModel(looks), tools=[giving(["A chart:", png()])], traces=traces)
    spans = recorder.exporter.get_finished_spans()
    last = [span for span in spans if span.name.startswith("chat")][-1]
    (part,) = json.loads(last.attributes["gen_ai.input.messages"])[-1]["parts"]
    assert {"type": "blob", "modality": "image"} in part["response"]
    assert recorder.named("execute_tool shot")[0].attributes["gen_ai.tool.call.result"].startswith("A chart:\n[Image")
    assert "base64" not in "".join(span.to_json() for span in spans)

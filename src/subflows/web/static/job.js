// One job: what it was asked, what was said, and how it ended.
import { badge, el, facts, textBlock } from "./dom.js";
import { costOf, count, duration, hasEnded, indented, moment, pretty, stateOf, timeOfDay, tokens } from "./words.js";

function part(title, text, state, tag = "p") {
  return el("section.part", { "data-state": state }, el("h3", null, title), text != null && textBlock(text || "(empty)", tag));
}

const isRepair = (message) => message?.role === "user" && message.content?.startsWith("structured output");

function conversation(job) {
  const { messages } = job;
  const results = new Map(messages.filter((each) => each.role === "tool").map((each) => [each.tool_call_id, each.content]));
  let repairs = 0;
  return messages.map((message, at) => {
    const text = message.content == null ? null : pretty(message.content);
    if (at > 0 && isRepair(message)) return part(`Repair ${++repairs}`, text, "retrying");
    if (message.role === "user") return part("Prompt", text);
    if (message.role !== "assistant") return null;
    const last = at === messages.length - 1;
    if (last && job.output != null && indented(text ?? "") === indented(job.output)) return null;
    const title = isRepair(messages[at + 1]) || (last && job.error_kind === "output") ? "Rejected reply" : "Reply";
    const calls = (message.tool_calls ?? []).map((call) => {
      const result = results.get(call.id);
      const block = part(["Tool call ", el("code", null, call.function.name)], indented(call.function.arguments), null, "pre");
      block.append(el("h4", null, result == null ? "No result" : "Result"), result == null ? "" : textBlock(indented(result)));
      return block;
    });
    return [(text || !calls.length) && valuePart(title, text ?? ""), calls];
  });
}

function valuePart(title, text, state) {
  return part(title, indented(text), state, /^\s*[[{]/.test(text) ? "pre" : "p");
}

export function jobHeading(job) {
  return [el("h2", null, el("bdi", null, job.path)), badge(stateOf(job))];
}

export function jobDetails(job, run) {
  const { usage } = job;
  const unsent = job.kind === "agent" && !job.messages.length;
  return [
    facts([
      ["Kind", job.kind === "workflow" ? "subflow" : job.kind],
      ["Model", job.kind === "agent" && !job.runner && (job.model ?? run.model)],
      ["Reasoning", job.reasoning],
      ["Started", job.started_at && timeOfDay(job.started_at)],
      ["Queued for", job.started_at - job.created_at > 0.05 && duration(job.started_at - job.created_at)],
      ["Took", job.started_at && job.ended_at && !job.reused && duration(job.ended_at - job.started_at)],
      ["Tokens", tokens(usage) && `${count(usage.input_tokens)} in, ${count(usage.output_tokens)} out`],
      ["From cache", usage.cache_read_tokens && count(usage.cache_read_tokens)],
      ["To cache", usage.cache_write_tokens && count(usage.cache_write_tokens)],
      ["Reasoning tokens", usage.reasoning_tokens && count(usage.reasoning_tokens)],
      ["Cost", (usage.cost || usage.cost_known === false) && costOf(usage)],
      ["Deadline", job.deadline && moment(job.deadline)],
      ["Ran again", job.reason],
    ]),
    job.error != null && part(job.status === "failed" ? `Error: ${job.error_kind}` : "Cancelled", job.error, job.status),
    job.output != null && job.kind !== "sleep" && valuePart(job.kind === "ask" ? "Answer" : "Output", job.output, "completed"),
    job.cuts.length > 0 && part("Not shown to the model", job.cuts.join("\n"), "retrying"),
    job.retries.map((retry) => part(`Failed at ${timeOfDay(retry.time)}; retry after ${duration(retry.seconds)}${retry.model ? `, with ${retry.model}` : ""}`, retry.error, "retrying")),
    job.question != null && part("Question", job.question),
    job.schema != null && part("Schema", pretty(job.schema), null, "pre"),
    job.system && part("System prompt", job.system),
    conversation(job),
    unsent && el("p.aside", null, hasEnded(job.status) ? "No request was sent." : "Its prompt is stored once it starts."),
  ];
}

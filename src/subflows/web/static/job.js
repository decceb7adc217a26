// One job: what it was asked, what was said, and how it ended. And what a person can do to it.
import { actionButton, actionForm } from "./actions.js";
import { changedFiles } from "./diffs.js";
import { badge, el, facts, part, textBlock } from "./dom.js";
import { bytes, costOf, count, duration, hasEnded, indented, moment, plural, pretty, shownJson, stateOf, timeOfDay, tokens } from "./words.js";

const said = (title, text, state, tag = "p") => part(title, text != null && textBlock(text || "(empty)", tag), state);
const valuePart = (title, text, state) => said(title, indented(text), state, /^\s*[[{]/.test(text) ? "pre" : "p");
const isRepair = (message) => message?.role === "user" && /^(structured output|the answer was refused)/.test(message.content ?? "");
const attached = (message) => message.attachments?.map(({ name, size }) => `${name} (${bytes(size)})`).join("\n");
const providerCall = ({ name, arguments: given, error }) =>
  part(["Run by the provider ", el("code", null, name)], [textBlock(indented(given)), error && textBlock(error, "p")]);

function conversation(job) {
  const { messages } = job;
  const results = new Map(messages.filter((each) => each.role === "tool").map((each) => [each.tool_call_id, each]));
  let repairs = 0;
  return messages.map((message, at) => {
    const text = message.content == null ? null : pretty(message.content);
    const files = attached(message);
    if (at > 0 && isRepair(message)) return said(`Repair ${++repairs}`, text, "retrying");
    if (message.role === "user") return [said(at ? "Message" : "Prompt", text), files && said("Attachments", files)];
    if (message.role !== "assistant") return null;
    const last = at === messages.length - 1;
    const provided = (message.provider_calls ?? []).map(providerCall);
    if (last && job.output != null && indented(text ?? "") === indented(job.output)) return provided;
    const title = isRepair(messages[at + 1]) || (last && job.error_kind === "output") ? "Rejected reply" : "Reply";
    const calls = (message.tool_calls ?? []).map((call) => {
      const result = results.get(call.id);
      return part(["Tool call ", el("code", null, call.function.name)], [
        textBlock(indented(call.function.arguments)),
        el("h4", null, result == null ? "No result" : "Result"),
        result != null && textBlock(indented(result.content)),
        result?.attachments && textBlock(attached(result), "p"),
      ]);
    });
    return [provided, (text || !calls.length) && valuePart(title, text ?? ""), calls];
  });
}

const LIMITS = { budget: "its budget was running out", timeout: "its time was running out", turns: "it had used up its turns" };

// The address is a model's word. So only a web page's is a link, and its real host stands beside the title.
function citedSource([url, citations]) {
  const address = URL.canParse(url) && new URL(url);
  const isWebPage = ["http:", "https:"].includes(address.protocol);
  const title = el("bdi", null, citations[0].title || url);
  const passages = new Set(citations.map(({ text }) => text).filter(Boolean));
  return el("li", null,
    isWebPage ? el("a", { href: address.href, target: "_blank", rel: "noopener noreferrer" }, title) : title,
    " ", el("small", null, isWebPage ? address.host : citations[0].title && url),
    [...passages].map((text) => textBlock(text, "blockquote")),
  );
}

export const batchText = (batch) =>
  `${batch.id ?? "Being submitted"}: ${plural(batch.requests, "request")} to ${batch.model}, since ${moment(batch.submitted_at)}`;

export const jobHeading = (job) => [el("h2", null, el("bdi", null, job.path)), badge(stateOf(job))];

export function jobDetails(job, run) {
  const { usage } = job;
  const unsent = job.calls_model && !job.messages.length;
  const retry = ({ time, seconds, model, error }) =>
    said(`Failed at ${timeOfDay(time)}; retry after ${duration(seconds)}${model ? `, with ${model}` : ""}`, error, "retrying");
  const ending = job.state === "failed" ? `Error: ${job.error_kind}` : job.state === "interrupted" ? "Interrupted" : "Cancelled";
  // Each keeps its place whether or not those before it are there, so an unfolded text stays unfolded.
  return Object.entries({
    facts: facts([
      ["Kind", job.has_jobs ? "subflow" : job.kind],
      ["Model", job.calls_model && !job.runner && (job.model ?? run.model)],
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
    error: job.error != null && said(ending, job.error, job.state),
    limited: job.limited && said("A limited answer", `It was told to answer with what it had, because ${LIMITS[job.limited]}.`, "retrying"),
    arguments: job.arguments != null && valuePart("Arguments", job.arguments),
    traceback: job.traceback != null && said("Traceback", job.traceback, null, "pre"),
    batch: job.batch && said("Waiting for a batch", batchText(job.batch), "waiting"),
    answer: job.answer != null && said("Answer", shownJson(job.answer), "answered"),
    output: job.output != null && job.deadline == null && valuePart(job.question != null ? "Answer" : "Output", job.output, "completed"),
    files: job.files != null && part("Changes to files", changedFiles(job.files)),
    sources: job.citations.length > 0 && part("Sources", el("ol.cited", null, [...Map.groupBy(job.citations, ({ url }) => url)].map(citedSource))),
    cuts: job.cuts.length > 0 && said("Not shown to the model", job.cuts.join("\n"), "retrying"),
    retries: job.retries.map(retry),
    question: job.question != null && said("Question", job.question),
    schema: job.schema != null && said("Schema", pretty(job.schema), null, "pre"),
    system: job.system && said("System prompt", job.system),
    conversation: conversation(job),
    reasoning: job.draft.reasoning && said("Reasoning, as it arrives", job.draft.reasoning, "running"),
    draft: job.draft.text && said("Reply, as it arrives", job.draft.text, "running"),
    unsent: unsent && el("p.aside", null, hasEnded(job.status) ? "No request was sent." : "Its prompt is stored once it starts."),
  }).map(([key, content]) => el("div", { "data-key": key }, content));
}

// One for each job, so that a half-written message waits for its own agent.
export function jobActions(job, act) {
  const { path, index } = job;
  const text = el("textarea", { rows: 2, placeholder: "Tell this agent something", "aria-label": "Message" });

  async function send() {
    if (!text.value.trim()) return;
    text.readOnly = true;
    await act("send", { path, text: text.value }).finally(() => (text.readOnly = false));
    text.value = "";
  }

  const canceller = actionButton("button", "Cancel job", () => form.attempt(() => act(`jobs/${index}/cancel`, {}, { path })));
  const form = actionForm({ label: "Send message", send, content: text, buttons: canceller });
  return (latest, run) => {
    text.hidden = form.sender.hidden = !latest.takes_messages;
    canceller.hidden = !run.live || hasEnded(latest.status);
    return [unreadMessages(latest), !(text.hidden && canceller.hidden) && form.node];
  };
}

function unreadMessages({ unread, status }) {
  if (!unread.length) return null;
  const title = hasEnded(status) ? "Sent, but never read" : "Sent. Waiting until the agent's next request";
  return el("div.unread", null, part(title, unread.map((text) => textBlock(text, "p")), "waiting"));
}

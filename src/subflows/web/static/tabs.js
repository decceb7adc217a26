// The parts of a run beside its jobs. Each has a node, and a function that brings it up to date.
import { el, empty, fill, redraw, serial, textBlock } from "./dom.js";
import { graphView } from "./graph.js";
import { bytes, count, moment, pretty, timeOfDay } from "./words.js";

const LOGS_AT_ONCE = 1000;

function sheet(page, load, draw) {
  const node = el("div.sheet", { tabindex: 0 });
  const refresh = serial(async () => {
    const data = await load().catch(page.complain);
    if (!data) return;
    const [left, opened] = [node.querySelector(".canvas")?.scrollLeft, [...node.querySelectorAll("details")].map((each) => each.open)];
    redraw(node, data, () => draw(data));
    node.querySelector(".canvas")?.scrollTo(left ?? 0, 0);
    node.querySelectorAll("details").forEach((each, at) => (each.open = opened[at] ?? false));
  });
  return { node, refresh };
}

export function workflowTab(page) {
  return sheet(page, () => page.source.workflow(page.id), (workflow) => {
    if (workflow.kind === "graph") return graphView(workflow, page);
    if (workflow.source == null) return empty("A Python workflow", "The code of ", el("code", null, workflow.name), " is not stored with its runs.");
    return el("ol.source", null, workflow.source.trimEnd().split(/\r\n?|\n/).map((line) => el("li", null, line || " ")));
  });
}

export function valuesTab(page) {
  const load = async () => ({ ...(await page.source.values(page.id)), status: page.run.status, limits: page.run.limits });
  const block = (title, value, absent) => el("section.part", null, el("h3", null, title), absent ? el("p.aside", null, absent) : textBlock(value));
  return sheet(page, load, ({ input, result, status, limits }) => {
    const set = Object.entries(limits).map(([name, value]) => `${name} = ${value === null ? "none" : count(value)}`);
    return [
      block("Result", pretty(result), status !== "completed" && "None, as the run has not completed."),
      block("Input", pretty(input), input === null && "None."),
      block("Limits", set.join("\n"), !set.length && "None were set for this run."),
    ];
  });
}

export function artifactsTab(page) {
  const row = ({ artifact, media_type, size, sha256 }) => {
    const href = page.source.artifact(page.id, sha256);
    const name = el("bdi", null, artifact);
    const link = href ? el("a", { href, download: artifact.split("/").at(-1), "data-key": artifact }, name) : [name, el("small", null, " too large for this file")];
    return el("tr", null, el("td", null, link), el("td", null, media_type), el("td.number", null, bytes(size)));
  };
  const head = () => el("thead", null, el("tr", null, el("th", null, "Download"), el("th", null, "Type"), el("th.number", null, "Size")));
  return sheet(page, async () => page.run.artifacts, (artifacts) =>
    artifacts.length
      ? el("table.artifacts", null, head(), el("tbody", null, artifacts.map(row)))
      : empty("No artifacts", "What ", el("code", null, "ctx.artifact"), " keeps can be downloaded here."),
  );
}

export function logsTab(page) {
  const lines = el("div.logs", { role: "log" });
  const tail = el("div");
  const node = el("div.sheet", { tabindex: 0 }, lines, tail);
  let after = 0;
  let room = LOGS_AT_ONCE;
  const more = el("button", { onclick: () => ((room = LOGS_AT_ONCE), refresh()) }, "Show more");
  const refresh = serial(async () => {
    const found = room > 0 && (await page.source.logs(page.id, after, room).catch(page.complain));
    if (!found) return;
    const following = after > 0 && node.scrollHeight - node.scrollTop - node.clientHeight < 8;
    after = found.next;
    room -= found.events.length;
    lines.append(...found.events.map(({ time, path, data }) =>
      el("div", null, el("time", { title: moment(time) }, timeOfDay(time)), path && el("bdi", null, path), textBlock(data.message, "span")),
    ));
    const advice = ["Lines from ", el("code", null, "ctx.log"), ", and what a script prints, show here."];
    fill(tail, !room && more, !lines.firstChild && empty("No logs", advice));
    if (following) node.scrollTop = node.scrollHeight;
  });
  return { node, refresh };
}

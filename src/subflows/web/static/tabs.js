// The parts of a run beside its jobs and logs. Each has a node, and a function that brings it up to date.
import { el, empty, part, textBlock, update } from "./dom.js";
import { graphView } from "./graph.js";
import { go, place, scroller } from "./place.js";
import { bytes, count, indented, shownJson } from "./words.js";

export function sheet(page, name, read, draw) {
  const node = el("div.sheet", { tabindex: 0 });
  const scroll = scroller(node);
  const refresh = page.loader(name, read, (data) => {
    const hadMark = node.querySelector(".failing");
    update(node, draw(data));
    if (node.isConnected) scroll.restore();
    if (!hadMark && !node.scrollTop) node.querySelector(".failing")?.scrollIntoView({ block: "nearest" });
  });
  return { node, refresh, scroll };
}

// `name` is where the address holds the offset, and `next` is null on the last page.
export function pageTurner(name, size, next) {
  const offset = Number(place()[name]) || 0;
  const turn = (label, to) => el("button", { disabled: to === null, onclick: () => go({ [name]: to || null }) }, label);
  return (offset > 0 || next !== null) && el("nav.pager", { "aria-label": "Pages" },
    turn("Previous", offset > 0 ? Math.max(offset - size, 0) : null), `Page ${count(Math.ceil(offset / size) + 1)}`, turn("Next", next),
  );
}

// A refusal, such as of a name in the address, is something to show and not a trouble with the server.
export const orRefusal = (reading) => reading.catch((error) => (error.isLasting ? { missing: error.message } : Promise.reject(error)));

export function workflowTab(page) {
  return sheet(page, "workflow", () => page.source.workflow(page.id), (workflow) => {
    if (workflow.kind === "graph") return graphView(workflow);
    if (workflow.source == null) return empty("A Python workflow", "The code of ", el("code", null, workflow.name), " is not stored with its runs.");
    const line = (text, at) =>
      at + 1 === page.run.error_line ? el("li.failing", null, text, el("p", null, page.run.error)) : el("li", null, text || " ");
    return el("ol.source", null, workflow.source.trimEnd().split(/\r\n?|\n/).map(line));
  });
}

export function valuesTab(page) {
  const block = (title, value, absent) => part(title, absent ? el("p.aside", null, absent) : textBlock(value));
  return sheet(page, "values", () => page.source.values(page.id), ({ input, result, overrides }) => {
    const set = Object.entries(page.run.limits).map(([name, value]) => `${name} = ${value === null ? "none" : count(value)}`);
    return [
      block("Result", shownJson(result), page.run.status !== "completed" && "None, as the run has not completed."),
      block("Input", shownJson(input), input === "null" && "None."),
      overrides !== "{}" && block("Overrides", indented(overrides)),
      block("Limits", set.join("\n"), !set.length && "None were set for this run."),
    ];
  });
}

const EXPORTS = { csv: "a table (CSV)", jsonl: "JSON Lines", replay: "a recording for tests" };

export function artifactsTab(page) {
  const row = ({ artifact, media_type, size, sha256 }) => {
    const href = page.source.artifact(page.id, sha256);
    const name = el("bdi", null, artifact);
    const download = href ? el("a", { href, download: artifact.split("/").at(-1) }, name) : [name, el("small", null, " too large for this file")];
    return el("tr", { "data-key": artifact }, el("td", null, download), el("td", null, media_type), el("td.number", null, bytes(size)));
  };
  const head = () => el("thead", null, el("tr", null, el("th", null, "Download"), el("th", null, "Type"), el("th.number", null, "Size")));
  const exported = ([format, label], at) => [at > 0 && " · ", el("a", { href: page.source.download(page.id, format), download: "" }, label)];
  return sheet(page, "artifacts", async () => page.run.artifacts, (artifacts) => [
    page.source.live && part("Download the jobs as", el("p", null, Object.entries(EXPORTS).map(exported))),
    artifacts.length
      ? el("table.artifacts", null, head(), el("tbody", null, artifacts.map(row)))
      : empty("No artifacts", "What ", el("code", null, "ctx.artifact"), " keeps can be downloaded here."),
  ]);
}

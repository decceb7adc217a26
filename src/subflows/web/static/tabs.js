// The parts of a run beside its jobs and logs. Each has a node, and a function that brings it up to date.
import { badge, diffBlock, el, empty, facts, owned, part, textBlock, update } from "./dom.js";
import { graphView } from "./graph.js";
import { go, link, place, scroller } from "./place.js";
import { bytes, costOf, count, duration, money, shownJson, stateOf, tokens } from "./words.js";

function sheet(page, name, read, draw) {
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
  return sheet(page, "values", () => page.source.values(page.id), ({ input, result }) => {
    const set = Object.entries(page.run.limits).map(([name, value]) => `${name} = ${value === null ? "none" : count(value)}`);
    return [
      block("Result", shownJson(result), page.run.status !== "completed" && "None, as the run has not completed."),
      block("Input", shownJson(input), input === "null" && "None."),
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

// Whatever the named rows leave of the run's total gets a last row, so that each table adds up.
function billTable(title, rows, total, rest) {
  const left = (read) => read(total) - rows.reduce((sum, { usage }) => sum + read(usage), 0);
  const remainder = { input_tokens: left(tokens), output_tokens: 0, cost: Math.max(left((usage) => usage.cost), 0) };
  const share = (usage) => (total.cost ? usage.cost / total.cost : tokens(usage) / (tokens(total) || 1));
  const row = ({ label, usage }) => el("tr", null,
    el("td", null, label),
    el("td", null, el("span.meter", null, el("i", { "data-state": "running", style: { width: `${100 * share(usage)}%` } }))),
    el("td.number", null, count(tokens(usage))),
    el("td.number", null, costOf(usage)),
  );
  return rows.length > 0 && el("table.bill", null,
    el("thead", null, el("tr", null, el("th", null, title), el("th"), el("th.number", null, "Tokens"), el("th.number", null, "Cost"))),
    el("tbody", null, rows.map(row), remainder.input_tokens > 0 && row({ label: el("span.aside", null, rest), usage: remainder })),
  );
}

export function costTab(page) {
  return sheet(page, "cost", () => page.source.costs(page.id), ({ parts, models }) => {
    const { usage, savings, forecast } = page.run;
    const saved = (amount) => Math.abs(amount) >= 0.00005 && (amount > 0 ? money(amount) : `−${money(-amount)}`);
    const named = (each) => (each.kind === "map" ? el("bdi", null, each.path) : el("a", link({ job: each.index }, { opens: true }), each.path));
    return [
      facts([
        ["Spent", costOf(usage)],
        ["Forecast", forecast && `${money(forecast.cost)}, seldom over ${money(forecast.cost_high)}`],
        ["Saved by caching", saved(savings.caching)],
        ["Saved by batches", saved(savings.batches)],
        ["Saved by reuse", saved(savings.reuse)],
        ["Input tokens", `${count(usage.input_tokens)}${usage.cache_read_tokens ? `, ${count(usage.cache_read_tokens)} from the cache` : ""}`],
        ["Output tokens", count(usage.output_tokens)],
      ]),
      billTable("By subflow", parts.map((each) => ({ label: named(each), usage: each.usage })), usage, "All other jobs"),
      billTable("By model", models.map((each) => ({ label: each.name, usage: each.usage })), usage, "Agents that did not end, or have not yet"),
    ];
  });
}

function changeBlock({ path, change, before, after, differences }) {
  const costs = [before, after].filter(Boolean).map((job) => costOf(job.usage)).join(" → ");
  const name = after ? el("a", link({ job: after.index }, { opens: true }), path) : el("bdi", null, path);
  return el("section.change", { "data-key": path },
    el("div.title", null, el("h2", null, name), el("small.tag", null, change), after && badge(stateOf(after)), el("small", null, costs)),
    differences.map(({ part: what, lines }) => part(what, lines.length ? diffBlock(lines) : el("p.aside", null, "Changed."))),
  );
}

export function compareTab(page) {
  const other = el("input", { type: "text", placeholder: "workflow-3", "aria-label": "Run to compare with" });
  const onsubmit = (event) => (event.preventDefault(), go({ with: other.value.trim().replace(/^\d+$/, "workflow-$&") }));
  const picker = owned(el("form.picker", { onsubmit }, "Compare with", other, el("button", null, "Compare")));

  async function read() {
    const id = place().with ?? page.run.reuses;
    if (document.activeElement !== other) other.value = id ?? "";
    return id && page.source.comparison(page.id, id).catch((error) => (error.isLasting ? { missing: error.message } : Promise.reject(error)));
  }

  return sheet(page, "compare", read, (found) => {
    if (!found || found.missing) return [picker, el("p.aside", null, found?.missing ?? "Name an earlier run, to see what changed in each job.")];
    const { before, after, counts, changes } = found;
    const both = (read) => `${read(before)} → ${read(after)}`;
    const hidden = counts.added + counts.removed + counts.changed - changes.length;
    return [
      picker,
      facts([
        ["Runs", both((run) => run.id)],
        ["Jobs", Object.entries(counts).map(([change, number]) => `${count(number)} ${change}`).join(", ")],
        ["Cost", both((run) => costOf(run.usage))],
        ["Time", both((run) => (run.ended_at ? duration(run.ended_at - run.started_at) : run.status))],
      ]),
      changes.map(changeBlock),
      (hidden > 0 || !found.whole) && el("p.aside", null, "These are the first. ", el("code", null, `subflows diff ${before.id} ${after.id}`), " lists them all."),
    ];
  });
}

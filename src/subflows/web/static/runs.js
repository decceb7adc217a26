// The list of runs.
import { badge, chips, el, empty, every, progress, redraw, serial } from "./dom.js";
import { age, costOf, count, moment, plural, settled, tokens } from "./words.js";

const RUN_STATUSES = ["running", "paused", "failed", "interrupted", "completed", "cancelled"];
const runFilter = { status: "", name: "", pages: [] }; // outlives the view, so that going back finds it as it was

function runRow(run, now) {
  const note = run.questions.length
    ? el("span.note", { "data-state": "waiting" }, `${plural(run.questions.length, "question")} for you`)
    : run.status === "failed" && el("span.note", null, run.error?.slice(0, 300));
  const link = el("a", { href: `#/${run.id}`, "data-key": run.id }, el("bdi", null, run.name), el("small", null, run.id));
  const failures = run.jobs.failed > 0 && el("span", { "data-state": "failed" }, `${count(run.jobs.failed)} failed`);
  return el("tr", null,
    el("td.status", null, badge(run.status)),
    el("td.name", null, el("div", null, link, note)),
    el("td.jobs", null, el("div", null, progress(run.jobs), `${count(settled(run.jobs))}/${count(run.jobs.all)}`, failures)),
    el("td.number.tokens", null, count(tokens(run.usage))),
    el("td.number.cost", null, costOf(run.usage)),
    el("td.number.age", { title: moment(run.started_at) }, age(now - run.started_at)),
  );
}

function runTable({ runs, now }) {
  if (!runs.length) {
    return runFilter.status || runFilter.name || runFilter.pages.length
      ? empty("No run matches", "Change the filter to see more.")
      : empty("No runs yet", "Start one with ", el("code", null, "subflows run FILE"), ", or give a Session this store. It will show here.");
  }
  const heads = [["status", "Status"], ["name", "Run"], ["jobs", "Jobs"], ["number.tokens", "Tokens"], ["number.cost", "Cost"], ["number.age", "Started"]];
  return el("table.runs", null,
    el("thead", null, el("tr", null, heads.map(([classes, title]) => el(`th.${classes}`, null, title)))),
    el("tbody", null, runs.map((run) => runRow(run, now))),
  );
}

export function runsView({ source, signal, complain }) {
  const filters = el("div.chips", { role: "group", "aria-label": "Status" });
  const list = el("div", {
    onkeydown(event) {
      const row = event.target.closest("tr");
      const link = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key]?.querySelector("a");
      if (link) event.preventDefault();
      link?.focus();
    },
  });
  const pager = el("nav.pager", { "aria-label": "Pages" });
  const change = (changes) => {
    Object.assign(runFilter, { pages: [] }, changes);
    load();
  };
  const load = serial(async () => {
    const { status, name, pages } = runFilter;
    const choices = [["", "All"], ...RUN_STATUSES.map((each) => [each, each])];
    redraw(filters, status, () => chips(choices, status, (status) => change({ status })));
    const page = await source.runs({ status, name, before: pages.at(-1) }).catch(complain);
    if (!page || signal.aborted) return;
    complain(null);
    redraw(list, [page.runs, status, name, Math.floor(page.now / 20)], () => runTable(page));
    const turn = (label, to) => el("button", { disabled: !to, "data-key": label, onclick: () => change({ pages: to }) }, label);
    redraw(pager, [pages, page.next], () => (pages.length > 0 || page.next) && [
      turn("Newer", pages.length > 0 && pages.slice(0, -1)),
      `Page ${pages.length + 1}`,
      turn("Older", page.next && [...pages, page.next]),
    ]);
  });
  const search = el("input", {
    type: "search", placeholder: "Filter by name or id", "aria-label": "Filter runs", value: runFilter.name,
    oninput: () => change({ name: search.value.trim() }),
  });
  document.title = "Runs · subflows";
  every(1.5, signal, load);
  load();
  return { node: el("main.list", null, el("h1", { tabindex: -1 }, "Runs"), el("div.toolbar", null, filters, search), list, pager) };
}

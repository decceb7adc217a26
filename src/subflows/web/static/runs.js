// The list of runs.
import { badge, chips, el, empty, every, progress, update } from "./dom.js";
import { go, place, scroller } from "./place.js";
import { age, costOf, count, hasEnded, moment, plural, settled, tokens } from "./words.js";

const RUN_STATUSES = ["running", "paused", "failed", "interrupted", "completed", "cancelled"];

function runNote(run) {
  const waits = (text) => el("span.note", { "data-state": "waiting" }, text);
  if (run.questions.length) return waits(`${plural(run.questions.length, "question")} for you`);
  if (run.answered.length && !run.live) return waits("answered, and waits to be resumed");
  if (run.waits_for_batch) return waits("waits for a batch");
  return run.status === "failed" && el("span.note", null, run.error?.slice(0, 300));
}

function runRow(run, now, isLost) {
  const jobs = run.progress;
  const name = el("a", { href: `#/${run.id}` }, el("bdi", null, run.name), el("small", null, run.id));
  const failures = jobs.failures > 0 && el("span", { "data-state": "failed" }, `${count(jobs.failures)} failed`);
  return el("tr", { "data-key": run.id },
    el("td.status", null, badge(isLost && !hasEnded(run.status) ? "unknown" : run.status)),
    el("td.name", null, el("div", null, name, runNote(run))),
    el("td.jobs", null, el("div", null, progress(jobs), `${count(settled(jobs))}/${count(jobs.all)}`, failures)),
    el("td.number.tokens", null, count(tokens(run.usage))),
    el("td.number.cost", null, costOf(run.usage)),
    el("td.number.age", { title: moment(run.started_at) }, age(now - run.started_at)),
  );
}

function runTable({ runs, now, isFiltered }, isLost) {
  if (!runs.length) {
    return isFiltered
      ? empty("No run matches", "Change the filter to see more.")
      : empty("No runs yet", "Start one with ", el("code", null, "subflows run FILE"), ", or give a Session this store. It will show here.");
  }
  const heads = [["status", "Status"], ["name", "Run"], ["jobs", "Jobs"], ["number.tokens", "Tokens"], ["number.cost", "Cost"], ["number.age", "Started"]];
  return el("table.runs", null,
    el("thead", null, el("tr", null, heads.map(([classes, title]) => el(`th.${classes}`, null, title)))),
    el("tbody", null, runs.map((run) => runRow(run, now, isLost))),
  );
}

export function runsView({ source, signal, loader }) {
  const filters = el("div.chips", { role: "group", "aria-label": "Status" });
  const list = el("div", {
    onkeydown(event) {
      const row = event.target.closest("tr");
      const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[event.key]?.querySelector("a");
      if (next) event.preventDefault();
      next?.focus();
    },
  });
  const pager = el("nav.pager", { "aria-label": "Pages" });
  const search = el("input", {
    type: "search", placeholder: "Filter by name or id", "aria-label": "Filter runs",
    oninput: () => change({ name: search.value.trim() }, { replace: true }),
  });
  const node = el("main.list", null, el("h1", { tabindex: -1 }, "Runs"), el("div.toolbar", null, filters, search), list, pager);
  const scroll = scroller(node);

  function change(changes, options) {
    go({ pages: null, ...changes }, options);
    scroll.toTop();
  }

  let shown = null;

  function lose(error) {
    if (shown && !error.isLasting) update(list, runTable(shown, true));
    throw error;
  }

  async function read() {
    const { status, name, pages = "" } = place();
    const address = location.hash;
    const before = pages.split(",").filter(Boolean);
    return { address, before, isFiltered: status || name || pages, ...(await source.runs({ status, name, before: before.at(-1) }).catch(lose)) };
  }

  const load = loader("runs", read, ({ address, before, ...found }) => {
    if (address !== location.hash) return;
    update(list, runTable((shown = found), false));
    const turn = (label, to) => el("button", { disabled: !to, onclick: () => change({ pages: to.join(",") }) }, label);
    update(pager, (before.length > 0 || found.next) && [
      turn("Newer", before.length > 0 && before.slice(0, -1)),
      `Page ${before.length + 1}`,
      turn("Older", found.next && [...before, found.next]),
    ]);
    scroll.restore();
  });

  function follow() {
    const { status = "", name = "" } = place();
    if (search.value.trim() !== name) search.value = name;
    update(filters, chips([["", "All"], ...RUN_STATUSES.map((each) => [each, each])], status, (status) => change({ status })));
    load();
  }

  document.title = "Runs · subflows";
  every(1.5, signal, load);
  return { node, id: null, follow };
}

// A run's jobs. Only the rows near the viewport are fetched and drawn, so the size of the run hardly matters.
import { badge, chips, el, empty, fill, icon, redraw, serial } from "./dom.js";
import { count, duration, money, stateOf, tokens } from "./words.js";

const ROW = 28;
const MARGIN = 30;
const JOB_STATUSES = ["running", "waiting", "queued", "failed", "cancelled", "completed"];

export function timeline(page) {
  const query = { status: "", path: "", fold: [] };
  let shown = { total: 0, offset: 0, jobs: [] };
  let cursor = 0;
  const drawn = new Map();

  const filters = el("div.chips", { role: "group", "aria-label": "Status" });
  const axis = el("span.track");
  const rows = el("div.rows");
  const nothing = el("div");
  const tree = el("div.tree", { role: "tree", tabindex: 0, "aria-label": "Jobs", onkeydown, onscroll }, rows);
  const search = el("input", {
    type: "search", placeholder: "Filter by path", "aria-label": "Filter jobs",
    oninput: () => narrow({ path: search.value.trim() }),
  });
  const head = el("div.row.head", { "aria-hidden": "true" },
    el("span", null, "Job"), el("span.status", null, "Status"), axis,
    el("span.number", null, "Time"), el("span.number.tokens", null, "Tokens"), el("span.number.cost", null, "Cost"),
  );

  const inView = () => [Math.floor(tree.scrollTop / ROW), Math.ceil((tree.scrollTop + innerHeight) / ROW)];
  const jobAt = (row) => shown.jobs[row - shown.offset];

  const load = serial(async () => {
    const [first, last] = inView();
    const offset = Math.max(first - MARGIN, 0);
    const limit = Math.min(last + MARGIN - offset, 1000);
    shown = (await page.source.jobs(page.id, { ...query, offset, limit }).catch(page.complain)) ?? shown;
    cursor = Math.max(Math.min(cursor, shown.total - 1), 0);
    const why = query.status || query.path ? ["No job matches", "Change the filter to see more."]
      : ["No jobs", page.run.live ? "The workflow has not started one yet." : "The workflow started none."];
    fill(nothing, !shown.total && empty(...why));
    head.hidden = !shown.total;
    draw();
  });

  function onscroll() {
    const [first, last] = inView();
    if (!jobAt(Math.max(first - 5, 0)) || !jobAt(Math.min(last + 5, shown.total - 1))) load();
  }

  function narrow(changes) {
    Object.assign(query, { fold: [] }, changes);
    tree.scrollTop = cursor = 0;
    refresh();
  }

  function toggle(job) {
    query.fold = query.fold.includes(job.index) ? query.fold.filter((each) => each !== job.index) : [...query.fold, job.index];
    load();
  }

  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const job = jobAt(cursor);
    const screen = Math.floor(tree.clientHeight / ROW) - 1;
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: screen, PageUp: -screen, End: Infinity, Home: -Infinity }[event.key];
    if (step) {
      cursor = Math.max(Math.min(cursor + step, shown.total - 1), 0);
      tree.scrollTop = Math.min(Math.max(tree.scrollTop, (cursor + 1) * ROW - tree.clientHeight), cursor * ROW);
      if (page.job !== null && jobAt(cursor)) page.open(jobAt(cursor).index);
      draw();
    } else if (job && (event.key === "Enter" || event.key === " ")) {
      page.open(job.index);
    } else if (job?.kind === "workflow" && event.key === (query.fold.includes(job.index) ? "ArrowRight" : "ArrowLeft")) {
      toggle(job);
    } else {
      return;
    }
    event.preventDefault();
  }

  // A row's element lasts while it is in the window, so that no update spoils a click, a tooltip or a screen reader's place.
  function rowFor(job) {
    const cells = ["name", "status", "track", "number", "number.tokens", "number.cost"].map((classes) => el(`span.${classes}`));
    cells[0].style.paddingLeft = `${Math.min(job.depth, 8) * 16}px`;
    const onclick = (event) => {
      cursor = shown.offset + shown.jobs.findIndex((each) => each.index === job.index);
      if (job.kind === "workflow" && event.target.closest(".twist")) toggle(job);
      else page.open(job.index);
    };
    return el("div.row", { id: `job-${job.index}`, role: "treeitem", "aria-level": job.depth + 1, title: job.path, onclick }, cells);
  }

  function update(node, job, row, { start, end, edge }) {
    const [name, status, track, time, used, cost] = node.children;
    const state = stateOf(job);
    const share = (seconds) => `${Math.min(Math.max((100 * seconds) / (edge - start), 0), 100)}%`;
    const bar = (kind, from, to) => el(`i.${kind}`, { style: { left: share(from - start), width: share(to - from) } });
    const waiting = job.status === "waiting";
    const write = (cell, text) => redraw(cell, text, () => text);
    node.style.top = `${row * ROW}px`;
    node.ariaSelected = String(job.index === page.job);
    node.ariaExpanded = job.kind === "workflow" ? String(!query.fold.includes(job.index)) : null;
    node.toggleAttribute("data-cursor", row === cursor);
    redraw(name, job.error, () => [
      el("span.twist", null, job.kind === "workflow" && icon("fold")),
      el("bdi", null, job.name),
      !["agent", "workflow"].includes(job.kind) && el("small.tag", null, job.kind),
      job.status === "failed" && el("span.note", null, job.error),
    ]);
    redraw(status, state, () => badge(state));
    Object.assign(track.dataset, { state, kind: job.kind });
    const until = job.ended_at ?? (waiting ? edge : end);
    fill(track, bar("queue", job.created_at, job.started_at ?? until), job.started_at != null && bar("work", job.started_at, until));
    write(time, job.started_at != null && !job.reused && duration((waiting ? page.now() : until) - job.started_at));
    write(used, tokens(job.usage) > 0 && count(tokens(job.usage)));
    write(cost, job.usage.cost > 0 && money(job.usage.cost));
  }

  function draw() {
    const start = page.run.resumed_at ?? page.run.started_at;
    const end = Math.max(page.clock(), start + 0.001, ...shown.jobs.map((job) => job.ended_at ?? job.created_at));
    // A pause may last for days, so the axis stops there, with a little room for what waits.
    const edge = page.run.status === "paused" ? end + 0.15 * (end - start) : end;
    const keyOf = (job) => JSON.stringify([job.index, job.path, job.kind]);
    const wanted = new Set(shown.jobs.map(keyOf));
    for (const [key, node] of drawn) {
      if (wanted.has(key)) continue;
      node.remove();
      drawn.delete(key);
    }
    shown.jobs.forEach((job, at) => {
      const node = drawn.get(keyOf(job)) ?? rowFor(job);
      drawn.set(keyOf(job), node);
      update(node, job, shown.offset + at, { start, end, edge });
      if (rows.children[at] !== node) rows.insertBefore(node, rows.children[at] ?? null);
    });
    rows.style.height = `${shown.total * ROW}px`;
    fill(axis, [0, 0.5, 1].map((part) => el("span", null, part ? duration(part * (edge - start)) : "0")));
    tree.setAttribute("aria-activedescendant", jobAt(cursor) ? `job-${jobAt(cursor).index}` : "");
  }

  function refresh() {
    const { jobs } = page.run;
    const present = JOB_STATUSES.filter((status) => jobs[status] || status === query.status);
    const choices = [["", "All", jobs.all], ...present.map((status) => [status, badge(status), jobs[status]])];
    const labelled = choices.map(([value, label, number]) => [value, label, el("b", null, count(number))]);
    redraw(filters, [jobs, query.status], () => chips(labelled, query.status, (status) => narrow({ status })));
    return load();
  }

  const node = el("div.timeline", null, el("div.toolbar", null, filters, search), head, nothing, tree);
  return { node, refresh, draw };
}

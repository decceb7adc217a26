// A run's jobs. Only the rows near the viewport are fetched and drawn, so the size of the run hardly matters.
import { badge, chips, el, empty, icon, update } from "./dom.js";
import { go, link, place, scroller } from "./place.js";
import { count, duration, money, plural, settled, stateOf, tokens } from "./words.js";

const ROW = 28;
const MARGIN = 30;
const JOB_STATES = ["running", "waiting", "answered", "queued", "failed", "interrupted", "cancelled", "completed", "reused", "again", "new"];

function mapNote({ total, started, failed, failed_jobs: failedJobs, ...ended }) {
  const failures = failed ? `${count(failed)} failed` : failedJobs > 0 && `${plural(failedJobs, "job")} failed`;
  return [
    el("span.note.vital", { "data-state": "" }, `${count(settled({ failed, ...ended }))} of ${plural(total ?? started, "item")}`),
    failures && el("span.note.vital", { "data-state": "failed" }, failures),
  ];
}

function jobNote(job) {
  if (job.kind === "map") return mapNote(job.items);
  return [
    job.reason && el("span.note.vital", { "data-state": "again" }, job.reason),
    job.limited && el("span.note.vital", { "data-state": "retrying" }, `limited by ${job.limited}`),
    job.in_batch && el("span.note", { "data-state": "waiting" }, "in a batch"),
    job.state === "failed" && el("span.note", null, job.error),
  ];
}

export function timeline(page) {
  let shown = { total: 0, offset: 0, jobs: [] };
  let cursor = 0;
  const statesSeen = new Set(); // a chip stays once it is there, so that its neighbours keep their places

  const within = el("div");
  const filters = el("div.chips", { role: "group", "aria-label": "Status" });
  const axis = el("span.track");
  const rows = el("div.rows");
  const nothing = el("div");
  const pager = el("nav.pager", { "aria-label": "Pages" });
  const tree = el("div.tree", { role: "tree", tabindex: 0, "aria-label": "Jobs", onkeydown, onscroll }, rows);
  const scroll = scroller(tree);
  const search = el("input", {
    type: "search", placeholder: "Filter by path", "aria-label": "Filter jobs",
    oninput: () => narrow({ path: search.value.trim() }, { replace: true }),
  });
  const head = el("div.row.head", { "aria-hidden": "true" },
    el("span", null, "Job"), el("span.status", null, "Status"), axis,
    el("span.number", null, "Time"), el("span.number.tokens", null, "Tokens"), el("span.number.cost", null, "Cost"),
  );

  const inView = () => [Math.floor(scroll.saved() / ROW), Math.ceil((scroll.saved() + innerHeight) / ROW)];
  const jobAt = (row) => shown.jobs[row - shown.offset];

  function queryNow() {
    const { status, path, fold, map, pages } = place();
    return { status, path, fold, map, start: pages?.split(",").at(-1) };
  }

  async function read() {
    const [first, last] = inView();
    const offset = Math.max(first - MARGIN, 0);
    const query = queryNow();
    return [query, await page.source.rows(page.id, { ...query, offset, limit: Math.min(last + MARGIN - offset, 1000) })];
  }

  const load = page.loader("jobs", read, ([query, found]) => {
    if (JSON.stringify(query) !== JSON.stringify(queryNow()) || !tree.isConnected) return;
    shown = found;
    cursor = Math.max(Math.min(cursor, shown.total - 1), 0);
    const why = query.status || query.path ? ["No job matches", "Change the filter to see more."]
      : ["No jobs", page.run.live ? "The workflow has not started one yet." : "The workflow started none."];
    update(nothing, !shown.total && empty(...why));
    head.hidden = !shown.total;
    const before = place().pages?.split(",") ?? [];
    const turn = (label, to) => el("button", { disabled: !to, onclick: () => narrow({ pages: to.join(",") }) }, label);
    update(pager, shown.paged && [
      "In start order",
      turn("Earlier", before.length > 0 && before.slice(0, -1)),
      `Page ${before.length + 1}`,
      turn("Later", shown.next !== null && [...before, shown.next]),
    ]);
    draw();
    scroll.restore();
  });

  function onscroll() {
    const [first, last] = inView();
    if (!jobAt(Math.max(first - 5, 0)) || !jobAt(Math.min(last + 5, shown.total - 1))) load();
  }

  function narrow(changes, options) {
    cursor = 0;
    go({ fold: null, pages: null, ...changes }, options);
    scroll.toTop();
  }

  function toggle(job) {
    if (job.opens) return narrow({ map: job.path });
    const toggled = new Set(place().fold?.split(","));
    if (!toggled.delete(String(job.index))) toggled.add(job.index);
    scroll.carry(() => go({ fold: [...toggled].join(",") }, { replace: true }));
  }

  const canFold = (job) => job.kind === "map" || (job.has_jobs && !shown.paged);
  const open = (job) => (job.kind === "map" ? toggle(job) : page.open(job.index));

  function onkeydown(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const job = jobAt(cursor);
    const screen = Math.floor(tree.clientHeight / ROW) - 1;
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: screen, PageUp: -screen, End: Infinity, Home: -Infinity }[event.key];
    if (step) {
      cursor = Math.max(Math.min(cursor + step, shown.total - 1), 0);
      tree.scrollTop = Math.min(Math.max(tree.scrollTop, (cursor + 1) * ROW - tree.clientHeight), cursor * ROW);
      if (page.isPanelOpen() && jobAt(cursor)?.index >= 0) page.open(jobAt(cursor).index);
      draw();
    } else if (job && (event.key === "Enter" || event.key === " ")) {
      open(job);
    } else if (job && canFold(job) && event.key === (job.folded ? "ArrowRight" : "ArrowLeft")) {
      toggle(job);
    } else {
      return;
    }
    event.preventDefault();
  }

  function rowFor(job, row, { start, end, edge }) {
    const state = page.isLost && ["running", "queued"].includes(job.state) ? "unknown" : stateOf(job);
    const share = (seconds) => `${Math.min(Math.max((100 * seconds) / (edge - start), 0), 100)}%`;
    const bar = (kind, from, to) => el(`i.${kind}`, { style: { left: share(from - start), width: share(to - from) } });
    const isWaiting = job.state === "waiting";
    const until = job.ended_at ?? (isWaiting ? edge : end);
    const onclick = (event) => {
      cursor = row;
      if (canFold(job) && event.target.closest(".twist")) toggle(job);
      else open(job);
    };
    const roles = {
      role: "treeitem", "aria-level": job.depth + 1, "aria-selected": String(job.index === place().job),
      "aria-expanded": canFold(job) && String(!job.folded),
    };
    const marks = { id: `job-${job.index}`, "data-key": job.path, "data-cursor": row === cursor, title: job.path };
    return el("div.row", { ...roles, ...marks, onclick, style: { top: `${row * ROW}px` } },
      el("span.name", { style: { paddingLeft: `${Math.min(job.depth, 8) * 16}px` } },
        el("span.twist", null, canFold(job) && icon("fold")),
        el("bdi", null, job.name),
        !["agent", "workflow"].includes(job.kind) && el("small.tag", null, job.kind),
        jobNote(job),
      ),
      el("span.status", null, badge(state)),
      el("span.track", { "data-state": state, "data-kind": job.kind === "map" ? "workflow" : job.kind },
        bar("queue", job.created_at, job.started_at ?? until),
        job.started_at != null && bar("work", job.started_at, until),
      ),
      el("span.number", null, job.started_at != null && !job.reused && duration((isWaiting ? page.now() : until) - job.started_at)),
      el("span.number.tokens", null, tokens(job.usage) > 0 && count(tokens(job.usage))),
      el("span.number.cost", null, job.usage.cost > 0 && money(job.usage.cost)),
    );
  }

  function draw() {
    const start = page.run.resumed_at ?? page.run.started_at;
    const end = Math.max(page.clock(), start + 0.001, ...shown.jobs.map((job) => job.ended_at ?? job.created_at));
    // A pause may last for days, so the axis stops there, with a little room for what waits.
    const edge = page.run.status === "paused" ? end + 0.15 * (end - start) : end;
    rows.style.height = `${shown.total * ROW}px`;
    update(rows, shown.jobs.map((job, at) => rowFor(job, shown.offset + at, { start, end, edge })));
    update(axis, [0, 0.5, 1].map((share) => el("span", null, share ? duration(share * (edge - start)) : "0")));
    tree.setAttribute("aria-activedescendant", jobAt(cursor) ? `job-${jobAt(cursor).index}` : "");
  }

  function refresh() {
    const { states, jobs } = page.run;
    const { status = "", path = "", map } = place();
    if (search.value.trim() !== path) search.value = path;
    for (const state of JOB_STATES) if (states[state] || state === status) statesSeen.add(state);
    const choices = [["", "All", jobs.all], ...[...statesSeen].map((state) => [state, badge(state), states[state] ?? 0])];
    const labelled = choices.map(([value, label, number]) => [value, label, map == null && el("b", null, count(number))]);
    update(filters, chips(labelled, status, (status) => narrow({ status })));
    const out = link({ map: null, pages: null, status: null });
    update(within, map != null && el("p.within", null, el("a", out, "All jobs"), " / ", el("b", null, map)));
    return load();
  }

  const node = el("div.timeline", null, within, el("div.toolbar", null, filters, search), head, nothing, tree, pager);
  return { node, refresh, draw, scroll };
}

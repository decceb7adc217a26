// One run: its totals, what it waits for, its tabs and the side panel.
import { actionButton } from "./actions.js";
import { compareTab } from "./compare.js";
import { costTab } from "./costs.js";
import { badge, el, empty, every, fill, isPressed, owned, progress, textBlock, unpressed, update } from "./dom.js";
import { nodeDetails } from "./graph.js";
import { batchText, jobActions, jobDetails, jobHeading } from "./job.js";
import { logsTab } from "./logs.js";
import { closePanel, go, link, place } from "./place.js";
import { questionList } from "./questions.js";
import { evaluationTab } from "./scores.js";
import { LOST } from "./sources.js";
import { artifactsTab, valuesTab, workflowTab } from "./tabs.js";
import { timeline } from "./timeline.js";
import { costOf, count, duration, hasEnded, moment, money, settled, tokens } from "./words.js";

const TABS = {
  jobs: timeline, evaluation: evaluationTab, workflow: workflowTab, logs: logsTab, cost: costTab, values: valuesTab,
  artifacts: artifactsTab, compare: compareTab,
};
const PACES = {
  rate_limit: "the provider's rate limit", server: "how much the model's server takes at once", open_files: "open files (ulimit -n)",
  max_concurrency: "max_concurrency", budget: "the budget", confirm_cost: "confirm_cost", window: "a map's window",
};

function totals(run, seconds) {
  const { progress: jobs, usage, limits, forecast } = run;
  const total = (title, value, of, meter) =>
    el("div", { "data-key": title }, el("dt", null, title), el("dd", null, el("b", null, value), of && [" ", el("small", null, of)], meter));
  const against = (title, used, limit, words) => {
    const state = used >= limit ? "failed" : used > 0.85 * limit ? "retrying" : "running";
    const meter = el("span.meter", { "aria-hidden": "true" }, el("i", { "data-state": state, style: { width: `${Math.min((100 * used) / limit, 100)}%` } }));
    return limit == null ? total(title, words(used)) : total(title, words(used), `of ${words(limit)}`, meter);
  };
  const saved = run.savings.caching + run.savings.batches + run.savings.reuse;
  return [
    total(run.items ? "Items and jobs ended" : "Jobs ended", count(settled(jobs)), `of ${count(jobs.all)}${jobs.failures ? `, ${count(jobs.failures)} failed` : ""}`, progress(jobs)),
    against("Agents", run.jobs.agents, limits.max_jobs ?? (run.kind === "script" ? limits.max_script_jobs : null), count),
    against("Tokens", tokens(usage), limits.token_budget, count),
    usage.cost_known === false ? total("Cost", costOf(usage)) : against("Cost", usage.cost, limits.cost_budget, money),
    // No meter: a timeout stands still while the run is paused, and this time does not.
    total("Time", duration(seconds), limits.timeout != null && `timeout ${duration(limits.timeout)}`),
    forecast ? total("Forecast", money(forecast.cost), `up to ${money(forecast.cost_high)}`) : saved >= 0.00005 && total("Saved", money(saved)),
  ];
}

function notices(run, isServed, isCancelling) {
  const aside = (key, ...text) => el("p.aside", { "data-key": key }, text);
  const code = (text) => el("code", null, text);
  const why = {
    interrupted: "The process that drove this run has stopped. Its finished jobs are kept.",
    paused: "No process is driving this run, so it goes on only when it is resumed.",
    completed: run.jobs.failed && "A resume retries its failed jobs, and those whose input then changes.",
  }[run.status];
  const how = isServed && {
    here: [" If it is resumed here, it runs inside ", code("subflows ui"), " and stops with it."],
    code: [" Python code is not stored. To resume, run ", code(`subflows resume ${run.id} FILE`), " or pass it to ", code("session.resume"), "."],
    command: [" It reads its table from a file. To resume, run ", code(`subflows resume ${run.id} FILE`), ", with the workflow's file."],
    evaluate: [" An evaluation's cases are not stored. To resume, call ", code(`session.evaluate(..., resume="${run.id}")`), "."],
  }[run.resumed_with ?? "here"];
  const card = (state, title, ...content) => el("section.card", { "data-state": state, "data-key": title }, el("h2", null, title), content);
  return [
    run.status === "failed" && el("section.card.error", { tabindex: 0, "data-state": "failed", "data-key": "error" },
      el("h2", null, "The run failed", run.kind === "script" && run.error_line && el("a", link({ tab: "workflow" }), `Show line ${run.error_line}`)),
      textBlock(run.error ?? "", "p"),
    ),
    isCancelling && card("retrying", "Cancelling", el("p", null, "Waiting for the run's process to stop its jobs. The request stands if you leave.")),
    run.waits_for_batch && card("waiting", "Waiting for a batch", run.batches.map((batch) => el("p.text", null, batchText(batch)))),
    run.limited_by && aside("pace", `Its pace is limited by ${PACES[run.limited_by] ?? run.limited_by}.`),
    run.overrides.length > 0 && aside("overrides", el("a", link({ tab: "values" }), "Overrides"), " apply to ", run.overrides.map((glob) => [code(glob), " "])),
    run.has_earlier_jobs && aside("earlier", "The last attempt stopped before it got back to all the jobs. Those of earlier attempts are shown too."),
    !run.live && (run.status !== "completed" || run.jobs.failed > 0) && (why || how) && aside("idle", why, how),
  ];
}

export function runView({ source, signal, report, loader }, id) {
  let ahead = 0; // of the server's clock
  let lostAt = null;
  let acting = null;
  let opener = null;
  let isClosing = false;
  let shownJob = null;
  const made = {};
  const actionsOf = new Map();
  const page = {
    source, loader, id, run: null,
    get isLost() { return lostAt !== null; },
    now: () => (source.live ? (lostAt ?? Date.now() / 1000 - ahead) : page.run.now),
    clock: () => (page.run.status === "running" ? page.now() : (page.run.ended_at ?? page.run.updated_at)),
    isPanelOpen: () => !isClosing && (place().job !== null || place().node != null),
    open: (index) => go({ job: index, node: null }, { opens: true }),
  };

  const title = el("h1", { tabindex: -1 });
  const status = el("span", { role: "status" });
  const about = el("p.about");
  const actions = el("div.actions");
  const sums = el("dl.totals");
  const notes = el("div.notices");
  const questions = questionList(source.live && answer);
  const links = el("nav.tabs", { "aria-label": "Parts of the run" });
  const body = el("div.body");
  const panelTitle = el("div.title");
  const panelBody = el("div.sheet", { tabindex: 0 });
  const panelFoot = el("footer");
  const closer = el("button", { onclick: close, title: "Escape" }, "Close");
  const panel = el("aside.job", { hidden: true, "aria-label": "Job" }, el("header", null, panelTitle, closer), panelBody, panelFoot);
  const dialog = el("dialog", { "aria-label": "Cancel this run?" },
    el("h2", null, "Cancel this run?"),
    el("p", null, "Jobs in flight are stopped. Finished ones are kept, and the run can be resumed."),
    el("div.actions", null,
      el("button", { onclick: () => dialog.close() }, "Keep it"),
      actionButton("button.danger", "Yes, cancel it", () => (dialog.close(), act("cancel"))),
    ),
  );
  const heading = el("header", null, el("div", null, el("div.title", null, title, status), about), actions);
  const summary = el("div.summary", null, heading, sums, notes, questions.node);
  const node = el("main.run", { hidden: true }, el("div.work", null, summary, links, body), panel, dialog);
  const tabNow = () => (Object.hasOwn(TABS, place().tab) ? place().tab : "jobs");

  function close() {
    if (isClosing) return;
    isClosing = panel.hidden = true;
    closePanel();
    (opener?.isConnected ? opener : body.querySelector("[tabindex]"))?.focus({ preventScroll: true });
  }

  async function act(action) {
    report("action", null);
    acting = action;
    drawSummary();
    await source.act(id, action).then(show, (error) => report("action", error.message));
    acting = null;
    drawSummary();
    title.focus();
  }

  async function answer(given) {
    await show(await source.act(id, "answer", given));
    // Never to the next question, where a key that is pressed twice would answer it unread.
    if (document.activeElement === document.body) title.focus({ preventScroll: true });
  }

  async function readPanel() {
    const { job, node: nodeId } = place();
    const key = job ?? nodeId;
    try {
      if (job !== null) return { key, job: await source.job(id, job) };
      if (nodeId == null) return { key };
      const graph = await source.workflow(id);
      return { key, drawn: [...(graph.nodes ?? []), ...(graph.removed_nodes ?? [])].find((each) => each.id === nodeId) };
    } catch (error) {
      if (source.live && !error.isLasting) throw error;
      return { key, missing: error.message };
    }
  }

  const loadPanel = loader("panel", readPanel, ({ key, job, drawn, missing }) => {
    if (key == null || key !== (place().job ?? place().node)) return;
    if (panelBody.firstChild?.dataset.key !== String(key)) panelBody.scrollTop = 0;
    shownJob = job;
    if (job && !actionsOf.has(job.path + job.index)) actionsOf.set(job.path + job.index, jobActions(job, (...call) => source.act(id, ...call).finally(loadPanel)));
    const content = job ? jobDetails(job, page.run) : drawn ? nodeDetails(drawn) : empty("Can't show this", missing);
    update(panelTitle, job && jobHeading(job), drawn && [el("h2", null, el("bdi", null, drawn.id)), badge(drawn.status)]);
    update(panelBody, el("div", { "data-key": key }, content));
    update(panelFoot, job && source.live && actionsOf.get(job.path + job.index)(job, page.run));
  });

  function tick() {
    update(sums, totals(page.run, page.clock() - page.run.started_at));
    if (tabNow() === "jobs") made.jobs?.draw();
  }

  function drawSummary() {
    const { run } = page;
    const isUnknown = page.isLost && !hasEnded(run.status);
    const isCancelling = !hasEnded(run.status) && (acting === "cancel" || run.cancelling);
    const resumed = run.attempt > 1 && `resumed ${run.attempt === 2 ? "once" : `${run.attempt - 1} times`}`;
    node.toggleAttribute("data-lost", isUnknown);
    document.title = `${run.name} · ${isUnknown ? "unknown" : run.status} · subflows`;
    update(title, el("bdi", null, run.name));
    update(status, isUnknown ? badge("unknown", `status unknown; it was ${run.status}`) : badge(run.status));
    update(about, [run.model, `started ${moment(run.started_at)}`, resumed].filter(Boolean).join("  ·  "));
    const button = (selector, label, onclick) => actionButton(selector, label, onclick, { "data-key": label, disabled: acting !== null || page.isLost });
    update(actions, source.live && [
      run.resumable && button("button.primary", "Resume", () => act("resume")),
      !hasEnded(run.status) && !isCancelling && button("button", "Cancel run", () => dialog.showModal()),
    ]);
    update(notes, notices(run, source.live, isCancelling));
    questions.show(run);
    tick();
  }

  function drawTab() {
    const { kind, artifacts } = page.run;
    const tab = tabNow();
    const names = {
      jobs: "Jobs", evaluation: page.run.is_evaluation && "Evaluation",
      workflow: { script: "Script", graph: "Graph" }[kind] ?? "Workflow", logs: "Logs", cost: "Cost",
      values: "Result and input", artifacts: ["Artifacts", artifacts.length > 0 && el("small", null, ` ${artifacts.length}`)],
      compare: source.live && "Compare",
    };
    const tabLink = ([name, label]) =>
      label && el("a", { ...link({ tab: name, job: null, node: null }), "aria-current": name === tab && "page", "data-key": name }, label);
    update(links, Object.entries(names).map(tabLink));
    for (const name of Object.keys(TABS)) if (name !== tab) report(name, null);
    made[tab] ??= TABS[tab](page);
    if (body.firstChild !== made[tab].node) made[tab].scroll.leave();
    update(body, owned(made[tab].node));
    made[tab].refresh();
    loadPanel();
  }

  async function show(run) {
    await unpressed();
    if (signal.aborted || run.now < page.run?.now) return;
    const isFirst = !page.run;
    const changesOf = (each) => JSON.stringify([each?.updated_at, each?.status, each?.live, each?.answered, each?.states.answered]);
    const hasChanged = page.isLost || changesOf(run) !== changesOf(page.run);
    [page.run, ahead, lostAt] = [run, Date.now() / 1000 - run.now, null];
    report("connection", null);
    node.hidden = false;
    drawSummary();
    if (hasChanged) drawTab();
    if (isFirst) title.focus({ preventScroll: true });
    if (isFirst) source.follow(id, signal, show, lose);
  }

  function lose() {
    lostAt ??= page.now();
    report("connection", LOST);
    if (shownJob && !hasEnded(shownJob.status)) update(panelTitle, jobHeading({ path: shownJob.path, state: "unknown" }));
    drawSummary();
  }

  function follow() {
    isClosing = false;
    const isOpening = panel.hidden && page.isPanelOpen();
    if (isOpening) opener = document.activeElement;
    panel.hidden = !page.isPanelOpen();
    if (isOpening && getComputedStyle(panel).position === "fixed") closer.focus();
    if (page.run) drawTab();
  }

  addEventListener("keydown", (event) => event.key === "Escape" && page.isPanelOpen() && !dialog.open && close(), { signal });
  every(0.5, signal, () => {
    if (!source.live || page.isLost || isPressed() || !["running", "paused"].includes(page.run?.status)) return;
    tick();
    if (shownJob?.state === "running" && page.isPanelOpen()) loadPanel();
  });
  const readRun = () => source.run(id).catch((error) => (error.isLasting ? { missing: error.message } : Promise.reject(error)));
  loader("run", readRun, (run) => (run.missing ? (fill(node, empty("Can't show this run", run.missing)).hidden = false) : show(run)))();
  return { node, id, follow };
}

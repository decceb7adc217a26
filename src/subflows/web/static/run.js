// One run: its totals, what it waits for, its tabs and the open job.
import { badge, el, empty, every, fill, progress, redraw, serial, textBlock } from "./dom.js";
import { questionCard } from "./forms.js";
import { jobDetails, jobHeading } from "./job.js";
import { artifactsTab, logsTab, valuesTab, workflowTab } from "./tabs.js";
import { timeline } from "./timeline.js";
import { costOf, count, duration, hasEnded, moment, money, settled, tokens } from "./words.js";

const QUESTIONS_AT_ONCE = 5;
const TABS = { jobs: timeline, workflow: workflowTab, logs: logsTab, artifacts: artifactsTab, values: valuesTab };

function totals(run, seconds) {
  const { jobs, usage, limits } = run;
  const total = (title, value, of, meter) => el("div", null, el("dt", null, title), el("dd", null, el("b", null, value), of && [" ", el("small", null, of)], meter));
  const against = (title, used, limit, words) => {
    const state = used >= limit ? "failed" : used > 0.85 * limit ? "retrying" : "running";
    const meter = el("span.meter", { "aria-hidden": "true" }, el("i", { "data-state": state, style: { width: `${Math.min((100 * used) / limit, 100)}%` } }));
    return limit == null ? total(title, words(used)) : total(title, words(used), `of ${words(limit)}`, meter);
  };
  return [
    total("Jobs ended", count(settled(jobs)), `of ${count(jobs.all)}${jobs.failed ? `, ${count(jobs.failed)} failed` : ""}`, progress(jobs)),
    against("Agents", jobs.agents, limits.max_jobs ?? (run.kind === "script" ? limits.max_script_jobs : null), count),
    against("Tokens", tokens(usage), limits.token_budget, count),
    usage.cost_known === false ? total("Cost", costOf(usage)) : against("Cost", usage.cost, limits.cost_budget, money),
    // No meter: a timeout stands still while the run is paused, and this time does not.
    total("Time", duration(seconds), limits.timeout != null && `timeout ${duration(limits.timeout)}`),
  ];
}

function notices(run, live) {
  const idle = !run.live && run.status !== "completed";
  const why = {
    interrupted: "The process that drove this run has stopped. Its finished jobs are kept.",
    paused: "No process is driving this run, so it goes on only when it is resumed.",
  }[run.status];
  const code = (text) => el("code", null, text);
  const how = live && (run.resumable
    ? [" If it is resumed here, it runs inside ", code("subflows ui"), " and stops with it."]
    : [" Python code is not stored. To resume, run ", code(`subflows resume ${run.id} FILE`), " or pass it to ", code("session.resume"), "."]);
  const more = run.questions.length - QUESTIONS_AT_ONCE;
  return [
    run.status === "failed" && el("section.card.error", { tabindex: 0, "data-state": "failed" },
      el("h2", null, "The run failed"), textBlock(run.error ?? "", "p"),
    ),
    idle && (why || how) && el("p.aside", null, why, how),
    more > 0 && el("p.aside", null, `${count(run.questions.length)} questions are open. These are the first ${QUESTIONS_AT_ONCE}.`),
  ];
}

export function runView({ source, signal, complain }, id) {
  let ahead = 0; // of the server's clock
  let tab = "jobs";
  let opener = null;
  const made = {};
  const cards = new Map();
  const page = {
    source, signal, complain, id, run: null, job: null,
    now: () => (source.live ? Date.now() / 1000 - ahead : page.run.now),
    clock: () => (page.run.status === "running" ? page.now() : (page.run.ended_at ?? page.run.updated_at)),
    open(index) {
      if (!panel.contains(document.activeElement)) opener = document.activeElement;
      history.replaceState(null, "", `#/${id}/${tab}${index === null ? "" : `/${index}`}`);
      go(tab, index);
    },
  };

  const title = el("h1", { tabindex: -1 });
  const status = el("span", { role: "status" });
  const about = el("p.about");
  const actions = el("div.actions");
  const sums = el("dl.totals");
  const notes = el("div.notices");
  const questions = el("div.notices");
  const links = el("nav.tabs", { "aria-label": "Parts of the run" });
  const body = el("div.body");
  const jobTitle = el("div.title");
  const jobBody = el("div.sheet", { tabindex: 0 });
  const closer = el("button", { onclick: close, title: "Escape" }, "Close");
  const panel = el("aside.job", { hidden: true, "aria-label": "Job" }, el("header", null, jobTitle, closer), jobBody);
  const dialog = el("dialog", { "aria-label": "Cancel this run?" },
    el("h2", null, "Cancel this run?"),
    el("p", null, "Jobs in flight are stopped. Finished ones are kept, and the run can be resumed."),
    el("div.actions", null,
      el("button", { onclick: () => dialog.close() }, "Keep it"),
      el("button.danger", { onclick: () => (dialog.close(), act("cancel")) }, "Yes, cancel it"),
    ),
  );
  const summary = el("div.summary", null, el("header", null, el("div", null, el("div.title", null, title, status), about), actions), sums, notes, questions);
  const node = el("main.run", { hidden: true }, el("div.work", null, summary, links, body), panel, dialog);

  function close() {
    page.open(null);
    (opener?.isConnected ? opener : body.querySelector("[tabindex]"))?.focus({ preventScroll: true });
  }

  async function act(action) {
    complain(null);
    actions.inert = true;
    await source.act(id, action).then(show, (error) => complain(error, true));
    actions.inert = false;
    title.focus();
  }

  async function answer(name, value) {
    show(await source.act(id, "answer", { name, value }));
    (questions.querySelector("input, textarea") ?? title).focus();
  }

  // A card stays as it is while its question is open, so that nothing typed is lost.
  function showQuestions() {
    const open = new Map(page.run.questions.slice(0, QUESTIONS_AT_ONCE).map((question) => [JSON.stringify(question), question]));
    for (const [key, card] of cards) {
      if (open.has(key)) continue;
      card.remove();
      cards.delete(key);
    }
    for (const [key, question] of open) {
      if (!cards.has(key)) cards.set(key, questions.appendChild(questionCard(question, source.live && answer)));
    }
  }

  const showJob = serial(async () => {
    const index = page.job;
    if (index === null) return;
    const job = await source.job(id, index).catch((error) => ({ missing: error.message }));
    if (index !== page.job) return;
    redraw(jobTitle, job, () => !job.missing && jobHeading(job));
    redraw(jobBody, job, () => (job.missing ? empty("Can't show this job", job.missing) : jobDetails(job, page.run)));
  });

  function tick() {
    const seconds = page.clock() - page.run.started_at;
    redraw(sums, [page.run.events, page.run.jobs, duration(seconds)], () => totals(page.run, seconds));
    if (tab === "jobs") made.jobs?.draw();
  }

  function showTab() {
    const { kind, artifacts } = page.run;
    const names = {
      jobs: "Jobs", workflow: { script: "Script", graph: "Graph" }[kind] ?? "Workflow", logs: "Logs",
      artifacts: ["Artifacts", artifacts.length > 0 && el("small", null, ` ${artifacts.length}`)], values: "Result and input",
    };
    redraw(links, [tab, kind, artifacts.length], () =>
      Object.entries(names).map(([name, label]) => el("a", { href: `#/${id}/${name}`, "aria-current": name === tab && "page", "data-key": name }, label)),
    );
    made[tab] ??= TABS[tab](page);
    if (body.firstChild !== made[tab].node) fill(body, made[tab].node);
    made[tab].refresh();
    showJob();
  }

  function show(run) {
    if (signal.aborted || run.now < page.run?.now) return;
    const same = page.run && ["events", "status", "live"].every((name) => page.run[name] === run[name]);
    page.run = run;
    ahead = Date.now() / 1000 - run.now;
    node.hidden = false;
    document.title = `${run.name} · ${run.status} · subflows`;
    redraw(title, run.name, () => el("bdi", null, run.name));
    redraw(status, run.status, () => badge(run.status));
    const resumed = run.attempt > 1 && `resumed ${run.attempt === 2 ? "once" : `${run.attempt - 1} times`}`;
    const line = [run.model, `started ${moment(run.started_at)}`, resumed].filter(Boolean).join("  ·  ");
    redraw(about, line, () => line);
    redraw(actions, [run.resumable, hasEnded(run.status)], () => source.live && [
      run.resumable && el("button.primary", { onclick: () => act("resume") }, "Resume"),
      !hasEnded(run.status) && el("button", { onclick: () => dialog.showModal() }, "Cancel run"),
    ]);
    redraw(notes, [run.status, run.live, run.error, run.questions.length], () => notices(run, source.live));
    showQuestions();
    tick();
    if (!same) showTab();
  }

  function go(name, index) {
    tab = Object.hasOwn(TABS, name ?? "") ? name : "jobs";
    if (index !== page.job) jobBody.scrollTop = 0;
    const opening = panel.hidden && index !== null;
    page.job = index;
    panel.hidden = index === null;
    if (opening && getComputedStyle(panel).position === "fixed") closer.focus();
    if (page.run) showTab();
  }

  addEventListener("keydown", (event) => event.key === "Escape" && page.job !== null && !dialog.open && close(), { signal });
  every(0.5, signal, () => source.live && ["running", "paused"].includes(page.run?.status) && tick());
  source.run(id).then((run) => {
    show(run);
    title.focus();
    source.follow(id, signal, (run) => (complain(null), show(run)), () => source.run(id).catch(complain));
  }, (error) => {
    fill(node, empty("Can't show this run", error.message)).hidden = false;
  });
  return { node, id, go };
}

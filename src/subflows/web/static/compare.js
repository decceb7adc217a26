// What has changed since another run: each change once, with the jobs that have it, and outcomes first.
import { diffBlock } from "./diffs.js";
import { badge, chips, el, empty, facts, owned, part, update } from "./dom.js";
import { go, link, place } from "./place.js";
import { orRefusal, pageTurner, sheet } from "./tabs.js";
import { costOf, count, duration, hasEnded, plural, stateOf } from "./words.js";

const CHANGES_ON_A_PAGE = 20;
const JOBS_ON_A_PAGE = 100;
const FROM_THE_START = { group: null, changes: null };

function changedJob({ path, before, after }) {
  const name = el("bdi", null, path);
  return [
    after ? el("a", link({ job: after.index }, { opens: true }), name) : name,
    badge(stateOf(after ?? before)),
    el("small", null, [before, after].filter(Boolean).map((job) => costOf(job.usage)).join(" → ")),
  ];
}

function changeBlock({ key, change, part: what, lines, count: jobCount, jobs }) {
  const hasMore = jobCount > jobs.length && !place().group;
  return el("section.change", { "data-key": key },
    el("div.title", null, el("h2", null, what ? `${what} changed` : change), el("small", null, plural(jobCount, "job"))),
    lines.length > 0 && diffBlock(lines),
    el("div.changed", null, jobs.map(changedJob)),
    hasMore && el("a", link({ group: key, changes: null }), `All ${count(jobCount)} jobs`),
  );
}

function comparedRuns({ before, after, counts }) {
  const both = (read) => `${read(before)} → ${read(after)}`;
  return facts([
    ["Runs", both((run) => run.id)],
    ["Jobs", Object.entries(counts).map(([change, number]) => `${count(number)} ${change}`).join(", ")],
    ["Cost", both((run) => costOf(run.usage))],
    ["Time", both((run) => (run.ended_at ? duration(run.ended_at - run.started_at) : run.status))],
  ]);
}

function atWork(done, all) {
  const bar = el("i", { "data-state": "running", style: { width: `${Math.min((100 * done) / all, 100)}%` } });
  return el("div.working", { "data-key": "working" },
    el("span", { "aria-live": "polite" }, `Comparing: ${count(done)} of ${plural(all, "job")} so far`),
    el("span.meter", { "aria-hidden": "true" }, bar),
  );
}

export function compareTab(page) {
  let shownWith = null;
  let anew = null;
  const other = el("input", { type: "text", placeholder: "workflow-3", "aria-label": "Run to compare with" });
  const narrow = (changes, options) => go({ ...FROM_THE_START, ...changes }, options);
  const onsubmit = (event) => (event.preventDefault(), narrow({ with: other.value.trim().replace(/^\d+$/, "workflow-$&"), part: null }));
  const picker = owned(el("form.picker", { onsubmit }, "Compare with", other, el("button", null, "Compare")));
  const search = owned(el("input", {
    type: "search", placeholder: "Filter by path", "aria-label": "Filter changes",
    oninput: () => go({ only: search.value.trim(), changes: null }, { replace: true }),
  }));

  async function read() {
    const { with: id = page.run.reuses, only = "", part, group, changes } = place();
    if (id !== shownWith) other.value = id ?? "";
    if (document.activeElement !== search) search.value = only;
    if (id && id !== shownWith) update(tab.node, picker, atWork(0, page.run.jobs.all));
    const query = { with: id, path: only, part, group, offset: changes, anew };
    [shownWith, anew] = [id, null];
    return id && orRefusal(page.source.changes(page.id, query));
  }

  function draw(found) {
    if (!found || found.missing) return [picker, el("p.aside", null, found?.missing ?? "Name an earlier run, to see what changed in each job.")];
    const { counts, groups, parts, differences, whole } = found;
    const { only, part: chosen = "", group, changes } = place();
    if (!whole && tab.node.isConnected) tab.refresh();
    const choices = [["", "All"], ...parts.map(([name, jobs]) => [name, name, el("b", null, count(jobs))])];
    const again = el("button", { onclick: () => ((anew = 1), tab.refresh()) }, "Compare again");
    const isNarrowed = Boolean(only || chosen || group || changes);
    return [
      picker,
      !whole && atWork(counts.added + counts.changed + counts.same, found.after.jobs.all),
      whole && found.behind && el("p.picker", null, "A run has gone on since this was compared.", again),
      comparedRuns(found),
      counts.removed > 0 && !hasEnded(found.after.status) && el("p.aside", null, "This run has not ended, so jobs that it has yet to start count as removed."),
      el("div.toolbar", { "data-key": "toolbar" },
        el("div.chips", { role: "group", "aria-label": "What changed" }, chips(choices, group ? null : chosen, (part) => narrow({ part }))),
        search,
      ),
      groups.map(changeBlock),
      whole && !groups.length && (isNarrowed ? empty("No change matches", "Change the filter to see more.") : empty("No job has changed")),
      !isNarrowed && differences.length > 0 && el("section.change", { "data-key": "run" },
        el("div.title", null, el("h2", null, "The run itself")),
        differences.map(({ part: what, lines }) => part(what, diffBlock(lines))),
      ),
      pageTurner("changes", group ? JOBS_ON_A_PAGE : CHANGES_ON_A_PAGE, found.next),
    ];
  }

  const tab = sheet(page, "compare", read, draw);
  return tab;
}

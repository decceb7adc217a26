// The frame, and which view the address names: #/ for the list, #/ID/TAB/JOB for a run.
import { el, fill, icon } from "./dom.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { fromSnapshot, server } from "./sources.js";
import { moment, parse } from "./words.js";

const embedded = parse(document.getElementById("snapshot").textContent);
const dataSource = embedded ? fromSnapshot(embedded) : server;
const crumbs = el("nav.crumbs", { "aria-label": "Breadcrumbs" });
const trouble = el("div.trouble", { role: "alert" });
let view = null;
let leaving = new AbortController();
let lasting = false;

// A failed read is forgotten at the next good one. A refused action stays until it is dismissed.
function showTrouble(error, stays = false) {
  if (lasting && !stays) return;
  lasting = stays;
  const dismiss = el("button", { onclick: () => ((lasting = false), fill(trouble)) }, "Dismiss");
  if (trouble.firstChild?.textContent !== error?.message) fill(trouble, error && [el("span", null, error.message), stays && dismiss]);
}

function route() {
  const [, named, tab, job] = location.hash.split("/");
  const id = dataSource.only ?? (/^[\w-]+$/.test(named ?? "") ? named : undefined);
  if (!view || view.id !== id) {
    leaving.abort();
    leaving = new AbortController();
    lasting = false;
    fill(trouble);
    view?.node.remove();
    const frame = { source: dataSource, signal: leaving.signal, complain: showTrouble };
    view = id ? runView(frame, id) : runsView(frame);
    document.body.append(view.node);
    view.node.querySelector("h1").focus();
    fill(crumbs,
      el(embedded ? "span.brand" : "a.brand", { href: !embedded && "#/" }, icon("logo"), "subflows"),
      !embedded && (id ? el("a", { href: "#/" }, "Runs") : el("span", null, "Runs")),
      id && el("span", null, id),
      embedded && el("small", null, `Snapshot of ${moment(embedded.run.now)}`),
    );
  }
  view.go?.(tab, /^\d+$/.test(job) ? Number(job) : null);
}

addEventListener("hashchange", route);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea")) {
    event.preventDefault();
    search.focus();
  }
});
document.body.append(crumbs, trouble);
route();

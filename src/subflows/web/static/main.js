// The frame: the breadcrumbs, the banner, and the view that the address names.
import { el, icon, serial, unpressed, update } from "./dom.js";
import { go, place } from "./place.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";
import { fromSnapshot, server } from "./sources.js";
import { moment, parse } from "./words.js";

const RETRY_SECONDS = 1.5;

const embedded = parse(document.getElementById("snapshot").textContent);
const dataSource = embedded ? fromSnapshot(embedded) : server;
const crumbs = el("nav.crumbs", { "aria-label": "Breadcrumbs" });
const banner = el("div.trouble", { role: "alert" });
let view = null;
let leaving = new AbortController();

// What one view has to tell. Each trouble has a name, and stays until that very thing works or it is dismissed.
function frameFor(signal) {
  const troubles = new Map();
  function report(name, message) {
    if (message) troubles.set(name, message);
    else troubles.delete(name);
    const dismiss = el("button", { onclick: () => report("action", null) }, "Dismiss");
    const line = (said) => el("div", { "data-key": said }, el("span", null, said), said === troubles.get("action") && dismiss);
    if (!signal.aborted) update(banner, [...new Set(troubles.values())].map(line));
  }

  // A function that reads and then draws. After a failure it tries again by itself.
  function loader(name, read, draw) {
    let timer;
    const load = serial(async () => {
      clearTimeout(timer);
      if (signal.aborted) return;
      let data;
      try {
        data = await read();
      } catch (error) {
        if (!error.isLasting) timer = setTimeout(load, RETRY_SECONDS * 1000);
        return report(name, error.message);
      }
      await unpressed();
      report(name, null);
      if (!signal.aborted) draw(data);
    });
    return load;
  }
  report("action", null);
  return { source: dataSource, signal, report, loader };
}

function route() {
  if (embedded && place().id !== dataSource.only) return go({ id: dataSource.only }, { replace: true });
  const { id } = place();
  if (!id) sessionStorage.setItem("list", location.hash || "#/");
  if (!view || view.id !== id) {
    leaving.abort();
    leaving = new AbortController();
    view?.node.remove();
    const frame = frameFor(leaving.signal);
    view = id ? runView(frame, id) : runsView(frame);
    document.body.append(view.node);
    view.node.querySelector("h1").focus({ preventScroll: true });
    update(crumbs,
      el(embedded ? "span.brand" : "a.brand", { href: !embedded && "#/" }, icon("logo"), "subflows"),
      !embedded && (id ? el("a", { href: sessionStorage.getItem("list") ?? "#/" }, "Runs") : el("span", null, "Runs")),
      id && el("span", null, id),
      embedded && el("small", null, `Snapshot of ${moment(embedded.run.now)}`),
    );
  }
  view.follow();
}

for (const type of ["popstate", "placechange"]) addEventListener(type, route);
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.closest("input, textarea")) {
    event.preventDefault();
    search.focus();
  }
});
history.scrollRestoration = "manual";
document.body.append(crumbs, banner);
route();

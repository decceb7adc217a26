// Where the person is. The address holds it all, so Back, reload and a copied link lead to the same place.
// It reads #/?FILTERS for the list, and #/ID/TAB/JOB?FILTERS for a run.

export function place() {
  const [path, query = ""] = location.hash.split(/\?(.*)/);
  const [, id, tab, job] = path.split("/");
  const named = { id: /^[\w-]+$/.test(id ?? "") ? id : null, tab: tab || "jobs", job: /^\d+$/.test(job) ? Number(job) : null };
  return { ...Object.fromEntries(new URLSearchParams(query)), ...named };
}

function addressOf({ id, tab, job, ...filters }) {
  const query = String(new URLSearchParams(Object.entries(filters).filter(([, value]) => value != null && value !== "").sort()));
  return `#/${id ? `${id}/${tab}` : ""}${id && job != null ? `/${job}` : ""}${query && `?${query}`}`;
}

// With `opens`, it opens the side panel. That is one step in the history, however many jobs are then looked at.
export function go(changes, { replace = false, opens = false } = {}) {
  const now = place();
  const isOpen = now.job !== null || now.node != null;
  const address = addressOf({ ...now, ...changes });
  if (replace || (opens && isOpen)) history.replaceState(opens ? history.state : null, "", address);
  else if (address !== location.hash) history.pushState({ opens }, "", address);
  dispatchEvent(new Event("placechange"));
}

export function closePanel() {
  if (history.state?.opens) history.back();
  else go({ job: null, node: null }, { replace: true });
}

export function link(changes, options) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes, options);
  };
  return { href: addressOf({ ...place(), ...changes }), onclick };
}

// Each place keeps its own scroll position, for as long as the browser's tab lasts.
export function scroller(node) {
  const keyNow = () => `scroll ${addressOf({ ...place(), job: null, node: null })}`;
  let shownFor = null;
  let isCarrying = false;
  node.addEventListener("scroll", () => node.isConnected && shownFor === keyNow() && sessionStorage.setItem(shownFor, node.scrollTop));
  return {
    saved: () => (isCarrying || shownFor === keyNow() ? node.scrollTop : Number(sessionStorage.getItem(keyNow()))),
    restore() {
      if (shownFor !== keyNow()) node.scrollTop = this.saved();
      shownFor = keyNow();
    },
    leave: () => (shownFor = null),
    // Goes to another place that shows much the same, and stays where it is.
    carry(move) {
      isCarrying = true;
      move();
      isCarrying = false;
      sessionStorage.setItem((shownFor = keyNow()), node.scrollTop);
    },
    toTop: () => (sessionStorage.removeItem(keyNow()), (shownFor = null)),
  };
}

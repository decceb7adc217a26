// Elements are only ever built here, from nodes and text, so nothing that a run holds can become markup.

function build(node, classes, attributes, children) {
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

export function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, attributes, children);
}

export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, attributes, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

const drawnFrom = new WeakMap();

// Draws again only when the data has changed, and hands the focus on to the element with the same key.
export function redraw(node, data, draw) {
  const text = JSON.stringify(data);
  if (drawnFrom.get(node) === text) return;
  drawnFrom.set(node, text);
  const key = node.contains(document.activeElement) && document.activeElement.dataset.key;
  fill(node, draw());
  if (key) node.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

// One call at a time. Those made meanwhile become one more, after it.
export function serial(work) {
  let busy = false;
  let again = false;
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      busy = false;
    }
  };
}

export function every(seconds, signal, work) {
  const timer = setInterval(() => document.hidden || work(), seconds * 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
}

const RING = "M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2";
const SHAPES = {
  completed: "M3 8.5l3.2 3.2L13 4.6",
  failed: "M4 4l8 8M12 4l-8 8",
  running: "M8 2.5A5.5 5.5 0 1 1 2.5 8",
  queued: RING,
  pending: RING,
  waiting: "M5.5 3.5v9M10.5 3.5v9",
  paused: "M5.5 3.5v9M10.5 3.5v9",
  cancelled: `${RING}M3.9 12.1l8.2-8.2`,
  interrupted: "M8 3v6M8 12.5v.1",
  retrying: "M13 8a5 5 0 1 1-1.6-3.7M12 1.8v3h-3",
  reused: "M6 3L3 6l3 3M3 6h6.5a3.5 3.5 0 0 1 0 7H7",
  skipped: "M3.5 4l4 4-4 4M8.5 4l4 4-4 4",
  fold: "M6 4l4 4-4 4",
  logo: "M2 3h7M5 8h9M8 13h4",
};

export function icon(name, attributes) {
  const path = svg("path", { d: SHAPES[name] ?? RING });
  return svg("svg", { class: `icon icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": "true", ...attributes }, path);
}

export function badge(state) {
  return el("span.badge", { "data-state": state }, icon(state), el("span", null, state));
}

const SHOWN_AT_FIRST = 20000;

export function textBlock(text, selector = "pre") {
  const block = el(`${selector}.text`, null, text.slice(0, SHOWN_AT_FIRST));
  if (text.length > SHOWN_AT_FIRST) {
    const label = `Show all ${text.length.toLocaleString("en")} characters`;
    block.append("\n", el("button", { onclick: () => fill(block, text) }, label));
  }
  return block;
}

export function empty(title, ...advice) {
  return el("div.empty", null, el("strong", null, title), el("p", null, advice));
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return el("dl.facts", null, known.map(([name, value]) => el("div", null, el("dt", null, name), el("dd", null, value))));
}

export function chips(choices, chosen, choose) {
  return choices.map(([value, ...label]) =>
    el("button.chip", { "aria-pressed": String(value === chosen), "data-key": `chip-${value}`, onclick: () => choose(value) }, label),
  );
}

export function progress(jobs) {
  const part = (state) => el("i", { "data-state": state, style: { width: `${(100 * jobs[state]) / jobs.all}%` } });
  return el("span.meter", { "aria-hidden": "true" }, ["completed", "failed", "cancelled"].filter((state) => jobs[state]).map(part));
}

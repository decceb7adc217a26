// Elements are only ever built here, from nodes and text, so nothing that a run holds can become markup.

function build(node, classes, attributes, children) {
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node[name] = (node.handlers ??= {})[name] = (event) => void value(event); // false would cancel it
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, present(children).map(leftInPlace));
}

// Taking a form out of the page, even for a moment, would take the focus from it. `update` knows what this stands for.
const leftInPlace = (child) => (child.isOwned && child.isConnected ? Object.assign(el("template"), { standsFor: child }) : child);

export function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElement(tag), classes, attributes, children);
}

export function svg(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, attributes, children);
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

export function fill(node, ...children) {
  node.replaceChildren(...present(children));
  return node;
}

// Changes a node's children in place until they are like these, so that focus, selection, scroll and typed text stay.
// A child is matched by its data-key, or else by its order. One that is there already is only put in its place.
export function update(node, ...children) {
  const fresh = present(children).map((child) => (child instanceof Node ? (child.standsFor ?? child) : new Text(child)));
  const keyOf = (child) => `${child.nodeName} ${child.dataset?.key ?? ""}`;
  const kept = new Set(fresh);
  const spare = Map.groupBy([...node.childNodes].filter((child) => !kept.has(child) && !child.isOwned), keyOf);
  const wanted = fresh.map((child) => {
    const old = !child.isOwned && child.parentNode !== node && spare.get(keyOf(child))?.shift();
    if (old) return become(old, child);
    if (!child.isOwned) child.querySelectorAll?.("template").forEach((each) => each.replaceWith(each.standsFor));
    return child;
  });
  const staying = new Set(wanted);
  for (const child of [...node.childNodes]) if (!staying.has(child)) child.remove();
  wanted.forEach((child, at) => node.childNodes[at] !== child && node.insertBefore(child, node.childNodes[at] ?? null));
}

// For an element with state of its own, such as a form. `update` moves it, and never looks inside.
export const owned = (node) => Object.assign(node, { isOwned: true });

function become(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (name === "style") old.style.cssText = fresh.style.cssText;
    else if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...old.handlers, ...fresh.handlers })) old[name] = fresh.handlers?.[name] ?? null;
  old.handlers = fresh.handlers;
  old.wholeText = fresh.wholeText;
  update(old, old.showsAll && fresh.wholeText != null ? fresh.wholeText : [...fresh.childNodes]);
  return old;
}

// While a button is held down, nothing moves under it.
let pressed = null;
addEventListener("pointerdown", () => (pressed ??= Promise.withResolvers()), true);
for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
  addEventListener(type, (event) => {
    if (type === "blur" && event.target !== window) return;
    const released = pressed;
    pressed = null;
    setTimeout(() => released?.resolve());
  }, true);
}
export const isPressed = () => pressed !== null;
export const unpressed = async () => pressed?.promise;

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
  answered: "M3 8.5l3.2 3.2L13 4.6",
  again: "M13 8a5 5 0 1 1-1.6-3.7M12 1.8v3h-3",
  new: "M3.5 8h9M8 3.5v9",
  removed: "M3.5 8h9",
  unknown: "M5.5 6a2.5 2.5 0 1 1 3.6 2.2C8.4 8.6 8 9 8 10M8 13v.1",
  fold: "M6 4l4 4-4 4",
  logo: "M2 3h7M5 8h9M8 13h4",
};

export function icon(name, attributes) {
  const path = svg("path", { d: SHAPES[name] ?? RING });
  return svg("svg", { class: `icon icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": "true", ...attributes }, path);
}

export function badge(state, label = state === "again" ? "ran again" : state) {
  return el("span.badge", { "data-state": state }, icon(state), el("span", null, label));
}

const SHOWN_AT_FIRST = 20000;

export function textBlock(text, selector = "pre") {
  const block = el(`${selector}.text`, null, text.slice(0, SHOWN_AT_FIRST));
  if (text.length > SHOWN_AT_FIRST) {
    const onclick = ({ target: { parentNode: shown } }) => fill(Object.assign(shown, { showsAll: true }), shown.wholeText);
    block.append("\n", el("button", { onclick }, `Show all ${text.length.toLocaleString("en")} characters`));
  }
  return Object.assign(block, { wholeText: text });
}

export function part(title, content, state) {
  return el("section.part", { "data-state": state }, el("h3", null, title), content);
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

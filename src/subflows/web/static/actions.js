// What a person sends: it goes once, and only to what they were looking at.
import { el, fill, owned } from "./dom.js";

const DOUBLE_CLICK_MS = 700;

// An action changes the page, so the second click of a double click may land on anything. It is dropped.
let actedAt = null;
export const noteClick = (event) => (actedAt = event.detail > 0 ? event : null);
addEventListener("input", () => (actedAt = null), true);
addEventListener("click", (event) => {
  if (actedAt === null || event.detail === 0) return;
  const isSameSpot = Math.hypot(event.clientX - actedAt.clientX, event.clientY - actedAt.clientY) < 6;
  const isSoon = event.timeStamp - actedAt.timeStamp < DOUBLE_CLICK_MS;
  if (isSameSpot && (event.detail > 1 || (isSoon && event.target !== actedAt.target))) {
    event.preventDefault();
    event.stopPropagation();
  }
}, true);

export function actionButton(selector, label, act, attributes) {
  return el(selector, { type: "button", ...attributes, onclick: (event) => (noteClick(event), act()) }, label);
}

// Ctrl+Enter sends from anywhere, and Enter from a field that shows one line. A key that is held down sends nothing more.
function sendOnEnter(event) {
  const { key, target, ctrlKey, metaKey, shiftKey, isComposing, repeat } = event;
  if (key !== "Enter" || isComposing) return;
  const isOneLine = target.matches("input") || (target.rows === 1 && !target.value.includes("\n"));
  if (!(ctrlKey || metaKey || (isOneLine && !shiftKey))) return;
  event.preventDefault();
  if (!repeat) event.currentTarget.requestSubmit();
}

// A form that does one thing at a time. What goes wrong is told beside its buttons, which stay in view.
export function actionForm({ label, send, content, buttons, onProblem }) {
  const problem = el("p.problem", { role: "alert" });
  const sender = el("button.primary", { onclick: noteClick }, label);
  const onsubmit = (event) => (event.preventDefault(), attempt(send));
  const foot = el("div.foot", null, problem, el("div.actions", null, sender, buttons));
  const node = owned(el("form", { onsubmit, onkeydown: sendOnEnter }, content, foot));

  function tell(error) {
    fill(problem, error?.message);
    onProblem?.(error);
    if (error) problem.scrollIntoView({ block: "nearest" });
  }

  async function attempt(work) {
    if (node.ariaBusy) return;
    node.ariaBusy = "true";
    tell(null);
    await work().catch(tell);
    node.ariaBusy = null;
  }
  return { node, sender, tell, attempt };
}

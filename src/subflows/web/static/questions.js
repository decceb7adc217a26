// A run's questions. A form lasts as long as the page, so what was typed is still there if its answer is refused.
import { badge, el, fill, owned, part, textBlock, update } from "./dom.js";
import { field, wholeAsJson } from "./forms.js";
import { count, indented, parseExactly, shownJson } from "./words.js";

const QUESTIONS_AT_ONCE = 5;
const TOOL_CALL = /^(May .*? call \S+) with (\{.*\})\?$/s;
const DOUBLE_CLICK_MS = 700;

let lastSend = null;

// The second click of a double click may land on the next question's button.
function refuseSecondClick(event) {
  const { timeStamp, clientX, clientY, target, detail } = event;
  const isSameSpot = Math.hypot(clientX - lastSend?.clientX, clientY - lastSend?.clientY) < 6;
  const isOtherButton = isSameSpot && target !== lastSend.target && timeStamp - lastSend.timeStamp < DOUBLE_CLICK_MS;
  if (detail > 1 || (detail > 0 && isOtherButton)) event.preventDefault();
  else lastSend = { timeStamp, clientX, clientY, target };
}

// A tool call's arguments are shown whole, each as the text that it is.
function askedText(text) {
  const [, lead, json] = TOOL_CALL.exec(text) ?? [];
  try {
    const argument = ([name, value]) => part(name, textBlock(typeof value === "string" ? value : indented(JSON.stringify(value))));
    return [el("p", null, `${lead}?`), Object.entries(parseExactly(json)).map(argument)];
  } catch {
    return textBlock(text, "p");
  }
}

function answerForm(question, refused, send) {
  const schema = question.schema ?? { type: "string" };
  const asFields = (given) => field(schema, schema, "Your answer", true, 0, given);
  let shown = asFields(refused && parseExactly(refused.json));
  let isJson = false;
  let isSending = false;
  const holder = el("div", null, shown.node);
  const problem = el("p.problem", { role: "alert" });
  const reason = /\/approve-\d+$/.test(question.name) && el("input", { type: "text" });

  function switchView({ target }) {
    let value;
    try {
      value = shown.read();
    } catch (error) {
      if (isJson && holder.querySelector("textarea").value.trim()) return fill(problem, error.message);
    }
    isJson = !isJson;
    shown = isJson ? wholeAsJson(schema, value) : asFields(value);
    fill(holder, shown.node);
    fill(target, isJson ? "Use the form" : "Edit as JSON");
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    fill(problem);
    try {
      const value = shown.read();
      await send({ name: question.name, value, reason: value === false && reason ? reason.value : undefined });
    } catch (error) {
      fill(problem, error.message);
    }
    isSending = false;
  }

  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit();
  return owned(el("form", { onsubmit, onkeydown },
    holder,
    reason && el("label.field", null, el("span", null, "Reason", el("small", null, " if you say no; the agent is told")), reason),
    problem,
    el("div.actions", null,
      el("button.primary", { onclick: refuseSecondClick }, "Send answer"),
      schema.properties && el("button.quiet", { type: "button", onclick: switchView }, "Edit as JSON"),
    ),
  ));
}

export function questionList(send) {
  const node = el("div.notices");
  const forms = new Map();
  const order = new Map();

  function card(question, run) {
    const { name, text, json, reason } = question;
    const state = json == null ? "waiting" : "answered";
    const refused = Object.hasOwn(run.refused, name) ? run.refused[name] : undefined;
    const key = JSON.stringify([name, text, question.schema]);
    if (state === "waiting" && send && !forms.has(key)) forms.set(key, answerForm(question, refused, send));
    const answer = json != null && el("div", null,
      part("Answer", textBlock(shownJson(json), "p"), "answered"),
      reason && part("Reason", textBlock(reason, "p")),
      !run.live && el("p.aside", null, "The run takes this answer when it is resumed."),
    );
    return el("section.card.question", { "data-key": name, "data-state": state, "aria-label": `Question ${name}` },
      el("div", null,
        el("h2", null, badge(state), el("bdi", null, name)),
        el("div.asked", null, askedText(text)),
        refused && el("p.problem", { role: "alert" }, refused.why),
      ),
      answer || forms.get(key),
    );
  }

  function show(run) {
    const shown = [...run.questions.slice(0, QUESTIONS_AT_ONCE), ...run.answered.slice(0, QUESTIONS_AT_ONCE)];
    for (const { name } of shown) if (!order.has(name)) order.set(name, order.size);
    const more = run.open_questions > QUESTIONS_AT_ONCE;
    update(node,
      more && el("p.aside", null, `${count(run.open_questions)} questions are open. These are the first ${QUESTIONS_AT_ONCE}.`),
      shown.sort((a, b) => order.get(a.name) - order.get(b.name)).map((question) => card(question, run)),
    );
  }
  return { node, show };
}

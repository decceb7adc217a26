// A run's questions. A form lasts as long as the page, so what was typed is still there if its answer is refused.
import { actionForm } from "./actions.js";
import { badge, el, fill, part, textBlock, update } from "./dom.js";
import { field, markProblem, wholeAsJson } from "./forms.js";
import { count, indented, parseExactly, shownJson } from "./words.js";

const QUESTIONS_AT_ONCE = 5;
const TOOL_CALL = /^(May .*? call \S+) with (\{.*\})\?$/s;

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

function answerForm(question, refused, sendAnswer) {
  const schema = question.schema ?? { type: "string" };
  const asFields = (given) => field(schema, schema, [], true, given);
  let fields = asFields(refused && parseExactly(refused.json));
  let json = null; // while it is shown in their place
  let refusal = null;
  const holder = el("div", null, fields.node);
  const reason = /\/approve-\d+$/.test(question.name) && el("input", { type: "text" });

  function toFields() {
    const box = json.node.querySelector("textarea");
    if (box.value === box.defaultValue) return fields;
    const made = asFields(json.read());
    if (made.isJson) throw new Error("The form has no fields for all of this. Send it as JSON, or take out what is extra.");
    return made;
  }

  async function switchView() {
    if (json) [fields, json] = [toFields(), null];
    else json = wholeAsJson(schema, fields.read({ isDraft: true }));
    fill(holder, (json ?? fields).node);
    fill(switcher, json ? "Use the form" : "Edit as JSON");
  }

  async function send() {
    const value = (json ?? fields).read();
    await sendAnswer({ name: question.name, fingerprint: question.fingerprint, value, reason: value === false && reason ? reason.value : undefined });
    if (form.node.isConnected && refusal) throw new Error(refusal.why);
  }

  const switcher = schema.properties && el("button.quiet", { type: "button", onclick: () => form.attempt(switchView) }, "Edit as JSON");
  const form = actionForm({
    label: "Send answer", send, buttons: switcher, onProblem: (error) => markProblem(holder, error),
    content: [holder, reason && el("label.field", null, el("span", null, "Reason", el("small", null, " if you say no; the agent is told")), reason)],
  });

  // The run's own validators refuse an answer some time after the server has taken it.
  return (latest) => {
    const isNews = latest && (!form.node.isConnected || JSON.stringify(latest) !== JSON.stringify(refusal));
    refusal = latest;
    if (isNews) queueMicrotask(() => form.tell(new Error(latest.why))); // once it is back in the page
    return form.node;
  };
}

export function questionList(send) {
  const node = el("div.notices");
  const forms = new Map();
  const order = new Map();

  function card(question, run) {
    const { name, text, json, reason } = question;
    const state = json == null ? "waiting" : "answered";
    const refused = Object.hasOwn(run.refused, name) ? run.refused[name] : undefined;
    const fingerprint = run.fingerprints[name]; // the server takes an answer only to the question that was shown
    const key = JSON.stringify([name, fingerprint]);
    if (state === "waiting" && send && !forms.has(key)) forms.set(key, answerForm({ ...question, fingerprint }, refused, send));
    const answer = json != null && el("div", null,
      part("Answer", textBlock(shownJson(json), "p"), "answered"),
      reason && part("Reason", textBlock(reason, "p")),
      !run.live && el("p.aside", null, "The run takes this answer when it is resumed."),
    );
    return el("section.card.question", { "data-key": name, "data-state": state, "aria-label": `Question ${name}` },
      el("div", null,
        el("h2", null, badge(state), el("bdi", null, name)),
        el("div.asked", null, askedText(text)),
        refused && !send && el("p.problem", null, refused.why),
      ),
      answer || forms.get(key)?.(refused),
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

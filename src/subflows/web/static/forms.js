// A question's form, from its JSON Schema. The server validates; whatever has no field of its own is typed as JSON.
import { badge, el, fill, textBlock } from "./dom.js";
import { parse, pretty } from "./words.js";

let groupsMade = 0;

// Follows references, and takes the null out of an optional type.
function plainSchema(schema, root) {
  let nullable = false;
  for (let step = 0; step < 8; step++) {
    if (schema === null || typeof schema !== "object") break;
    const { $ref, anyOf, oneOf, allOf, ...rest } = schema;
    const branches = anyOf ?? oneOf ?? allOf;
    const others = branches?.filter((branch) => branch.type !== "null");
    if ($ref?.startsWith("#")) {
      schema = { ...$ref.split("/").slice(1).reduce((part, name) => part?.[name], root), ...rest };
    } else if (others?.length === 1) {
      nullable ||= branches.length > 1;
      schema = { ...others[0], ...rest };
    } else {
      const types = [schema.type].flat().filter((type) => type !== "null");
      nullable ||= [schema.type].flat().includes("null");
      const choices = "const" in schema ? [schema.const] : schema.enum;
      return { ...rest, nullable, enum: choices, type: types.length === 1 ? types[0] : undefined };
    }
  }
  return {};
}

// A field is its node and a function that reads it, which gives undefined while it is blank.
function field(raw, root, name, required, depth) {
  const schema = plainSchema(raw, root);
  const needed = required && !schema.nullable;
  const title = depth ? (raw.title ?? name) : name;
  const caption = [title, !needed && el("small", null, " optional")];
  const hint = depth > 0 && schema.description && el("small", null, schema.description);
  const group = (...inside) => el("fieldset", null, el("legend", null, caption), hint, inside);
  const labelled = (input, read, note) => ({
    node: el("label.field", null, el("span", null, caption, note && el("small", null, ` ${note}`)), hint, input),
    read: () => (input.value.trim() === "" ? undefined : read(input.value)),
  });
  const picks = (type, values, chosen) => {
    const name = `choice-${groupsMade++}`;
    const inputs = values.map((value) => el("input", { type, name, checked: chosen(value), required: needed && type === "radio" }));
    const word = (value) => (value === true ? "Yes" : value === false ? "No" : pretty(value));
    const labels = inputs.map((input, at) => el("label.pick", null, input, word(values[at])));
    return [group(el("div.picks", null, labels)), () => values.filter((_, at) => inputs[at].checked)];
  };

  if (schema.enum || schema.type === "boolean") {
    const [node, picked] = picks("radio", schema.enum ?? [true, false], (value) => value === schema.default);
    return { node, read: () => picked()[0] };
  }
  if (schema.type === "object" && schema.properties && depth < 4 && needed) {
    const parts = Object.entries(schema.properties).map(([key, part]) => {
      const asked = schema.required?.includes(key) ?? false;
      return { key, blank: asked ? null : undefined, ...field(part, root, key, asked, depth + 1) };
    });
    const nodes = el("div.fields", null, parts.map((part) => part.node));
    const read = () => Object.fromEntries(parts.map((part) => [part.key, part.read() ?? part.blank]));
    return { node: depth ? group(nodes) : nodes, read };
  }
  const items = schema.type === "array" ? plainSchema(schema.items, root) : {};
  if (items.enum) {
    const [node, picked] = picks("checkbox", items.enum, (value) => Array.isArray(schema.default) && schema.default.includes(value));
    return { node, read: picked };
  }
  if (items.type === "string") {
    const input = el("textarea", { rows: 2 }, Array.isArray(schema.default) && schema.default.join("\n"));
    const { node, read } = labelled(input, (text) => text.split("\n").filter((line) => line.trim()), "one on each line");
    return { node, read: () => read() ?? (needed ? [] : undefined) };
  }
  const given = schema.default == null ? "" : pretty(schema.default);
  if (schema.type === "integer" || schema.type === "number") {
    const step = schema.type === "integer" ? 1 : "any";
    const input = el("input", { type: "number", step, min: schema.minimum, max: schema.maximum, required: needed, value: given });
    return labelled(input, (text) => (/^-?[1-9]\d*$/.test(text) ? parse(text) : Number(text)));
  }
  if (schema.type === "string") {
    const { node, read } = labelled(el("textarea", { rows: depth ? 1 : 2, required: needed && !depth }, given), String);
    return { node, read: () => read() ?? (needed ? "" : undefined) };
  }
  const asJson = (text) => {
    try {
      return parse(text);
    } catch {
      throw new Error(`${title} is not JSON. Text goes in double quotes.`);
    }
  };
  const typed = el("textarea.code", { rows: 3, required: needed, spellcheck: "false" }, given && JSON.stringify(schema.default));
  const { node, read } = labelled(typed, asJson, "as JSON");
  return { node: el("div", null, node, el("details", null, el("summary", null, "Schema"), textBlock(pretty(raw)))), read };
}

export function questionCard(question, send) {
  const heading = el("h2", null, badge("waiting"), el("bdi", null, question.name));
  const asked = el("div.asked", { tabindex: 0 }, textBlock(question.text, "p"));
  const card = el("section.card.question", { "aria-label": `Question ${question.name}` }, el("div", null, heading, asked));
  if (!send) return card;

  const schema = question.schema ?? { type: "string" };
  const { node, read } = field(schema, schema, "Your answer", true, 0);
  const problem = el("p.problem", { role: "alert" });
  let sending = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (sending) return;
    sending = true;
    try {
      await send(question.name, read() ?? null);
    } catch (error) {
      fill(problem, error.message);
    }
    sending = false;
  };
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && event.currentTarget.requestSubmit();
  card.append(el("form", { onsubmit, onkeydown }, node, problem, el("button.primary", null, "Send answer")));
  return card;
}

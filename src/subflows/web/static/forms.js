// A form from a JSON Schema. What it sends is what it shows: a default is filled in, and never applied unseen.
// The server validates. Whatever has no field of its own is typed as JSON.
import { el, textBlock } from "./dom.js";
import { parseExactly, pretty } from "./words.js";

const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
const FORMAT_HINTS = { date: "YYYY-MM-DD", "date-time": "YYYY-MM-DDThh:mm:ssZ", time: "hh:mm:ssZ" };
const DEEPEST_GROUP = 5;

let groupsMade = 0;

// Follows references, and takes the null out of an optional type.
function plainSchema(schema, root) {
  let nullable = false;
  for (let step = 0; step < 8; step++) {
    if (schema === null || typeof schema !== "object") break;
    const { $ref, anyOf, oneOf, allOf, ...rest } = schema;
    const branches = anyOf ?? oneOf ?? allOf;
    const others = branches?.filter((branch) => branch.type !== "null");
    const isDecimal = others?.length === 2 && others[0].type === "number" && others[1].type === "string";
    nullable ||= others?.length < branches?.length || [schema.type].flat().includes("null") || Boolean(schema.enum?.includes(null));
    if ($ref?.startsWith("#")) {
      schema = { ...$ref.split("/").slice(1).reduce((inner, name) => inner?.[name], root), ...rest };
    } else if (others?.length === 1) {
      schema = { ...others[0], ...rest };
    } else {
      const types = [schema.type].flat().filter((type) => type !== "null");
      const choices = "const" in schema ? [schema.const] : schema.enum?.filter((choice) => choice !== null);
      return { ...rest, nullable, enum: choices, type: isDecimal ? "decimal" : types.length === 1 ? types[0] : undefined };
    }
  }
  return {};
}

// The schema with its references written out, a few levels deep.
function spelledOut(schema, root, depth = 0) {
  if (schema === null || typeof schema !== "object" || JSON.isRawJSON(schema)) return schema;
  if (Array.isArray(schema)) return schema.map((each) => spelledOut(each, root, depth));
  const { $ref, $defs, ...rest } = schema;
  if (typeof $ref === "string" && depth < 3) {
    return spelledOut({ ...$ref.split("/").slice(1).reduce((inner, name) => inner?.[name], root), ...rest }, root, depth + 1);
  }
  return Object.fromEntries(Object.entries({ $ref, ...rest }).map(([name, value]) => [name, spelledOut(value, root, depth)]));
}

// Each kind of field gives its node, and a function that reads it. That gives undefined while the field is blank.

function choiceField({ schema, initial, group, mayBeLeft }) {
  const name = `choice-${groupsMade++}`;
  const values = [...(schema.enum ?? [true, false]), ...(schema.nullable ? [null] : mayBeLeft ? [undefined] : [])];
  const word = (value) => (value === true ? "Yes" : value === false ? "No" : pretty(value ?? "None"));
  const isChosen = (value) => JSON.stringify(value ?? null) === JSON.stringify(initial ?? null);
  const inputs = values.map((value) => el("input", { type: "radio", name, checked: isChosen(value), required: true }));
  const labels = inputs.map((input, at) => el("label.pick", null, input, word(values[at])));
  const read = () => values[inputs.findIndex((input) => input.checked)] ?? undefined;
  return { node: group(el("div.picks", null, labels)), read };
}

function choicesField({ initial, group, touch }, values) {
  const chosen = (Array.isArray(initial) ? initial : []).map((value) => JSON.stringify(value));
  const inputs = values.map((value) => el("input", { type: "checkbox", checked: chosen.includes(JSON.stringify(value)), oninput: touch }));
  const picked = () => values.filter((_, at) => inputs[at].checked);
  const node = group(el("div.picks", null, inputs.map((input, at) => el("label.pick", null, input, pretty(values[at])))));
  return { node, read: () => (picked().length ? picked() : undefined), blank: [] };
}

function objectField({ schema, root, initial, group, depth, mayBeLeft }) {
  const parts = Object.entries(schema.properties).map(([key, inner]) => {
    const isRequired = schema.required?.includes(key) ?? false;
    return { key, ...field(inner, root, key, isRequired, depth + 1, initial?.[key]) };
  });
  const fields = el("fieldset", null, el("div.fields", null, parts.map((each) => each.node)));
  const toggle = () => (fields.hidden = fields.disabled = !wanted.checked);
  const wanted = el("input", { type: "checkbox", checked: initial != null || !(schema.nullable || mayBeLeft), oninput: toggle });
  toggle();
  const option = (schema.nullable || mayBeLeft) && el("label.pick", null, wanted, "Fill this in");
  const read = () => (wanted.checked ? Object.fromEntries(parts.map((each) => [each.key, each.read()])) : undefined);
  return { node: depth || option ? group(option, fields) : fields.firstChild, read };
}

function linesField({ initial, labelled }) {
  const input = el("textarea", { rows: 2 }, initial?.join("\n"));
  return { ...labelled(input, (text) => text.split("\n").filter((line) => line.trim()), "one on each line"), blank: [] };
}

function numberField({ schema, initial, labelled, title }) {
  const input = el("input", { type: "text", inputmode: "decimal", value: initial == null ? "" : pretty(initial) });
  return labelled(input, (typed) => {
    const text = typed.trim().replace(/^\+/, "").replace(/^(-?)0*(?=\d)/, "$1").replace(/^(-?)\./, (_, sign) => `${sign}0.`);
    if (text === "" || text === "null") return text ? null : undefined;
    // A decimal is a number or a text to its schema. As text it keeps the digits that a double would lose.
    if (schema.type === "decimal" && String(Number(text)) !== text) return typed;
    if (!JSON_NUMBER.test(text)) throw new Error(`${title} must be a number, such as 12.5.`);
    return JSON.rawJSON(text);
  });
}

function textField({ schema, initial, labelled, depth }) {
  const input = el("textarea", { rows: depth || schema.format ? 1 : 2, required: !depth && !schema.nullable }, initial);
  return { ...labelled(input, String, FORMAT_HINTS[schema.format]), blank: "" };
}

function jsonField({ raw, schema, root, initial, labelled, title }) {
  const input = el("textarea.code", { rows: 3, spellcheck: "false" }, initial != null && JSON.stringify(initial, null, 2));
  const { node, read } = labelled(input, (text) => {
    try {
      return text.trim() ? parseExactly(text) : undefined;
    } catch {
      throw new Error(`${title} is not JSON. Text goes in double quotes.`);
    }
  }, "as JSON");
  const about = el("details", null, el("summary", null, "Schema"), textBlock(pretty(spelledOut(raw, root))));
  return { node: el("div", null, node, about), read, blank: { array: [], object: {} }[schema.type] };
}

function control(context) {
  const { schema, root, depth, initial } = context;
  const items = schema.type === "array" ? plainSchema(schema.items, root) : {};
  const fitsLines = (initial ?? []).every?.((each) => typeof each === "string" && each.trim() && !each.includes("\n"));
  if (schema.enum || schema.type === "boolean") return choiceField(context);
  if (schema.type === "object" && schema.properties && depth < DEEPEST_GROUP) return objectField(context);
  if (items.enum && !items.nullable) return choicesField(context, items.enum);
  if (items.type === "string" && !items.nullable && fitsLines) return linesField(context);
  if (["integer", "number", "decimal"].includes(schema.type)) return numberField(context);
  return schema.type === "string" ? textField(context) : jsonField(context);
}

// `given` is what the field starts with, in place of its default.
export function field(raw, root, name, isRequired, depth, given, makeControl = control) {
  const schema = plainSchema(raw, root);
  const initial = given === undefined ? schema.default : given;
  const title = depth ? (raw.title ?? name) : name;
  const mayBeLeft = !isRequired && initial === undefined;
  let isTouched = false;
  const touch = () => (isTouched = true);
  const caption = [title, (schema.nullable || mayBeLeft) && el("small", null, " optional")];
  const hint = depth > 0 && schema.description && el("small", null, schema.description);
  const group = (...inside) => el("fieldset", null, el("legend", null, caption), hint, inside);
  const labelled = (input, convert, note) => ({
    node: el("label.field", { oninput: touch }, el("span", null, caption, note && el("small", null, ` ${note}`)), hint, input),
    read: () => (input.value === "" ? undefined : convert(input.value)),
  });
  const made = makeControl({ raw, schema, root, initial, title, depth, mayBeLeft, touch, group, labelled });

  function read() {
    const value = made.read();
    if (value !== undefined) return value;
    if (!isTouched && initial != null && JSON.stringify(initial) === JSON.stringify(made.blank)) return initial;
    if (schema.nullable) return null;
    if (mayBeLeft && !(isTouched && "blank" in made)) return undefined;
    if (made.blank === undefined) throw new Error(`${title} needs a value.`);
    return made.blank;
  }
  return { node: made.node, read };
}

export const wholeAsJson = (schema, given) => field(schema, schema, "Your answer", true, 0, given, jsonField);

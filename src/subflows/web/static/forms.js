// A form from a JSON Schema. What it sends is what it shows: a default is filled in, and never applied unseen.
// The server validates. Whatever has no field of its own is typed as JSON.
import { el, fill, textBlock } from "./dom.js";
import { parseExactly, pretty } from "./words.js";

const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
const FORMAT_HINTS = { date: "YYYY-MM-DD", "date-time": "YYYY-MM-DDThh:mm:ssZ", time: "hh:mm:ssZ" };
const DEEPEST_GROUP = 5;

const LEFT_OUT = Symbol("left out");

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
// A draft is read as far as it goes, and nothing in it is refused.

function choiceField({ schema, initial, group }) {
  const name = `choice-${groupsMade++}`;
  const values = [...(schema.enum ?? [true, false]), ...(schema.nullable ? [null] : [])];
  const word = (value) => (value === true ? "Yes" : value === false ? "No" : pretty(value ?? "None"));
  const isChosen = (value) => JSON.stringify(value ?? null) === JSON.stringify(initial ?? null);
  const inputs = values.map((value) => el("input", { type: "radio", name, checked: isChosen(value) }));
  const labels = inputs.map((input, at) => el("label.pick", null, input, word(values[at])));
  const read = () => values[inputs.findIndex((input) => input.checked)] ?? undefined;
  return { node: group(el("div.picks", null, labels)), read };
}

function choicesField({ initial, group }, values) {
  const chosen = (Array.isArray(initial) ? initial : []).map((value) => JSON.stringify(value));
  const inputs = values.map((value) => el("input", { type: "checkbox", checked: chosen.includes(JSON.stringify(value)) }));
  const picked = () => values.filter((_, at) => inputs[at].checked);
  const node = group(el("div.picks", null, inputs.map((input, at) => el("label.pick", null, input, pretty(values[at])))));
  return { node, read: () => (picked().length ? picked() : undefined), blank: [] };
}

function objectField({ schema, root, initial, group, path }) {
  const parts = Object.entries(schema.properties).map(([key, inner]) => {
    const given = initial == null ? undefined : Object.hasOwn(initial, key) ? initial[key] : LEFT_OUT;
    return { key, ...field(inner, root, [...path, key], schema.required?.includes(key) ?? false, given) };
  });
  const fields = el("fieldset", null, el("div.fields", null, parts.map((each) => each.node)));
  const toggle = () => (fields.hidden = !wanted.checked);
  const wanted = el("input", { type: "checkbox", checked: initial != null || !schema.nullable, oninput: toggle });
  toggle();
  const option = schema.nullable && el("label.pick", null, wanted, "Fill this in");
  const read = (how) => (wanted.checked ? Object.fromEntries(parts.map((each) => [each.key, each.read(how)])) : undefined);
  return { node: path.length || option ? group(option, fields) : fields.firstChild, read };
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

function textField({ schema, initial, labelled, path }) {
  const input = el("textarea", { rows: path.length || schema.format ? 1 : 2, required: !path.length && !schema.nullable }, initial);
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
  return { node: el("div", null, node, about), read, blank: { array: [], object: {} }[schema.type], isJson: true };
}

// A value that its field could not show whole, such as an object with a key too many, is shown as JSON.
function control(context) {
  const { schema, root, path, initial } = context;
  const items = schema.type === "array" ? plainSchema(schema.items, root) : {};
  const holds = (fits) => initial == null || fits(initial);
  const among = (values) => (value) => values.some((each) => JSON.stringify(each) === JSON.stringify(value));
  const listOf = (fits) => (value) => Array.isArray(value) && value.every(fits);
  const isText = (value) => typeof value === "string";
  const isLine = (value) => isText(value) && value.trim() && !value.includes("\n");
  const isNumeric = (value) => typeof value !== "object" || JSON.isRawJSON(value);
  const hasFields = (value) => !isNumeric(value) && !Array.isArray(value) && Object.keys(value).every((key) => Object.hasOwn(schema.properties, key));
  if ((schema.enum || schema.type === "boolean") && holds(among(schema.enum ?? [true, false]))) return choiceField(context);
  if (schema.type === "object" && schema.properties && path.length < DEEPEST_GROUP && holds(hasFields)) return objectField(context);
  if (items.enum && !items.nullable && holds(listOf(among(items.enum)))) return choicesField(context, items.enum);
  if (items.type === "string" && !items.nullable && holds(listOf(isLine))) return linesField(context);
  if (["integer", "number", "decimal"].includes(schema.type) && holds(isNumeric)) return numberField(context);
  return schema.type === "string" && holds(isText) ? textField(context) : jsonField(context);
}

const refusesBlank = (schema) => schema.format || schema.pattern || schema.minLength || schema.minItems || schema.minProperties;

// `given` is what the field starts with, in place of its default.
export function field(raw, root, path, isRequired, given, makeControl = control) {
  const schema = plainSchema(raw, root);
  const initial = given === undefined || given === LEFT_OUT ? schema.default : given;
  const title = path.length ? (raw.title ?? path.at(-1)) : "Your answer";
  const caption = () => [title, schema.nullable && el("small", null, " optional")];
  const hint = () => path.length > 0 && schema.description && el("small", null, schema.description);
  const group = (...inside) => el("fieldset", null, el("legend", null, caption()), hint(), inside);
  const labelled = (input, convert, note) => ({
    node: el("label.field", null, el("span", null, caption(), note && el("small", null, ` ${note}`)), hint(), input),
    read(how) {
      try {
        return input.value === "" ? undefined : convert(input.value);
      } catch (error) {
        if (how?.isDraft) return input.value;
        throw Object.assign(error, { path });
      }
    },
  });
  const make = (initial) => makeControl({ raw, schema, root, path, initial, title, group, labelled });
  let made = make(initial);
  let isTouched = false;

  // A schema does not tell what a `default_factory` makes. So a field is left out only while a box says so.
  const mayBeLeft = !isRequired && (schema.default === undefined || (schema.default === null && !schema.nullable));
  const hasBlank = schema.nullable || (made.blank !== undefined && !refusesBlank(schema));
  const isLeftAtFirst = mayBeLeft && (given === LEFT_OUT || (given === undefined && !hasBlank));
  const leave = el("input", { type: "checkbox", checked: isLeftAtFirst, oninput: () => leave.checked && fill(holder, (made = make()).node) });
  const holder = el("div", { oninput: () => ([isTouched, leave.checked] = [true, false]) }, made.node);
  const option = mayBeLeft && el("label.pick.leave", null, leave, "Leave out, so that any default applies");

  function read(how) {
    if (leave.checked) return undefined;
    const value = made.read(how);
    if (value !== undefined) return value;
    if (!isTouched && initial != null && JSON.stringify(initial) === JSON.stringify(made.blank)) return initial;
    if (schema.nullable) return null;
    if (made.blank !== undefined) return made.blank;
    if (how?.isDraft) return null;
    throw Object.assign(new Error(`${title} needs a value.`), { path });
  }
  return { node: el("div.entry", { "data-path": path.join(".") }, holder, option), read, isJson: made.isJson };
}

export const wholeAsJson = (schema, given) => field(schema, schema, [], true, given, jsonField);

// Marks the fields that an error is about, and goes to the first. The server names them by their paths.
export function markProblem(form, error) {
  const isSaid = (path) => [":", "["].some((end) => error.message.replaceAll("output.", "answer.").includes(`answer.${path}${end}`));
  const named = (path) => (error.path ? error.path.join(".") === path : isSaid(path));
  const entries = [...form.querySelectorAll(".entry")];
  for (const entry of entries) entry.toggleAttribute("data-wrong", Boolean(error && named(entry.dataset.path)));
  const first = form.querySelector("[data-wrong] :is(input, textarea)");
  first?.scrollIntoView({ block: "center" });
  if (!document.activeElement.matches("input, textarea")) first?.focus({ preventScroll: true });
}

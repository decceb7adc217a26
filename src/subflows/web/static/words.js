// Numbers, times and values, as people read them.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const tokens = (usage) => usage.input_tokens + usage.output_tokens;
export const money = (cost) => (cost > 0 && cost < 0.00005 ? "<$0.0001" : `$${cost.toFixed(cost && cost < 1 ? 4 : 2)}`);
export function costOf(usage) {
  if (usage.cost_known !== false) return money(usage.cost);
  return usage.cost ? `${money(usage.cost)} + unknown` : "unknown";
}
export const moment = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
export const timeOfDay = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
export const settled = (jobs) => jobs.completed + jobs.failed + jobs.cancelled;
export const caseless = (text) => text.toLowerCase().toUpperCase().normalize();
export const hasEnded = (status) => ["completed", "failed", "cancelled"].includes(status);

export function stateOf(job) {
  if (job.retrying) return "retrying";
  return job.reused && job.state === "completed" ? "reused" : job.state;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)}m ${whole % 60}s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)}h ${Math.floor(whole / 60) % 60}m`;
  return `${Math.floor(whole / 86400)}d ${Math.floor(whole / 3600) % 24}h`;
}

export function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [];
  return size ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}

export function bytes(size) {
  return size < 1000 ? `${size} B` : size < 1e6 ? `${(size / 1e3).toFixed(1)} kB` : `${(size / 1e6).toFixed(1)} MB`;
}

// A number that a double would write otherwise, such as a long id or 2.0, keeps its digits.
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value,
  );
}

// The same for only the integers that a double can't hold, so that all else can be reckoned with.
export function parse(text) {
  return JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );
}

export const pretty = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[^\s"[\]{},:]+|\S/g;

// JSON text with other white space, and nothing else changed. Any other text stays as it is.
export function indented(text) {
  if (!/^\s*[[{]/.test(text)) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 40))}`;
  return text.match(JSON_TOKEN).map((token) => {
    if (token === "{" || token === "[") return (depth++, token + line());
    if (token === "}" || token === "]") return (depth--, line() + token);
    if (token === ",") return token + line();
    return token === ":" ? ": " : token;
  }).join("");
}

// A stored JSON value for a person: a string without its quotes.
export const shownJson = (text) => (text.startsWith('"') ? JSON.parse(text) : indented(text));

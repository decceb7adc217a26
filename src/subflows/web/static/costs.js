// What a run cost: by its parts, dearest first and level by level, and by model.
import { el, facts } from "./dom.js";
import { link, place } from "./place.js";
import { ROWS_ON_A_PAGE } from "./sources.js";
import { pageTurner, sheet } from "./tabs.js";
import { costOf, count, money, tokens } from "./words.js";

const WHOLE_RUN = "/"; // in the address, where nothing would mean the first level that has something to compare
const namesIn = (path) => path.split(/(?<=[^/])\//); // a name may begin with a slash

// Whatever the named rows leave of the total gets a last row, so that each table adds up.
function billTable(title, rows, total, rest) {
  const left = (read) => read(total) - rows.reduce((sum, { usage }) => sum + read(usage), 0);
  const remainder = { input_tokens: left(tokens), output_tokens: 0, cost: Math.max(left((usage) => usage.cost), 0), cost_known: total.cost_known };
  const share = (usage) => (total.cost ? usage.cost / total.cost : tokens(usage) / (tokens(total) || 1));
  const row = ({ label, usage }) => el("tr", null,
    el("td", null, label),
    el("td", null, el("span.meter", null, el("i", { "data-state": "running", style: { width: `${100 * share(usage)}%` } }))),
    el("td.number", null, count(tokens(usage))),
    el("td.number", null, costOf(usage)),
  );
  return rows.length > 0 && el("table.bill", null,
    el("thead", null, el("tr", null, el("th", null, title), el("th"), el("th.number", null, "Tokens"), el("th.number", null, "Cost"))),
    el("tbody", null, rows.map(row), remainder.input_tokens > 0 && row({ label: el("span.aside", null, rest), usage: remainder })),
  );
}

function trailTo(under) {
  const names = namesIn(under);
  const up = (path, label) => [el("a", link({ under: path, parts: null }), el("bdi", null, label)), " / "];
  return el("nav.trail", { "aria-label": "Levels" },
    up(WHOLE_RUN, "The whole run"),
    names.slice(0, -1).map((name, at) => up(names.slice(0, at + 1).join("/"), name)),
    el("b", null, el("bdi", null, names.at(-1))),
  );
}

function billRow({ path, index, opens, usage }) {
  const name = el("bdi", null, namesIn(path).at(-1));
  const target = opens ? link({ under: path, parts: null }) : link({ job: index }, { opens: true });
  return { label: el("a", target, name, opens && "/"), usage };
}

export function costTab(page) {
  async function read() {
    const chosen = place().under;
    const offset = Number(place().parts) || 0;
    let under = chosen === WHOLE_RUN ? "" : (chosen ?? "");
    for (;;) {
      const level = await page.source.costs(page.id, under, offset);
      const [only] = level.parts;
      const isOneSubflow = level.total === 1 && only?.opens && only.index !== null;
      if (chosen != null || !isOneSubflow) return { ...level, under, offset };
      under = only.path;
    }
  }

  return sheet(page, "cost", read, ({ parts, total, models, under, offset, usage: ofLevel }) => {
    const { usage, savings, forecast } = page.run;
    const saved = (amount) => Math.abs(amount) >= 0.00005 && (amount > 0 ? money(amount) : `−${money(-amount)}`);
    const next = offset + ROWS_ON_A_PAGE;
    const turner = pageTurner("parts", ROWS_ON_A_PAGE, next < total ? next : null);
    return [
      facts([
        ["Spent", costOf(usage)],
        ["Forecast", forecast && `${money(forecast.cost)}, seldom over ${money(forecast.cost_high)}`],
        ["Saved by caching", saved(savings.caching)],
        ["Saved by batches", saved(savings.batches)],
        ["Saved by reuse", saved(savings.reuse)],
        ["Input tokens", `${count(usage.input_tokens)}${usage.cache_read_tokens ? `, ${count(usage.cache_read_tokens)} from the cache` : ""}`],
        ["Output tokens", count(usage.output_tokens)],
      ]),
      el("div.bounded", null,
        under && trailTo(under),
        parts.length > 0 && billTable("By subflow, map and job", parts.map(billRow), under ? ofLevel : usage, "All others"),
        under && !parts.length && el("p.aside", null, "Nothing was spent here."),
        turner,
      ),
      billTable("By model", models.map((each) => ({ label: each.name, usage: each.usage })), usage, "Agents that did not end, or have not yet"),
    ];
  });
}

// An evaluation: each variant's score against its cost, and the cases that it got wrong.
import { el, empty, svg, textBlock } from "./dom.js";
import { link, place } from "./place.js";
import { ROWS_ON_A_PAGE } from "./sources.js";
import { pageTurner, sheet } from "./tabs.js";
import { count, hasEnded, plural, pretty } from "./words.js";

const PLOT = { widest: 760, height: 300, left: 42, top: 24, bottom: 40, inset: 28, unknown: 80, line: 14, letter: 6.8 };

const percent = (share, round = Math.round) => `${(round(share * 1000) / 10).toFixed(1)}%`;
const intervalOf = ({ low, high }) => `${percent(low, Math.floor)} to ${percent(high, Math.ceil)}`;
const dollars = (cost) => (cost === null ? "unknown" : `$${cost.toLocaleString("en", cost < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 2 })}`);
const toVariant = (name) => link({ variant: name, cases: null });

function verdictOn(report, { name, stopped }) {
  if (name === report.best) return { state: "completed", tag: "best" };
  if (name === report.likely) return { state: "retrying", tag: "likely" };
  return { state: { passed: "running", cases: "running", failed: "failed", errors: "failed" }[stopped] ?? "" };
}

// Prices differ by factors, so the scale is logarithmic unless a variant is free or all are close.
function costScale(costs, from, to) {
  const [least, most] = [Math.min(...costs), Math.max(...costs)];
  if (least > 0 && most > 10 * least) {
    const at = (cost) => from + ((to - from) * Math.log(cost / least)) / Math.log(most / least);
    const powers = Array.from({ length: 24 }, (_, power) => 10 ** (power - 14));
    const within = (multiples) => powers.flatMap((power) => multiples.map((each) => each * power)).filter((cost) => cost >= least && cost <= most);
    return { at, ticks: within([1, 3]).length * 70 < to - from ? within([1, 3]) : within([1]), isLogarithmic: true };
  }
  const power = 10 ** Math.floor(Math.log10(most || 1));
  const step = [0.5, 1, 2, 5].map((each) => each * power).find((each) => most / each <= 4);
  const ticks = Array.from({ length: Math.floor(most / step) + 1 }, (_, at) => at * step);
  return { at: (cost) => from + ((to - from) * cost) / (most || 1), ticks };
}

// Each label takes the nearest place that covers no other label and no interval, or else the one that covers least.
function placeLabels(points, width) {
  const taken = points.flatMap(({ x, y, high, low }) => [
    { left: x - 2, right: x + 2, top: high, bottom: low, harm: 1 },
    { left: x - 5, right: x + 5, top: y - 5, bottom: y + 5, harm: 10 },
  ]);
  const meets = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const harmOf = (box) => taken.reduce((sum, other) => sum + (meets(box, other) ? other.harm : 0), 0);
  for (const point of points) {
    const { x, y, high, low } = point;
    const size = point.label.length * PLOT.letter;
    const boxAt = (left, middle) => ({ left, right: left + size, top: middle - PLOT.line / 2, bottom: middle + PLOT.line / 2, harm: 10 });
    const beside = (down) => [boxAt(x + 9, y + down * PLOT.line), boxAt(x - 9 - size, y + down * PLOT.line)];
    const centred = Math.max(Math.min(x - size / 2, width - size), 0);
    const places = [...beside(0), boxAt(centred, high - 13), boxAt(centred, low + 10), ...[1, -1, 2, -2, 3, 4].flatMap(beside)];
    const fitting = places.filter((box) => box.left >= PLOT.left && box.right <= width && box.top >= 0 && box.bottom <= PLOT.height - PLOT.bottom);
    point.box = fitting.toSorted((a, b) => harmOf(a) - harmOf(b))[0] ?? places[2];
    taken.push(point.box);
  }
}

function plotOf(report, width) {
  const scored = report.variants.filter((each) => each.score !== null);
  if (!scored.length) return null;
  const unpriced = scored.filter((each) => each.cost === null);
  const costs = scored.map((each) => each.cost).filter((cost) => cost !== null);
  const edge = !costs.length ? PLOT.left : width - (unpriced.length && PLOT.unknown); // those with no price stand to its right
  const scale = costs.length ? costScale(costs, PLOT.left + PLOT.inset, edge - PLOT.inset) : { ticks: [] };
  const floor = PLOT.height - PLOT.bottom;
  const lowest = Math.min(Math.floor(Math.min(report.at_least ?? 1, ...scored.map((each) => each.low)) * 5), 4); // in fifths
  const yOf = (score) => PLOT.top + ((floor - PLOT.top) * (1 - score)) / (1 - lowest / 5);
  const xOf = (each) => (each.cost === null ? edge + ((width - edge) * (unpriced.indexOf(each) + 0.5)) / unpriced.length : scale.at(each.cost));
  const across = (score) => ({ x1: PLOT.left, x2: width, y1: yOf(score), y2: yOf(score) });
  const below = (x, down, text) => svg("text", { x, y: floor + down, "text-anchor": "middle" }, text);
  const points = scored.map((variant) => {
    const { state, tag } = verdictOn(report, variant);
    const name = variant.name.length > 28 ? `…${variant.name.slice(-27)}` : variant.name;
    return { variant, state, x: xOf(variant), y: yOf(variant.score), high: yOf(variant.high), low: yOf(variant.low), label: tag ? `${name} (${tag})` : name };
  });
  placeLabels(points, width);
  const mark = ({ variant, state, x, y, high, low, label, box }) => svg("a", toVariant(variant.name),
    svg("g.point", { "data-state": state },
      svg("title", null, `${variant.name}: ${percent(variant.score)} (${intervalOf(variant)}), ${dollars(variant.cost)} a case`),
      svg("path", { d: `M${x - 4} ${high}h8m-4 0V${low}m-4 0h8` }),
      svg("circle", { cx: x, cy: y, r: 4 }),
      svg("text", { x: box.left, y: box.bottom - 3 }, label),
    ),
  );
  const grid = [0, 1, 2, 3, 4, 5].slice(lowest).map((fifth) => [
    svg("line.rule", across(fifth / 5)),
    svg("text", { x: PLOT.left - 6, y: yOf(fifth / 5) + 4, "text-anchor": "end" }, `${20 * fifth}%`),
  ]);
  return svg("svg.plot", { role: "group", "aria-label": "Score against cost", width, viewBox: `0 0 ${width} ${PLOT.height}` },
    grid,
    scale.ticks.map((cost) => below(scale.at(cost), 16, dollars(cost))),
    costs.length > 0 && below((PLOT.left + edge) / 2, 34, `Cost of one case${scale.isLogarithmic ? " (log scale)" : ""}`),
    unpriced.length > 0 && [svg("line.rule", { x1: edge, x2: edge, y1: PLOT.top, y2: floor }), below((edge + width) / 2, 16, "cost unknown")],
    report.at_least !== null && svg("g.bar", null,
      svg("line", across(report.at_least)),
      svg("text", { x: PLOT.left + 2, y: yOf(report.at_least) - 4 }, `at least ${Number((report.at_least * 100).toFixed(4))}%`),
    ),
    points.map(mark),
  );
}

function scoreTable(report) {
  const row = (variant) => {
    const { state, tag } = verdictOn(report, variant);
    return el("tr", { "data-key": variant.name, "data-state": state },
      el("td", null, el("a", toVariant(variant.name), el("bdi", null, variant.name)), tag && el("small.tag", null, tag), el("small", null, variant.standing)),
      el("td.number", null, variant.score === null ? "none" : [percent(variant.score), el("small", null, intervalOf(variant))]),
      el("td.number", null, dollars(variant.cost)),
      el("td.number", null, variant.wrong ? el("a", toVariant(variant.name), `${count(variant.wrong)} wrong`) : "0 wrong", el("small", null, `of ${count(variant.cases)}`)),
    );
  };
  const head = el("tr", null, el("th", null, "Variant"), ["Score, 95% interval", "One case", "Cases"].map((title) => el("th.number", null, title)));
  return el("table.scores", null, el("thead", null, head), el("tbody", null, report.variants.map(row)));
}

function variantDetails(variant, cases, offset) {
  const row = ({ path, index, output, error }) => {
    const name = `Case ${path.split("/").at(-1)}`;
    return el("tr", { "data-key": path },
      el("td", null, index === null ? name : el("a", link({ job: index }, { opens: true }), name)),
      el("td", null, error === null ? output : el("span", { "data-state": "failed" }, error)),
      el("td", null, el("a", link({ tab: "jobs", job: null, path: `${path}/`, status: null, map: null, pages: null }), "Jobs")),
    );
  };
  const head = el("tr", null, el("th", null, "Counted from 0"), el("th", null, "What it gave"), el("th"));
  const next = offset + ROWS_ON_A_PAGE;
  return [
    el("nav.trail", null, el("a", toVariant(null), "All variants"), " / ", el("b", null, el("bdi", null, variant.name))),
    el("p.verdict", null, `${plural(variant.wrong, "wrong case")} of ${count(variant.cases)}.`),
    Object.keys(variant.overrides).length > 0 && el("details", null, el("summary", null, "Its overrides"), textBlock(pretty(variant.overrides))),
    cases.length > 0 && el("table.wrong", null, el("thead", null, head), el("tbody", null, cases.map(row))),
    pageTurner("cases", ROWS_ON_A_PAGE, next < variant.wrong ? next : null),
  ];
}

export function evaluationTab(page) {
  async function read() {
    const report = await page.source.evaluation(page.id);
    const variant = report.variants.find(({ name }) => name === place().variant);
    const offset = Number(place().cases) || 0;
    return { report, variant, offset, cases: variant && (await page.source.wrong(page.id, variant.name, offset)) };
  }

  const tab = sheet(page, "evaluation", read, ({ report, variant, cases, offset }) => {
    if (!report.variants.length) return empty("No report", hasEnded(page.run.status) ? "The run ended without one." : "It comes when the evaluation ends.");
    if (variant) return el("div.bounded", { "data-key": "variant" }, variantDetails(variant, cases, offset));
    const room = tab.node.clientWidth - 2 * parseFloat(getComputedStyle(tab.node).paddingLeft);
    return el("div.bounded", null,
      el("div.verdict", null, report.verdict.map((line) => el("p", null, line))),
      plotOf(report, room > 0 ? Math.min(room, PLOT.widest) : PLOT.widest),
      scoreTable(report),
      el("div.verdict.aside", null, report.remarks.map((line) => el("p", null, line))),
    );
  });
  return tab;
}

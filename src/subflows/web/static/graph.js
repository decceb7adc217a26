// A graph, drawn in layers from left to right.
import { badge, el, facts, icon, part, svg, textBlock } from "./dom.js";
import { link } from "./place.js";
import { plural, pretty, timeOfDay } from "./words.js";

const BOX = { width: 0, height: 48, across: 84, down: 34, margin: 24 };

const clip = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

// Gives each node a column and a row. An edge that spans columns keeps a lane free in each, so it crosses no box.
function arrange({ nodes, edges }) {
  const places = new Map(nodes.map((node) => [node.id, { column: 0, sources: [] }]));
  const known = edges.filter((edge) => places.has(edge.from) && places.has(edge.to));
  const forward = known.filter((edge) => !edge.loop);
  for (let pass = 0, moved = true; moved && pass < nodes.length; pass++) {
    moved = false;
    for (const edge of forward) {
      const [from, to] = [places.get(edge.from), places.get(edge.to)];
      if (to.column <= from.column) [to.column, moved] = [from.column + 1, true];
    }
  }
  const all = [...places.values()];
  const routes = known.map((edge) => {
    const [from, to] = [places.get(edge.from), places.get(edge.to)];
    const stops = [from];
    for (let column = from.column + 1; column < to.column && !edge.loop; column++) {
      stops.push({ column, sources: [stops.at(-1)] });
      all.push(stops.at(-1));
    }
    if (!edge.loop) to.sources.push(stops.at(-1));
    return { edge, stops: [...stops, to] };
  });
  const columns = [];
  for (const place of all) (columns[place.column] ??= []).push(place);
  const tallest = Math.max(1, ...columns.filter(Boolean).map((column) => column.length));
  const pull = ({ sources }) => sources.reduce((sum, source) => sum + source.y, 0) / (sources.length || 1);
  columns.forEach((column, number) => {
    column.sort((a, b) => pull(a) - pull(b)).forEach((place, row) => {
      place.x = BOX.margin + number * (BOX.width + BOX.across);
      place.y = BOX.margin + (row + (tallest - column.length) / 2) * (BOX.height + BOX.down) + BOX.height / 2;
    });
  });
  const width = 2 * BOX.margin + columns.length * (BOX.width + BOX.across) - BOX.across;
  return { places, routes, width, bottom: BOX.margin + tallest * (BOX.height + BOX.down) - BOX.down };
}

function edgeLine({ edge, stops }, lane) {
  const [from, to] = [stops[0], stops.at(-1)];
  let d = `M${from.x + BOX.width} ${from.y}`;
  let label = { x: from.x + BOX.width + BOX.across / 2, y: (from.y + stops[1].y) / 2 - 6 };
  if (edge.loop) {
    const [right, left] = [from.x + BOX.width, to.x];
    d = `M${right} ${from.y + 14}q14 0 14 14V${lane - 10}q0 10-10 10H${left - 8}q-10 0-10-10V${to.y + 24}q0-10 10-10h7`;
    label = { x: (left + right) / 2, y: lane - 6 };
  } else {
    stops.slice(1).forEach((stop, at) => {
      const middle = stop.x - BOX.across / 2;
      d += `C${middle} ${stops[at].y} ${middle} ${stop.y} ${stop.x - 6} ${stop.y}H${stop === to ? stop.x - 1 : stop.x + BOX.width}`;
    });
  }
  const words = [edge.loop && "loop", edge.when !== "success" && edge.when, edge.condition].filter(Boolean).join(": ");
  return svg("g.edge", { "data-patched": edge.patched || edge.removed, "data-removed": edge.removed },
    svg("title", null, `${edge.from} to ${edge.to}${words && `, ${words}`}`),
    svg("path", { d, "marker-end": "url(#arrow)" }),
    words && svg("text", label, clip(words, edge.loop ? 40 : 13)),
  );
}

const lapsRun = (node) => node.laps.filter((lap) => lap.status !== "skipped");

// What its colour can't say.
function troubleOf({ items, failed_inside: inside, ...node }) {
  const laps = lapsRun(node);
  const failed = laps.filter((lap) => lap.status === "failed").length;
  if (items?.failed) return `${items.failed} of ${plural(items.all, "item")} failed`;
  if (laps.length > 1 && failed > 0) return `${failed} of ${laps.length} laps failed`;
  return inside > 0 && `${plural(inside, "job")} failed inside`;
}

function captionOf(node) {
  const laps = lapsRun(node).length;
  return `${node.status} · ${node.type}${laps > 1 ? ` · ${laps} laps` : ""}`;
}

function nodeBox(node, { x, y }) {
  const trouble = troubleOf(node);
  const marks = { "data-state": node.status, "data-patched": node.patched || node.status === "removed", "data-troubled": Boolean(trouble) };
  const box = svg("g.node", { ...marks, transform: `translate(${x} ${y - BOX.height / 2})` },
    svg("title", null, [`${node.id}: ${captionOf(node)}`, trouble, node.patched && "patched"].filter(Boolean).join(", ")),
    svg("rect", { width: BOX.width, height: BOX.height, rx: 7 }),
    icon(node.status, { x: 10, y: 9, width: 14, height: 14 }),
    svg("text.id", { x: 30, y: 20.5 }, node.id),
    svg("text", { x: 11, y: 38 }, captionOf(node)),
    node.patched && svg("text.patched", { x: BOX.width - 2, y: -4 }, "patched"),
    trouble && svg("text.trouble-note", { x: 2, y: BOX.height + 13 }, trouble),
  );
  const isOneJob = node.jobs.length === 1 && node.laps.length === 1 && node.jobs[0].state === node.status;
  const opened = isOneJob ? { job: node.job, node: null } : { job: null, node: node.id };
  return svg("a", { ...link(opened, { opens: true }), "data-key": `node-${node.id}` }, box);
}

export function nodeDetails(node) {
  const job = ({ index, path, state }) => el("a", link({ job: index, node: null }), badge(state), el("bdi", null, path));
  const lap = ({ status, error }, at) =>
    part([node.laps.length > 1 && `Lap ${at + 1}: `, status], error != null && textBlock(error, "p"), status);
  return [
    facts([["Type", node.type], ["Failures", troubleOf(node)]]),
    node.status === "removed" && el("p.aside", null, "A patch removed this node."),
    node.laps.map(lap),
    node.jobs.length > 0 && part("Jobs", el("div.links", null, node.jobs.map(job))),
  ];
}

function widthFor(nodes) {
  const pen = new OffscreenCanvas(0, 0).getContext("2d");
  const measure = (text, font) => ((pen.font = `${font} ${getComputedStyle(document.body).fontFamily}`), pen.measureText(text).width);
  return Math.ceil(Math.max(148, ...nodes.flatMap((node) => [measure(node.id, "600 13px") + 42, measure(captionOf(node), "11px") + 24])));
}

export function graphView(graph) {
  const nodes = [...graph.nodes, ...graph.removed_nodes];
  const edges = [...graph.edges, ...graph.removed_edges.map((edge) => ({ ...edge, removed: true }))];
  BOX.width = widthFor(nodes);
  const { places, routes, width, bottom } = arrange({ nodes, edges });
  let lane = bottom + (nodes.some(troubleOf) ? 10 : 0);
  const lines = routes.map((route) => edgeLine(route, route.edge.loop ? (lane += 28) : 0));
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" },
    svg("path", { d: "M0 0l8 4-8 4z" }),
  );
  const size = { viewBox: `0 0 ${width} ${lane + BOX.margin}`, style: { maxWidth: `${width}px`, minWidth: `${width * 0.8}px` } };
  const drawing = svg("svg.graph", { role: "group", "aria-label": "Graph", ...size },
    svg("defs", null, arrow), lines, nodes.map((node) => nodeBox(node, places.get(node.id))),
  );
  const folded = (title, value) => el("details", { "data-key": title }, el("summary", null, title), textBlock(pretty(value)));
  return [
    el("div.canvas", { tabindex: 0, "data-key": "canvas" }, drawing),
    graph.patches.map((patch, at) => folded(`Patch ${at + 1}${patch.node ? `, by ${patch.node}` : ""}, at ${timeOfDay(patch.time)}`, patch.operations)),
    folded("Definition, as the run began", graph.definition),
  ];
}

// A graph, drawn in layers from left to right.
import { el, icon, svg, textBlock } from "./dom.js";
import { pretty, timeOfDay } from "./words.js";

const BOX = { width: 148, height: 48, across: 84, down: 26, margin: 24 };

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
  return svg("g.edge", { "data-patched": edge.patched },
    svg("title", null, `${edge.from} to ${edge.to}${words && `, ${words}`}`),
    svg("path", { d, "marker-end": "url(#arrow)" }),
    words && svg("text", label, clip(words, edge.loop ? 40 : 13)),
  );
}

function nodeBox(node, { x, y }, page) {
  const about = `${node.status} · ${node.type}`;
  const box = svg("g.node", { "data-state": node.status, "data-patched": node.patched, transform: `translate(${x} ${y - BOX.height / 2})` },
    svg("title", null, `${node.id}: ${about}${node.patched ? ", patched" : ""}`),
    svg("rect", { width: BOX.width, height: BOX.height, rx: 7 }),
    icon(node.status, { x: 10, y: 9, width: 14, height: 14 }),
    svg("text.id", { x: 30, y: 20.5 }, clip(node.id, 15)),
    svg("text", { x: 11, y: 38 }, clip(about, 23)),
    node.patched && svg("text.patched", { x: BOX.width - 2, y: -4 }, "patched"),
  );
  const onclick = (event) => (event.preventDefault(), page.open(node.job));
  return node.job == null ? box : svg("a", { href: `#/${page.id}/workflow/${node.job}`, "data-key": `node-${node.id}`, onclick }, box);
}

export function graphView(graph, page) {
  const { places, routes, width, bottom } = arrange(graph);
  let lane = bottom;
  const lines = routes.map((route) => edgeLine(route, route.edge.loop ? (lane += 28) : 0));
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" },
    svg("path", { d: "M0 0l8 4-8 4z" }),
  );
  const size = { viewBox: `0 0 ${width} ${lane + BOX.margin}`, style: { maxWidth: `${width}px`, minWidth: `${width * 0.8}px` } };
  const drawing = svg("svg.graph", { role: "group", "aria-label": "Graph", ...size },
    svg("defs", null, arrow), lines, graph.nodes.map((node) => nodeBox(node, places.get(node.id), page)),
  );
  const folded = (title, value) => el("details", null, el("summary", null, title), textBlock(pretty(value)));
  return [
    el("div.canvas", { tabindex: 0, "data-key": "canvas" }, drawing),
    graph.patches.map((patch, at) => folded(`Patch ${at + 1}${patch.node ? `, by ${patch.node}` : ""}, at ${timeOfDay(patch.time)}`, patch.operations)),
    folded("Definition, as the run began", graph.definition),
  ];
}

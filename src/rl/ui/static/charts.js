// The curves of one run, or of several on top of each other.

import { fill, get, h, poll } from "./dom.js";

const CHARTS = [
  ["reward/", "Reward", "of each step's rollouts"],
  ["eval/", "Evals", "reward on the eval examples"],
  ["loss", "Loss", "on the replies"],
  ["val/loss", "Validation loss", "on held-out examples"],
  ["entropy", "Entropy", "falls as replies get alike"],
  ["mismatch_kl", "Mismatch", "of sampler and trainer"],
  ["length/mean", "Length", "sampled tokens a rollout"],
  ["groups/flat", "Flat groups", "share that teaches nothing"],
  ["rollouts/errors", "Errors", "rollouts that failed"],
  ["speed/sampled", "Speed", "sampled tokens a second, over 10 s"],
  ["speed/trained", "Speed", "trained tokens a second"],
];
const COLOURS = ["#2458c5", "#d9730d", "#17703c", "#9c36b5", "#b3261e", "#0c8599", "#5d6878"];
export const colour = (at) => COLOURS[at % COLOURS.length];

const DASHES = { solid: "━", dashed: "╍", dotted: "┄", dotdash: "╌·" };
const views = [];

// A chart's tooltip lies outside its element, and would stay over the next view.
export function removeCharts() {
  for (const view of views.splice(0)) view.remove();
}

// Bokeh shows a trace's name only in a tooltip, as text. The key is our own.
export async function draw(element, traces, withKey = false) {
  const names = JSON.stringify(traces.map(({ name }) => name));
  const columns = traces.map(({ points }) => ({ x: points.map(([x]) => x), y: points.map(([, y]) => y) }));
  element.dataset.points = columns[0].x.length;
  if (element.names === names) return element.sources.forEach((source, at) => (source.data = columns[at]));
  element.names = names;
  element.sources = columns.map((data) => new Bokeh.ColumnDataSource({ data }));
  const plot = Bokeh.Plotting.figure({ height: 190, sizing_mode: "stretch_width", tools: "", toolbar_location: null, x_axis_label: "step" });
  const lines = traces.map(({ name, color, dash = "solid" }, at) => {
    const on = { x: { field: "x" }, y: { field: "y" }, source: element.sources[at] };
    plot.scatter({ ...on, color, size: 3 });
    return plot.line({ ...on, name, line_color: color, line_dash: dash, line_width: 2 });
  });
  plot.add_tools(new Bokeh.HoverTool({ renderers: lines, mode: "vline", tooltips: [["of", "$name"], ["step", "@x"], ["value", "@y"]] }));
  plot.xaxis.ticker = new Bokeh.BasicTicker({ min_interval: 1, desired_num_ticks: 4, num_minor_ticks: 0 });
  if (element.ariaLabel === "Flat groups") plot.y_range = new Bokeh.Range1d({ start: -0.05, end: 1.05 });
  else if (["Reward", "Evals"].includes(element.ariaLabel)) plot.y_range.setv({ range_padding: 0.1, range_padding_units: "absolute" });
  plot.yaxis.minor_tick_line_color = null;
  const key = traces.map(({ name, color, dash }) => h("div.soft", { style: `color: ${color}` }, `${DASHES[dash]} ${name}`));
  const holder = h("div");
  fill(element, holder, withKey && key);
  views.push(await Bokeh.Plotting.show(plot, holder));
  element.classList.add("drawn");
}

// A key that ends in a slash stands for all the curves whose names begin so.
function tracesOf(key, curves, label, color) {
  const isFamily = key.endsWith("/");
  const entries = Object.entries(curves).filter(([name]) => (isFamily ? name.startsWith(key) : name === key));
  return entries.map(([name, points], at) => ({
    name: [label, isFamily && name.slice(key.length)].filter(Boolean).join(": ") || name,
    color,
    dash: Object.keys(DASHES)[at % Object.keys(DASHES).length],
    points,
  }));
}

export function charts(parent, runs) {
  const cards = CHARTS.map(([, title, about]) =>
    h("div.card", { hidden: true }, h("h2", {}, title, " ", h("span.soft", {}, about)), h("div.chart", { ariaLabel: title })),
  );
  const empty = h("p.soft", { hidden: true }, "The curves appear after the first step.");
  parent.append(empty, h("div.grid", {}, cards));
  poll(empty, async () => {
    const asked = await Promise.allSettled(runs.map(({ id }) => get("curves", { id })));
    if (!empty.isConnected) return;
    if (asked.length && asked.every(({ reason }) => reason)) throw asked[0].reason;
    const found = CHARTS.map(([key]) => asked.flatMap(({ value = {} }, at) => tracesOf(key, value, runs[at].label, colour(at))));
    found.forEach((traces, at) => (cards[at].hidden = !traces.length));
    found.forEach((traces, at) => traces.length && draw(cards[at].lastChild, traces, CHARTS[at][0] === "eval/" || traces.length > runs.length));
    empty.hidden = found.some((traces) => traces.length);
  });
}

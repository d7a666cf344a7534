// The curves of one run, or of several on top of each other.

import { fill, get, h, poll } from "./dom.js";

const CHARTS = [
  ["reward/mean", "Reward", "mean of each step"],
  ["eval/", "Evals", "reward on the eval examples"],
  ["loss", "Loss", "on the replies"],
  ["val/loss", "Validation loss", "on held-out examples"],
  ["entropy", "Entropy", "falls as replies get alike"],
  ["mismatch_kl", "Mismatch", "of sampler and trainer"],
  ["length/mean", "Length", "sampled tokens a rollout"],
  ["groups/flat", "Flat groups", "share that teaches nothing"],
  ["speed/sampled", "Speed", "sampled tokens a second"],
  ["speed/trained", "Speed", "trained tokens a second"],
];
const COLOURS = ["#2458c5", "#d9730d", "#17703c", "#9c36b5", "#b3261e", "#0c8599", "#5d6878"];
export const colour = (at) => COLOURS[at % COLOURS.length];

const DASHES = { solid: "━", dashed: "╍", dotted: "┄" };

// Bokeh gets numbers alone. Names go in a key of our own, as text.
export async function draw(element, traces, withKey = false) {
  const names = JSON.stringify(traces.map(({ name }) => name));
  const columns = traces.map(({ points }) => ({ x: points.map(([x]) => x), y: points.map(([, y]) => y) }));
  element.dataset.points = columns[0].x.length;
  if (element.names === names) return element.sources.forEach((source, at) => (source.data = columns[at]));
  element.names = names;
  element.sources = columns.map((data) => new Bokeh.ColumnDataSource({ data }));
  const plot = Bokeh.Plotting.figure({ height: 190, sizing_mode: "stretch_width", tools: "", toolbar_location: null, x_axis_label: "step" });
  const lines = traces.map(({ color, dash = "solid" }, at) => {
    const on = { x: { field: "x" }, y: { field: "y" }, source: element.sources[at] };
    plot.scatter({ ...on, color, size: 3 });
    return plot.line({ ...on, line_color: color, line_dash: dash, line_width: 2 });
  });
  plot.add_tools(new Bokeh.HoverTool({ renderers: lines, mode: "vline", tooltips: [["step", "@x"], ["value", "@y"]] }));
  plot.xaxis.ticker = new Bokeh.BasicTicker({ min_interval: 1, desired_num_ticks: 4, num_minor_ticks: 0 });
  if (element.ariaLabel === "Flat groups") plot.y_range = new Bokeh.Range1d({ start: -0.05, end: 1.05 });
  else if (["Reward", "Evals"].includes(element.ariaLabel)) plot.y_range.setv({ range_padding: 0.1, range_padding_units: "absolute" });
  plot.yaxis.minor_tick_line_color = null;
  const key = traces.map(({ name, color, dash }) => h("div.soft", { style: `color: ${color}` }, `${DASHES[dash]} ${name}`));
  const holder = h("div");
  fill(element, holder, withKey && key);
  await Bokeh.Plotting.show(plot, holder);
  element.classList.add("drawn");
}

export function charts(parent, ids) {
  const cards = CHARTS.map(([, title, about]) =>
    h("div.card", { hidden: true }, h("h2", {}, title, " ", h("span.soft", {}, about)), h("div.chart", { ariaLabel: title })),
  );
  const empty = h("p.soft", { hidden: true }, "The curves appear after the first step.");
  parent.append(empty, h("div.grid", {}, cards));
  poll(empty, async () => {
    const all = await Promise.all(ids.map((id) => get("curves", { id })));
    const found = CHARTS.map(([key]) =>
      all.flatMap((curves, at) =>
        Object.entries(curves)
          .filter(([name]) => (key === "eval/" ? name.startsWith(key) : name === key))
          .map(([name, points], env) => ({
            name: [ids.length > 1 && ids[at], key === "eval/" && name.slice(5)].filter(Boolean).join(", ") || name,
            color: colour(at),
            dash: Object.keys(DASHES)[env % 3],
            points,
          })),
      ),
    );
    found.forEach((traces, at) => (cards[at].hidden = !traces.length));
    found.forEach((traces, at) => traces.length && draw(cards[at].lastChild, traces, traces.length > ids.length));
    empty.hidden = found.some((traces) => traces.length);
  });
}

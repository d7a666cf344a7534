// The curves of one run, or of several on top of each other.

import { get, h, poll } from "./dom.js";

const CHARTS = [
  ["reward/mean", "Reward", "mean of each step"],
  ["eval/", "Evals", "reward on held-out examples"],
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

// Plotly reads some tags in a name.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

export function draw(element, traces, showlegend = false) {
  const key = JSON.stringify(traces);
  if (element.shown === key) return;
  element.shown = key;
  const lastStep = Math.max(...traces.map(({ points }) => points.at(-1)[0]));
  const data = traces.map(({ name, points, color, dash }) => ({
    name: plain(name),
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: points.length < 30 ? "lines+markers" : "lines",
    line: { color, dash, width: 2 },
  }));
  const layout = {
    margin: { l: 44, r: 8, t: 4, b: 34 },
    xaxis: { title: { text: "step", standoff: 2 }, dtick: lastStep < 8 ? 1 : undefined, zeroline: false },
    yaxis: { exponentformat: "e", zeroline: false, automargin: true },
    font: { size: 11 },
    legend: { orientation: "h", y: 1.2 },
    hovermode: "x unified",
    uirevision: "kept",
    showlegend,
  };
  Plotly.react(element, data, layout, { displayModeBar: false, responsive: true });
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
            dash: ["solid", "dash", "dot"][env % 3],
            points,
          })),
      ),
    );
    found.forEach((traces, at) => (cards[at].hidden = !traces.length));
    found.forEach((traces, at) => traces.length && draw(cards[at].lastChild, traces, traces.length > ids.length));
    empty.hidden = found.some((traces) => traces.length);
  });
}

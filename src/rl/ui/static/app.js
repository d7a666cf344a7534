// Chooses the view from the address, such as #/run/ID/rollouts/3.

import { removeCharts } from "./charts.js";
import { fill, h, notify } from "./dom.js";
import { newRun } from "./new.js";
import { compare, run, runs } from "./runs.js";
import { secrets } from "./secrets.js";

const views = { runs, run, compare, new: newRun, secrets };

async function show() {
  const [name, ...rest] = location.hash.slice(2).split("/").map(decodeURIComponent);
  const section = ["new", "secrets"].includes(name) ? name : "runs";
  for (const a of document.querySelectorAll("nav a")) a.ariaCurrent = a.hash === `#/${section}` ? "page" : null;
  const page = h("div");
  removeCharts();
  fill(document.querySelector("main"), page);
  notify(null);
  await (Object.hasOwn(views, name) ? views[name] : runs)(page, ...rest);
}

document.getElementById("notice").onclick = () => notify(null);
addEventListener("hashchange", () => show().catch(notify));
show().catch(notify);

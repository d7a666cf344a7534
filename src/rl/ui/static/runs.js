// The list of runs, several overlaid, and one run's page.

import { actions } from "./actions.js";
import { charts, colour } from "./charts.js";
import { badge, button, duration, fill, get, h, link, number, poll, post, table, tabs, update, verdict } from "./dom.js";
import { replies } from "./replies.js";
import { example, rollouts } from "./rollouts.js";

const GIB = 2 ** 30;
const chosen = new Set(); // the ticked runs, which stay so when the user comes back

export function runs(page) {
  const overlay = button("Overlay the ticked runs", () => {
    if (!chosen.size) throw new Error("Tick some runs first.");
    location.hash = link("compare", ...chosen);
  });
  const tick = ({ id }) =>
    h("input", { type: "checkbox", ariaLabel: `Overlay ${id}`, checked: chosen.has(id), onchange: () => chosen.delete(id) || chosen.add(id) });
  const cells = (each) => [
    tick(each),
    h("a", { href: link("run", each.id) }, each.id),
    badge(each.state),
    `${each.step} / ${each.max_steps}`,
    number(each.reward),
    duration(each.seconds_left),
    each.model,
    new Date(each.created * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }),
  ];
  const list = h("div.card");
  fill(page, h("div.row", {}, h("h1.grow", {}, "Runs"), overlay), list);
  poll(page, async () =>
    update(list, await get("runs"), (found) =>
      found.length
        ? table(["", "Run", "State", "Step", "Reward", "Time left", "Model", "Created"], found.map(cells))
        : h("p", {}, "No runs yet. ", h("a", { href: "#/new" }, "Set one up"), ", or use rl submit."),
    ),
  );
}

export async function compare(page, ...ids) {
  const labels = await post("overlay", { ids });
  const shown = ids.filter((id) => id in labels).map((id) => ({ id, label: labels[id] }));
  const key = shown.map(({ id, label }, at) => h("a", { href: link("run", id), title: id, style: `color: ${colour(at)}` }, `━ ${label}`));
  const gone = ids.filter((id) => !(id in labels)).map((id) => h("p.soft", {}, `${id} is gone.`));
  fill(page, h("h1", {}, "Overlay"), h("div.row", {}, key), gone);
  charts(page, shown);
}

export async function run(page, id, tab = "curves", ...rest) {
  const [title, buttons, facts, notes, body] = ["div.row.grow", "div.row", "div", "div", "div"].map((tag) => h(tag));
  const entries = ["Curves", "Rollouts", "Try", "Settings", "Logs"].map((name) => [name.toLowerCase(), name, link("run", id, name.toLowerCase())]);
  fill(page, h("div.row", {}, title, buttons), facts, tabs(entries, tab === "example" ? "rollouts" : tab), notes, body);
  const refresh = async () => {
    const found = await get("run", { id });
    const { status } = found;
    update(title, [status.name, status.state], ([name, state]) => [h("h1", {}, name), badge(state), h("span.soft", {}, id)]);
    update(buttons, [status.state, status.max_steps, found.has_weights, found.since], () => actions(found));
    update(facts, [status, found.usage], () => progress(found));
    body.dispatchEvent(new CustomEvent("logs", { detail: found.logs }));
    if (tab === "curves") update(notes, [found.verdicts, found.warnings], () => remarks(found));
    return found;
  };
  if (tab === "curves") charts(body, [{ id, label: "" }]);
  const first = await refresh();
  setTimeout(() => poll(page, refresh), 2000);
  if (tab === "logs") logs(body, id, first.logs);
  if (tab === "settings") fill(body, h("pre.card", {}, await get("settings", { id })));
  if (tab === "try") await replies(body, id);
  if (tab === "rollouts") await rollouts(body, id, first.status.step, ...rest);
  if (tab === "example") await example(body, id, ...rest);
}

function progress({ status, usage }) {
  const figures = [
    `step ${status.step} of ${status.max_steps}`,
    status.reward != null && `reward ${number(status.reward)}`,
    status.seconds_left != null && `${duration(status.seconds_left)} left`,
    status.model,
  ];
  const used = usage && [
    `CPU ${Math.round(usage.cpu)}% busy`,
    `memory ${number(usage.memory / GIB, 1)} of ${number(usage.machine_memory / GIB, 0)} GiB`,
    ...usage.gpus,
  ];
  const waits = status.state === "queued" ? [`waiting for ${status.waiting_for}`] : status.waiting_for;
  return [
    h("div.row", {}, h("progress", { max: status.max_steps, value: status.step }), figures.filter(Boolean).join(" · ")),
    [status.path, used?.join(" · "), ...waits].map((line) => line && h("div.soft", {}, line)),
    status.error && h("div.box.bad", {}, status.error),
  ];
}

function remarks({ verdicts, warnings }) {
  const [latest, ...earlier] = warnings.map((text) => h("div.box.warn", {}, text));
  const more = earlier.length > 0 && h("details", {}, h("summary.soft", {}, `Earlier warnings: ${earlier.length}`), earlier);
  return [verdicts.map((each) => verdict(each, "before training")), latest, more];
}

function logs(body, id, names) {
  const choice = h("select", { ariaLabel: "Log" }, names.map((name) => h("option", { selected: name === "console" }, name)));
  const text = h("pre.log.card");
  const refresh = async () => {
    const follows = text.scrollHeight - text.scrollTop - text.clientHeight < 40;
    update(text, await get("log", { id, name: choice.value }), (log) => log || "Nothing yet.");
    if (follows) text.scrollTop = text.scrollHeight;
  };
  choice.onchange = refresh;
  body.addEventListener("logs", ({ detail }) => {
    for (const name of detail.filter((name) => ![...choice.options].some(({ value }) => value === name))) choice.add(h("option", {}, name));
  });
  fill(body, h("div.row", {}, choice, h("span.soft", {}, "the last 64 KiB")), text);
  poll(body, refresh);
}

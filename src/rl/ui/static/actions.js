// The buttons of a run's page.

import { button, get, h, post } from "./dom.js";

// The button gives way to a text, until the run's new state redraws the row.
function once(label, action, meanwhile) {
  const element = button(label, async () => {
    await action();
    element.replaceWith(h("span.soft", {}, meanwhile));
  });
  return element;
}

function download(id, state) {
  const note = h("span.soft");
  const start = async () => {
    note.textContent = "";
    const step = await get("weights", { id });
    note.textContent = `These are the weights of step ${step}${state === "completed" ? "" : ", the last that is saved"}.`;
    h("a", { href: `/api/download?${new URLSearchParams({ id })}`, download: "" }).click();
  };
  return [button("Download", start, ".main"), note];
}

export function actions({ status: { id, state, max_steps }, has_weights }) {
  const goal = h("input", { type: "number", min: max_steps + 1, value: 2 * max_steps, ariaLabel: "Train up to step" });
  const further = () => post("train_further", { id, max_steps: goal.valueAsNumber });
  return [
    ["queued", "running"].includes(state) && once("Stop", () => post("stop", { id }), "Finishing its step, and saving…"),
    ["stopped", "failed"].includes(state) && once("Resume", () => post("resume", { id }), "Resuming…"),
    state === "completed" && [once("Train further", further, "Starting…"), h("span.soft", {}, "up to step"), goal],
    has_weights && download(id, state),
  ];
}

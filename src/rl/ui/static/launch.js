// The last step of a new run: the check of every row, the smoke test, the launch and the exports.

import { button, fill, h, link, number, poll, post, request, save, update, verdict, working } from "./dom.js";
import { draft, isOwnTask, setup } from "./draft.js";
import { redraw } from "./fields.js";
import { message } from "./messages.js";
import { findProblems } from "./problems.js";

export function launch() {
  const step = h("div");
  const checking = new AbortController();
  fill(step, working("Checking the settings and every row…", () => checking.abort()));
  checked(setup(), checking.signal).then(
    (content) => fill(step, content),
    (error) => fill(step, checking.signal.aborted ? button("Check again", redraw) : h("div.box.bad", {}, error.message)),
  );
  return step;
}

// Whatever it shows or sends is of this one set-up.
async function checked(chosen, signal) {
  const problems = await findProblems();
  if (problems.length) {
    return problems.map(({ step, label, text }) => h("div.box.bad", {}, h("a", { href: link("new", step) }, label), `: ${text}`));
  }
  const { toml, summary, notices, to_bring } = await post("check", { setup: chosen }, signal);
  const start = async () => (location.hash = link("run", (await post("launch", { setup: chosen })).id));
  const [smokeButton, smokeResult] = smokeTest(chosen);
  return [
    h("p", {}, summary),
    notices.map((text) => h("div.box.warn", {}, text)),
    h("div.row", {}, button("Launch", start, ".main"), smokeButton),
    smokeResult,
    exporters(chosen),
    to_bring && h("p.soft", {}, to_bring),
    h("pre.card", {}, toml),
  ];
}

function exporters(chosen) {
  const exporter = (kind) =>
    button(`.${kind}`, async () =>
      save(await request(`/api/export?kind=${kind}${draft.withData ? "&with_data" : ""}`, { method: "POST", body: JSON.stringify(chosen) })),
    );
  const withData = h("input", { type: "checkbox", checked: draft.withData, onchange: () => (draft.withData = withData.checked) });
  return h("div.row", {}, "Export as", ["toml", "json", "py", "ipynb"].map(exporter), isOwnTask() && h("label", {}, withData, " with the data, as a zip"));
}

function smokeTest(chosen) {
  const view = h("div.smoke");
  const waits = h("div.soft");
  const refresh = async () => {
    const { waiting_for, result } = await post("smoke_state", { setup: chosen });
    fill(waits, waiting_for?.join(" · "));
    update(view, [Boolean(waiting_for), result], () => (waiting_for ? [working("The smoke test is running…", cancel), waits] : result && outcome(result)));
  };
  const cancel = () => post("cancel_smoke", {}).then(refresh);
  setTimeout(() => poll(view, refresh));
  return [button("Smoke test", () => post("smoke", { setup: chosen }).then(refresh)), view];
}

function outcome({ error, verdicts, tool_use, warnings, rollouts }) {
  const rollout = ({ prompt, completion, reward, truncated, error }) =>
    h(
      "div.card.completion",
      {},
      h("h2", {}, `Reward ${number(reward)}`, truncated && h("span.soft", {}, " cut off")),
      error && h("div.box.bad", {}, error),
      [...prompt.slice(-1), ...completion].map((each) => message(null, each)),
    );
  return [
    error ? h("div.box.bad", {}, error) : h("p", {}, "The smoke test ran without an error."),
    verdicts.map((each) => verdict(each, "in the smoke test")),
    tool_use && h(`div.box.${tool_use.good ? "good" : "warn"}`, {}, tool_use.text),
    warnings.map((text) => h("div.box.warn", {}, text)),
    h("div.grid", {}, rollouts.map(rollout)),
  ];
}

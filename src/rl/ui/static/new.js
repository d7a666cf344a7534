// The steps of a new run. Every field writes to the draft at once, so moving between them loses nothing.

import { button, fill, get, h, link, notify, post, request, save, table, tabs, verdict } from "./dom.js";
import { REWARDS, draft, groupSize, reset, setup } from "./draft.js";

const STEPS = { task, dataset, rewards, search, model, launch };
const titled = (name) => name[0].toUpperCase() + name.slice(1);
const smoked = {}; // the last smoke test's result, while the set-up stays the same
const redraw = () => dispatchEvent(new Event("hashchange"));

export async function newRun(page, step) {
  const names = Object.keys(STEPS).filter((name) => draft.source === "data" || ["task", "model", "launch"].includes(name));
  const at = Math.max(names.indexOf(step), 0);
  const go = (label, to, style) => names[to] && button(label, () => (location.hash = link("new", names[to])), style);
  const clear = () => confirm("Clear every step?") && (reset(), (location.hash = "#/new"), redraw());
  fill(
    page,
    h("h1", {}, "New run"),
    tabs(names.map((name, number) => [name, `${number + 1}. ${titled(name)}`, link("new", name)]), names[at]),
    h("div.card.form", {}, await STEPS[names[at]](await get("choices"))),
    h("div.row.form", {}, go("Back", at - 1), go("Next", at + 1, ".main"), h("span.grow"), button("Start over", clear)),
  );
}

function control(key, tag = "input", properties = {}, ...children) {
  const element = h(tag, properties, ...children);
  element.value = draft[key];
  element.oninput = () => (draft[key] = element.type === "number" && element.value ? element.valueAsNumber : element.value);
  return element;
}

const field = (label, element, hint) => h("label.field", {}, label, element, hint && h("span.soft", {}, hint));
const count = (key, properties) => control(key, "input", { type: "number", min: 0, step: "any", ...properties });
const choice = (key, options) =>
  control(key, "select", { onchange: redraw }, Object.entries(options).map(([value, text]) => h("option", { value }, text)));

function uploader(kind, accept, limit, take) {
  const input = h("input", { type: "file", accept, multiple: kind === "document" });
  input.onchange = async () => {
    let failure = null;
    for (const file of input.files) {
      try {
        if (file.size > limit) throw new Error(`${file.name} is larger than the limit of ${limit / 2 ** 20} MiB.`);
        const query = new URLSearchParams({ kind, name: file.name });
        take(await (await request(`/api/upload?${query}`, { method: "POST", body: file })).json());
      } catch (error) {
        failure = error;
      }
    }
    redraw();
    notify(failure);
  };
  return input;
}

function task({ environments }) {
  const source = field("What to train on", choice("source", { data: "My own prompts and answers", environment: "An existing environment" }));
  if (draft.source === "data") {
    return [
      source,
      field("System prompt", control("systemPrompt", "textarea", { rows: 4 }), "Optional. The model sees it before every prompt."),
      field("Answer tag", control("answerTag", "input", { placeholder: "answer" }), "Optional. The model is asked to put its answer in these tags. Without them, the whole reply is the answer."),
      field("Few-shot examples", count("fewShot"), "This many training rows come before every prompt, with their answers. Allow for them in the tokens of a rollout."),
    ];
  }
  const name = control("environment");
  name.setAttribute("list", "environments");
  return [
    source,
    field("Environment", name, `A file, an installed one, or one of: ${environments.join(", ")}.`),
    h("datalist", { id: "environments" }, environments.map((value) => h("option", { value }))),
    field("Arguments", control("envArgs", "textarea", { rows: 3, placeholder: '{"words": 2}' }), "Optional, as JSON."),
  ];
}

async function dataset({ max_upload }) {
  const preview = h("div");
  const refresh = async () => {
    if (!draft.dataset) return;
    try {
      const found = await get("preview", {
        upload: draft.dataset.id,
        prompt_column: draft.promptColumn,
        answer_column: draft.answerColumn,
        prompt_template: draft.promptTemplate,
        encoding: draft.encoding,
        fraction: draft.evalPercent / 100,
      });
      draft.heldOut = found.held_out;
      const split = ` has ${found.count} rows. Of those, ${found.count - found.held_out} train and ${found.held_out} are held out for evals.`;
      const unseen = found.left_out.length ? ` The model does not see these columns: ${found.left_out.join(", ")}.` : "";
      fill(preview, h("p", {}, h("b", {}, draft.dataset.name), split, unseen), table(["Prompt", "Answer"], found.rows));
    } catch (error) {
      fill(preview, h("div.box.bad", {}, error.message));
    }
  };
  await refresh();
  const file = uploader("dataset", ".csv,.tsv,.jsonl,.ndjson,.json,.parquet,.xlsx", max_upload, (stored) => (draft.dataset = stored));
  const column = (key) => control(key, "input", { placeholder: "found by its name", onchange: refresh });
  return [
    field(draft.dataset ? "Another file" : "File", file, `CSV, JSON, Parquet or Excel, up to ${max_upload / 2 ** 20} MiB, with columns such as “question” and “answer”.`),
    preview,
    h("div.row", {}, field("Prompt column", column("promptColumn")), field("Answer column", column("answerColumn")), field("Held out, in %", count("evalPercent", { max: 90, onchange: refresh }))),
    field("Prompt template", control("promptTemplate", "textarea", { rows: 2, placeholder: "{context}\n\n{question}", onchange: refresh }), "Optional. It builds the prompt from the columns that it names."),
    field("Encoding", control("encoding", "input", { placeholder: "utf-8", onchange: refresh }), "Only for text that is not UTF-8, such as cp1252."),
  ];
}

function rewards() {
  const rows = Object.entries(REWARDS).map(([name, [about, ...settings]]) => {
    const fields = settings.map(([, key, label]) => field(label, ["tolerance", "max_chars"].includes(key) ? count(key) : control(key)));
    const more = h("div", { hidden: !draft[name] }, fields);
    const weight = count(name, { ariaLabel: `Weight of ${name}` });
    weight.addEventListener("input", () => (more.hidden = !draft[name]));
    return [name, weight, [about, more]];
  });
  return [h("p", {}, "Each scores from 0 to 1. The reward is their weighted sum."), table(["Reward", "Weight", "Is 1 when"], rows)];
}

function search({ max_upload }) {
  const modes = { off: "None", keyword: "By keywords", embedding: "By meaning (embeddings)", hybrid: "By both" };
  const hint = "The model can search and read your documents before it answers. Embeddings download a 90 MB model from Hugging Face.";
  const mode = field("Search tools", choice("searchMode", modes), hint);
  if (draft.searchMode === "off") return mode;
  const others = (id) => draft.documents.filter((each) => each.id !== id);
  const file = uploader("document", ".txt,.md", max_upload, (stored) => (draft.documents = [...others(stored.id), stored]));
  const cells = ({ id, name }) => [name, button("Remove", () => ((draft.documents = others(id)), redraw()))];
  return [
    mode,
    field("Documents", file, `Text or Markdown files, each up to ${max_upload / 2 ** 20} MiB.`),
    draft.documents.length > 0 && table(["Uploaded", ""], draft.documents.map(cells)),
    field("Turns at most", count("maxTurns"), "Tools take room: allow 2,000 or more tokens a rollout, in the step Model."),
  ];
}

function model() {
  return [
    field("Model", control("model"), "A Hugging Face name or a folder. This one trains on a CPU; with a GPU, try Qwen/Qwen2.5-1.5B-Instruct."),
    field("Name of the run", control("name", "input", { placeholder: "optional" })),
    field("What trains", choice("method", { lora: "A LoRA adapter", full: "All weights" })),
    h("div.row", {}, field("Steps", count("maxSteps")), field("Examples a step", count("examples")), field("Rollouts of each", count("rollouts", { placeholder: groupSize() }), "If empty, an adapter's hard examples get more")),
    h("div.row", {}, field("Learning rate", count("learningRate", { placeholder: "auto" })), field("Tokens a reply", count("maxTokens"), "max_tokens"), field("Tokens a rollout", count("maxSeqLen"), "max_seq_len, with the prompt")),
  ];
}

async function launch() {
  let config;
  try {
    config = await post("check", { setup: setup() });
  } catch (error) {
    return h("div.box.bad", {}, error.message);
  }
  if (smoked.config !== config) Object.assign(smoked, { config, result: h("div") });
  const { result } = smoked;
  const smoke = async () => {
    fill(result, h("p.soft", {}, "Loading the model and scoring a few rollouts. This can take minutes…"));
    const { ok, error, verdicts } = await post("smoke", { setup: setup() }).finally(() => fill(result));
    const outcome = h(`div.box.${ok ? "good" : "bad"}`, {}, ok ? "The smoke test ran without an error." : error);
    const isExplained = !ok && verdicts.some(({ good }) => !good);
    fill(result, isExplained ? h("div.box.bad", {}, "The smoke test found errors.") : outcome, verdicts.map((each) => verdict(each, "in the smoke test")));
  };
  const start = async () => (location.hash = link("run", (await post("launch", { setup: setup() })).id));
  const exporter = (kind) =>
    button(`.${kind}`, async () =>
      save(await request(`/api/export?kind=${kind}${draft.withData ? "&with_data" : ""}`, { method: "POST", body: JSON.stringify(setup()) })),
    );
  const own = draft.source === "data";
  const withData = h("input", { type: "checkbox", checked: draft.withData, onchange: () => (draft.withData = withData.checked) });
  const summary = [
    `${draft.model} trains for ${draft.maxSteps} steps on ${own ? draft.dataset.name : draft.environment},`,
    `with ${groupSize()} rollouts for each of ${draft.examples} examples a step.`,
  ];
  return [
    h("p", {}, summary.join(" ")),
    h("div.row", {}, button("Launch", start, ".main"), button("Smoke test", smoke)),
    result,
    h("div.row", {}, "Export as", ["toml", "json", "py", "ipynb"].map(exporter), own && h("label", {}, withData, " with the data, as a zip")),
    h("pre.card", {}, config),
  ];
}

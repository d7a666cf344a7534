// The steps of a new run. Every field writes to the draft at once, so moving between them loses nothing.

import { button, fill, get, h, link, table, tabs, working } from "./dom.js";
import { REWARDS, draft, isOwnTask, reset } from "./draft.js";
import { choice, control, count, field, redraw, showProblems, uploader } from "./fields.js";
import { launch } from "./launch.js";

const STEPS = { task, dataset, rewards, search, model, launch };
const titled = (name) => name[0].toUpperCase() + name.slice(1);

export async function newRun(page, step) {
  const names = Object.keys(STEPS).filter((name) => isOwnTask() || ["task", "model", "launch"].includes(name));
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
  await showProblems();
}

function task({ environments }) {
  const source = field("What to train on", choice("source", [["data", "My own prompts and answers"], ["environment", "An existing environment"]]));
  if (isOwnTask()) {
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
  let latest = 0;
  const refresh = async () => {
    if (!draft.dataset) return;
    const asked = ++latest;
    fill(preview, working("Reading the file…"));
    const content = await firstRows().catch((error) => h("div.box.bad", {}, error.message));
    if (asked === latest) fill(preview, content);
  };
  refresh();
  const names = draft.dataset ? await get("columns", { upload: draft.dataset.id, encoding: draft.encoding }).catch(() => []) : [];
  const column = (key) => {
    const options = [...new Set([...names, draft[key]])].filter(Boolean).map((name) => [name, name]);
    return choice(key, [["", "Found by its name"], ...options], refresh);
  };
  const file = uploader("dataset", ".csv,.tsv,.jsonl,.ndjson,.json,.parquet,.xlsx", max_upload, (stored) => (draft.dataset = stored));
  return [
    field(draft.dataset ? "Another file" : "File", file, `CSV, JSON, Parquet or Excel, up to ${max_upload / 2 ** 20} MiB, with columns such as “question” and “answer”.`),
    h("div.row", {}, field("Prompt column", column("promptColumn")), field("Answer column", column("answerColumn")), field("Held out, in %", count("evalPercent", { onchange: refresh }))),
    field("Prompt template", control("promptTemplate", "textarea", { rows: 2, placeholder: "{context}\n\n{question}", onchange: refresh }), "Optional. It builds the prompt from the columns that it names, in the place of one column."),
    field("Encoding", control("encoding", "input", { placeholder: "utf-8", onchange: redraw }), "Only for text that is not UTF-8, such as cp1252."),
    preview,
  ];
}

async function firstRows() {
  const { count, has_more, held_out, left_out, rows } = await get("preview", {
    upload: draft.dataset.id,
    prompt_column: draft.promptTemplate ? "" : draft.promptColumn,
    answer_column: draft.answerColumn,
    prompt_template: draft.promptTemplate,
    encoding: draft.encoding,
    fraction: draft.evalPercent / 100,
  });
  const size = has_more ? `: of its first ${count} rows,` : ` has ${count} rows. Of those,`;
  const split = `${size} ${count - held_out} train and ${held_out} are held out for evals.`;
  const unseen = left_out.length ? ` The model does not see these columns: ${left_out.join(", ")}.` : "";
  return [h("p", {}, h("b", {}, draft.dataset.name), split, unseen), table(["Prompt", "Answer"], rows)];
}

function rewards() {
  const rows = Object.entries(REWARDS).map(([name, [about, ...settings]]) => {
    const fields = settings.map(([, key, label]) => field(label, ["tolerance", "max_chars"].includes(key) ? count(key) : control(key)));
    const more = h("div", { hidden: !draft[name] }, fields);
    const weight = count(name, { ariaLabel: `Weight of ${name}` });
    weight.addEventListener("input", () => (more.hidden = !draft[name]));
    return h("div.reward", {}, h("b", {}, name), h("div", {}, weight), h("div.about", {}, about, more));
  });
  return [h("p", {}, "Each scores from 0 to 1, as it says. The reward is their sum, with these weights."), rows];
}

function search({ max_upload }) {
  const modes = { off: "None", keyword: "By keywords", embedding: "By meaning (embeddings)", hybrid: "By both" };
  const hint = "The model can search and read your documents before it answers. Embeddings download a 90 MB model from Hugging Face.";
  const mode = field("Search tools", choice("searchMode", Object.entries(modes)), hint);
  if (draft.searchMode === "off") return mode;
  const others = (name) => draft.documents.filter((each) => each.name !== name);
  const file = uploader("document", ".txt,.md", max_upload, (stored) => (draft.documents = [...others(stored.name), stored]));
  const cells = ({ name }) => [name, button("Remove", () => ((draft.documents = others(name)), redraw()))];
  return [
    mode,
    field("Documents", file, `Text or Markdown files, each up to ${max_upload / 2 ** 20} MiB. One replaces any of the same name.`),
    draft.documents.length > 0 && table(["Uploaded", ""], draft.documents.map(cells)),
    field("Turns at most", count("maxTurns"), "Tools take room: allow 2,000 or more tokens a rollout, in the step Model."),
  ];
}

function model() {
  return [
    field("Model", control("model"), "A Hugging Face name or a folder. This one trains on a CPU; with a GPU, try Qwen/Qwen2.5-1.5B-Instruct."),
    field("Name of the run", control("name", "input", { placeholder: "optional" })),
    field("What trains", choice("method", [["lora", "A LoRA adapter"], ["nf4", "A LoRA adapter, on a base in 4 bits"], ["full", "All weights"]])),
    field("Chat template", control("chatTemplate", "input", { placeholder: "the model's own" }), "Optional. A Jinja file, or another model whose template to use."),
    field("Teacher", control("teacher", "input", { placeholder: "none" }), "Optional. A stronger model or a run, with the same tokenizer. It grades every token, and rewards then only measure."),
    h("div.row", {}, field("Steps", count("maxSteps")), field("Examples a step", count("examples")), field("Rollouts of each", count("rollouts", { placeholder: "auto" }), "If empty, an adapter's hard examples get more")),
    h("div.row", {}, field("Learning rate", count("learningRate", { placeholder: "auto" })), field("Tokens a reply", count("maxTokens"), "max_tokens"), field("Tokens a rollout", count("maxSeqLen"), "max_seq_len, with the prompt")),
  ];
}

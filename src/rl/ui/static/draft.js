// The new run as the user has typed it, kept in the browser, and the config that it stands for.

const STORE = "tercet-draft-1";
const DEFAULTS = {
  source: "data", environment: "", envArgs: "", systemPrompt: "", answerTag: "", fewShot: 0,
  dataset: null, promptColumn: "", answerColumn: "", promptTemplate: "", encoding: "", evalPercent: 10, heldOut: 0,
  exact: 1, choice: 0, json: 0, contains: 0, numeric: 0, math: 0, regex: 0, format: 0, length: 0, judge: 0,
  tolerance: 0, pattern: "", max_chars: 500, base_url: "", judgeModel: "", api_key_var: "",
  searchMode: "off", documents: [], maxTurns: 6,
  model: "HuggingFaceTB/SmolLM2-135M-Instruct", name: "", method: "lora", maxSteps: 30, examples: 8, rollouts: "",
  learningRate: "", maxTokens: 64, maxSeqLen: 512,
  withData: true,
};

// By what trains. The form states no group size unless the user does, since that turns off extra rollouts and MaxRL.
const DEFAULT_GROUP_SIZES = { lora: 4, full: 8 };

// For each reward: what it means, and its settings as [argument, the draft's key, label].
export const REWARDS = {
  exact: ["The answer matches, ignoring case and spacing"],
  choice: ["The answer is the right label. The model is told the file's labels"],
  json: ["The answer is the right JSON object. Each right field earns a share"],
  contains: ["The answer holds the right one"],
  numeric: ["Its final number is right", ["tolerance", "tolerance", "Tolerance"]],
  math: ["Its final formula equals the right one"],
  regex: ["The reply matches a pattern", ["pattern", "pattern", "Pattern"]],
  format: ["The reply has the answer tags"],
  length: ["The reply is short", ["max_chars", "max_chars", "Characters at most"]],
  judge: [
    "Another model says yes. It is sent each question and reply",
    ["base_url", "base_url", "Endpoint"], ["model", "judgeModel", "Judge"], ["api_key_var", "api_key_var", "Secret with its key"],
  ],
};

export const draft = new Proxy({ ...DEFAULTS, ...JSON.parse(localStorage.getItem(STORE)) }, {
  set(values, key, value) {
    values[key] = value;
    localStorage.setItem(STORE, JSON.stringify(values));
    return true;
  },
});

export const reset = () => Object.assign(draft, DEFAULTS);
export const groupSize = () => draft.rollouts || DEFAULT_GROUP_SIZES[draft.method];
const given = (table) => Object.fromEntries(Object.entries(table).filter(([, value]) => value !== ""));

function ownTask(searches) {
  if (!draft.dataset) throw new Error("Upload a file, in the step Dataset.");
  if (searches && !draft.documents.length) throw new Error("Upload documents, in the step Search, or turn search off.");
  if (draft.format > 0 && !draft.answerTag.trim()) throw new Error("The reward “format” needs an answer tag, in the step Task.");
  const rewards = Object.entries(REWARDS)
    .filter(([name]) => draft[name] > 0)
    .map(([name, [, ...settings]]) => [name, given({ weight: draft[name], ...Object.fromEntries(settings.map(([arg, key]) => [arg, draft[key]])) })]);
  if (!rewards.length) throw new Error("Give some reward a weight above 0, in the step Rewards.");
  const args = given({
    system_prompt: draft.systemPrompt,
    answer_tag: draft.answerTag,
    few_shot: draft.fewShot || "",
    prompt_column: draft.promptColumn,
    answer_column: draft.answerColumn,
    prompt_template: draft.promptTemplate,
    encoding: draft.encoding,
    eval_fraction: draft.evalPercent / 100,
    rewards: Object.fromEntries(rewards),
    ...(searches && { search_mode: draft.searchMode, max_turns: draft.maxTurns }),
  });
  return { id: "dataset", args };
}

function existingTask() {
  if (!draft.environment.trim()) throw new Error("Name an environment, in the step Task.");
  try {
    return { id: draft.environment.trim(), args: JSON.parse(draft.envArgs.trim() || "{}") };
  } catch (error) {
    throw new Error(`The environment's arguments, in the step Task, are not JSON: ${error.message}`);
  }
}

export function setup() {
  const own = draft.source === "data";
  if (!draft.maxSteps || !draft.examples) throw new Error("Fill in the steps and the examples, in the step Model.");
  const searches = own && draft.searchMode !== "off";
  const settings = given({
    model: draft.model.trim(),
    name: draft.name.trim() || (own && draft.dataset ? draft.dataset.name.replace(/\.\w+$/, "") : ""),
    max_steps: draft.maxSteps,
    batch_size: draft.examples * groupSize(),
    rollouts_per_example: draft.rollouts,
    learning_rate: draft.learningRate,
    max_seq_len: draft.maxSeqLen,
    sampling: given({ max_tokens: draft.maxTokens }),
    lora: { enabled: draft.method === "lora" },
    env: [own ? ownTask(searches) : existingTask()],
    ...((!own || draft.heldOut > 0) && { eval: { interval: Math.max(5, Math.ceil(draft.maxSteps / 5)), num_examples: 100 } }),
  });
  return { settings, dataset: own ? draft.dataset.id : "", documents: searches ? draft.documents.map(({ id }) => id) : [] };
}

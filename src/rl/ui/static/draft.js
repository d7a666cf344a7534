// The new run as the user has typed it, kept in the browser, and the config that it stands for.

const STORE = "tercet-draft-1";
const DEFAULTS = {
  source: "data", environment: "", envArgs: "", systemPrompt: "", answerTag: "", fewShot: 0,
  dataset: null, promptColumn: "", answerColumn: "", promptTemplate: "", encoding: "", evalPercent: 10,
  exact: 1, choice: 0, json: 0, contains: 0, numeric: 0, math: 0, regex: 0, format: 0, length: 0, judge: 0,
  tolerance: 0, pattern: "", max_chars: 500, base_url: "", judgeModel: "", api_key_var: "",
  searchMode: "off", documents: [], maxTurns: 6,
  model: "HuggingFaceTB/SmolLM2-135M-Instruct", chatTemplate: "", teacher: "", name: "", method: "lora",
  maxSteps: 30, examples: 8, rollouts: "", learningRate: "", maxTokens: 64, maxSeqLen: 512,
  withData: true,
};

// By what trains. The form states no group size unless the user does, since that turns off extra rollouts and MaxRL.
const DEFAULT_GROUP_SIZES = { lora: 4, nf4: 4, full: 8 };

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

// Each tab has a draft of its own. A new tab begins with a copy of the one that was edited last.
const stored = sessionStorage.getItem(STORE) ?? localStorage.getItem(STORE) ?? "{}";
sessionStorage.setItem(STORE, stored);

export const draft = new Proxy({ ...DEFAULTS, ...JSON.parse(stored) }, {
  set(values, key, value) {
    values[key] = value;
    for (const storage of [sessionStorage, localStorage]) storage.setItem(STORE, JSON.stringify(values));
    return true;
  },
});

export const reset = () => Object.assign(draft, DEFAULTS);
export const groupSize = () => draft.rollouts || (draft.teacher.trim() ? 1 : DEFAULT_GROUP_SIZES[draft.method]);
export const isOwnTask = () => draft.source === "data";
export const searches = () => isOwnTask() && draft.searchMode !== "off";
export const chosenRewards = () => Object.keys(REWARDS).filter((name) => draft[name]);
const given = (table) => Object.fromEntries(Object.entries(table).filter(([, value]) => value !== ""));
const isCount = (value) => Number.isInteger(value) && value > 0;

// Returns null unless they are a JSON object.
export function environmentArgs() {
  try {
    const args = JSON.parse(draft.envArgs.trim() || "{}");
    return args?.constructor === Object ? args : null;
  } catch {
    return null;
  }
}

function rewardSettings(name) {
  const [, ...settings] = REWARDS[name];
  return given({ weight: draft[name], ...Object.fromEntries(settings.map(([arg, key]) => [arg, draft[key]])) });
}

function ownTask() {
  const args = given({
    system_prompt: draft.systemPrompt,
    answer_tag: draft.answerTag,
    few_shot: draft.fewShot || "",
    prompt_column: draft.promptTemplate ? "" : draft.promptColumn,
    answer_column: draft.answerColumn,
    prompt_template: draft.promptTemplate,
    encoding: draft.encoding,
    eval_fraction: draft.evalPercent / 100,
    rewards: Object.fromEntries(chosenRewards().map((name) => [name, rewardSettings(name)])),
    ...(searches() && { search_mode: draft.searchMode, max_turns: draft.maxTurns }),
  });
  return { id: "dataset", args };
}

// It passes a wrong value on as it is, so that the server can say what is wrong with it.
export function setup() {
  const own = isOwnTask();
  const teacher = draft.teacher.trim();
  const settings = {
    model: draft.model.trim(),
    ...given({
      name: draft.name.trim() || (own && draft.dataset ? draft.dataset.name.replace(/\.\w+$/, "") : ""),
      chat_template: draft.chatTemplate.trim(),
      quantization: draft.method === "nf4" ? "nf4" : "",
      rollouts_per_example: draft.rollouts,
      learning_rate: draft.learningRate,
    }),
    max_steps: draft.maxSteps,
    batch_size: isCount(draft.examples) && isCount(groupSize()) ? draft.examples * groupSize() : draft.examples,
    max_seq_len: draft.maxSeqLen,
    sampling: { max_tokens: draft.maxTokens },
    lora: { enabled: draft.method !== "full" },
    env: [own ? ownTask() : { id: draft.environment.trim(), args: environmentArgs() ?? {} }],
    ...(teacher && { loss: { name: "opd" }, teacher: { model: teacher } }),
    eval: { interval: Math.max(5, Math.ceil(draft.maxSteps / 5) || 0), num_examples: 100 },
  };
  return { settings, dataset: (own && draft.dataset?.id) || "", documents: searches() ? draft.documents.map(({ id }) => id) : [] };
}

// What is wrong with the draft, by field. The server judges each value by a run's own validation.

import { post } from "./dom.js";
import { REWARDS, chosenRewards, draft, environmentArgs, isOwnTask, searches, setup } from "./draft.js";

const ARGS = "env.0.args";
// For each of the config's keys: the draft's key, its step, and its label.
const FIELDS = {
  "env.0.id": ["environment", "task", "Environment"],
  [`${ARGS}.few_shot`]: ["fewShot", "task", "Few-shot examples"],
  [`${ARGS}.eval_fraction`]: ["evalPercent", "dataset", "Held out"],
  [`${ARGS}.encoding`]: ["encoding", "dataset", "Encoding"],
  [`${ARGS}.max_turns`]: ["maxTurns", "search", "Turns at most"],
  model: ["model", "model", "Model"],
  chat_template: ["chatTemplate", "model", "Chat template"],
  "teacher.model": ["teacher", "model", "Teacher"],
  max_steps: ["maxSteps", "model", "Steps"],
  batch_size: ["examples", "model", "Examples a step"],
  rollouts_per_example: ["rollouts", "model", "Rollouts of each"],
  learning_rate: ["learningRate", "model", "Learning rate"],
  "sampling.max_tokens": ["maxTokens", "model", "Tokens a reply"],
  max_seq_len: ["maxSeqLen", "model", "Tokens a rollout"],
};
for (const [name, [, ...settings]] of Object.entries(REWARDS)) {
  FIELDS[`${ARGS}.rewards.${name}.weight`] = [name, "rewards", `Weight of ${name}`];
  for (const [arg, key, label] of settings) FIELDS[`${ARGS}.rewards.${name}.${arg}`] = [key, "rewards", label];
}

// These are about the form, and have no counterpart in a config.
function* gaps() {
  const problem = (field, step, label, text) => ({ field, step, label, text });
  if (!isOwnTask()) {
    if (!environmentArgs()) yield problem("envArgs", "task", "Arguments", 'Write a JSON object, such as {"words": 2}.');
    return;
  }
  if (!draft.dataset) yield problem("", "dataset", "File", "Upload one.");
  if (searches() && !draft.documents.length) yield problem("", "search", "Documents", "Upload some, or turn search off.");
  if (draft.format > 0 && !draft.answerTag.trim()) yield problem("format", "rewards", "Weight of format", "It needs an answer tag, in the step Task.");
  if (!chosenRewards().length) yield problem("exact", "rewards", "Rewards", "Give some reward a weight above 0.");
}

function atItsField({ key, text, limit }) {
  const [field, step, label] = FIELDS[key] ?? ["", "model", key];
  const inItsUnit = field === "evalPercent" ? limit * 100 : limit;
  return { field, step, label, text: text.replace("{limit}", inItsUnit?.toLocaleString("en")) };
}

export async function findProblems() {
  const found = await post("problems", { setup: setup() });
  return [...gaps(), ...found.map(atItsField)];
}

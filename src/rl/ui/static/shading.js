// The ways to shade a group's tokens. Each gives a turn's values, how those of one character combine,
// and a value's colour and title.

import { number } from "./dom.js";

const MAX_OPACITY = 0.7;
const sum = (values) => values.reduce((total, each) => total + each, 0);
export const mean = (values) => sum(values) / values.length;

const probability = {
  key: "The darker a token, the less likely it was.",
  values: (turn) => turn.logprobs,
  combine: sum,
  colour: (logprob) => `rgba(232, 120, 20, ${Math.min(-logprob / 8, MAX_OPACITY)})`,
  title: (logprob) => `p = ${Math.exp(logprob).toPrecision(2)}`,
};

// The colours are scaled to the group's largest value.
function signed(name, key, rows, values, combine = mean) {
  const all = rows.flatMap((row) => row.turns.flatMap((turn) => values(turn, row.advantage)));
  const largest = all.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
  const colour = (value) => `rgba(${value > 0 ? "40, 120, 230" : "230, 60, 40"}, ${(MAX_OPACITY * Math.abs(value)) / largest})`;
  return { key, values, combine, colour, title: (value) => `${name} ${number(value, 2)}` };
}

export function shadingsOf(rows) {
  const advantages = (turn, advantage) => turn.advantages ?? turn.logprobs.map(() => advantage);
  const shadings = {
    probability,
    advantage: signed("advantage", "Training makes blue tokens likelier, and red ones less likely.", rows, advantages),
  };
  const names = Object.keys(rows[0].turns[0]?.values ?? {});
  for (const name of names) {
    if (name === "teacher_logprobs") {
      const gaps = (turn) => turn.values[name].map((logprob, at) => logprob - turn.logprobs[at]);
      const key = "The teacher finds blue tokens likelier than the model did, and red ones less likely.";
      shadings["the teacher's disagreement"] = signed("teacher's logprob - model's:", key, rows, gaps, sum);
    } else {
      shadings[`value ${name}`] = signed(name, "Blue is positive, and red negative.", rows, (turn) => turn.values[name]);
    }
  }
  return shadings;
}

// The base model's replies beside the trained model's.

import { button, fill, get, h, number, post, working } from "./dom.js";
import { message } from "./messages.js";

function side(id, title, messages, note) {
  return h("div.card.reply", {}, h("h2", {}, title, " ", h("span.soft", {}, note)), messages.map((each) => message(id, each)));
}

export async function replies(body, id) {
  const prompt = h("textarea", { rows: 3 });
  const answers = h("div.pair");
  const ask = async () => {
    fill(answers, working("Asking both models. The first time, they must load…"));
    const { base, trained } = await post("ask", { id, prompt: prompt.value }).finally(() => fill(answers));
    const answer = (title, { messages, is_cut_off }) => side(null, title, messages, is_cut_off && "cut off");
    fill(answers, answer("Base", base), answer("Trained", trained));
  };
  const hint = h("span.soft", {}, "Both get the run's system prompt and tools.");
  fill(body, h("div.card", {}, h("label.field", {}, "Prompt", prompt, hint), button("Ask both", ask, ".main")), answers);

  const changes = await get("changes", { id });
  const changed = ({ before, after, step }) =>
    h(
      "div.changed",
      {},
      h("div.card", {}, message(id, before.prompt.findLast(({ role }) => role !== "assistant") ?? { role: "prompt" }), before.answer && message(id, { role: "expected answer", content: before.answer })),
      h("div.pair", {}, side(id, "Before training", before.completion, `reward ${number(before.reward)}`), side(id, `After step ${step}`, after.completion, `reward ${number(after.reward)}`)),
    );
  const none = h("p.soft", {}, "There are none: no reward has changed, or the run lacks an eval before training and a later one.");
  body.append(h("h2.section", {}, "The eval examples that changed most"), ...(changes.length ? changes.map(changed) : [none]));
}

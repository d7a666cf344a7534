// A step's groups, one group's completions side by side, and one example through training.

import { colour, draw } from "./charts.js";
import { fill, get, h, link, number, poll, table, update } from "./dom.js";
import { calls, message } from "./messages.js";
import { mean, shadingsOf } from "./shading.js";

const spread = (rewards) => {
  const [low, high] = [Math.min(...rewards), Math.max(...rewards)];
  if (low === high) return `all ${number(low, 2)}`;
  const digits = Math.min(Math.max(2, Math.ceil(-Math.log10(high - low))), 12); // enough to tell the two apart
  return `${number(low, digits)} to ${number(high, digits)}`;
};

export async function rollouts(body, id, lastStep, step = Math.max(lastStep, 1), group = null) {
  const go = (to) => link("run", id, "rollouts", to);
  const input = h("input", { type: "number", min: 1, value: step, onchange: () => (location.hash = go(input.value || 1)) });
  const earlier = step > 1 && h("a", { href: go(step - 1) }, "← earlier");
  const later = step < lastStep && h("a", { href: go(Number(step) + 1) }, "later →");
  fill(body, h("div.row", {}, h("label", {}, "Step ", input), earlier, later, group && h("a", { href: go(step) }, "all groups")));
  if (group) return body.append(...completions(id, await get("group", { id, step, number: group })));
  const cells = (each) => [
    h("a", { href: link("run", id, "rollouts", step, each.group) }, `Group ${each.group}`),
    each.env,
    number(mean(each.rewards)),
    spread(each.rewards),
    each.prompt,
    each.best,
  ];
  const list = h("div.card");
  const titles = ["", "Environment", "Mean", "Rewards", "Prompt", "Best completion"];
  const show = (groups) => (groups.length ? table(titles, groups.map(cells)) : "This step has no rollouts yet.");
  body.append(list);
  if (step < lastStep) update(list, await get("groups", { id, step }), show);
  else poll(list, async () => update(list, await get("groups", { id, step }), show));
}

function completions(id, { rows, missing }) {
  if (!rows.length) return [h("p", {}, "This step has no such group.")];
  const [{ env, example_id, prompt, answer }] = rows;
  const expected = answer && message(id, { role: "expected answer", content: answer });
  const follow = h("a", { href: link("run", id, "example", env, example_id) }, "Follow this example through training");
  const heading = h("div.row", {}, h("h2.grow", {}, `${env}, example ${example_id}`), follow);
  const ranked = rows.toSorted((one, other) => other.reward - one.reward);
  const shadings = shadingsOf(rows);
  const grid = h("div.grid", {});
  const key = h("span.soft", {});
  const show = (name) => {
    key.textContent = `Best first. ${shadings[name].key} Hover over a token for its value.`;
    fill(grid, ranked.map((row) => completion(id, row, shadings[name])));
  };
  const options = Object.keys(shadings).map((name) => h("option", { value: name }, name));
  const choice = h("label", {}, "Shade tokens by ", h("select", { onchange: (event) => show(event.target.value) }, options));
  show("probability");
  const lacking = `${missing} of this group's rollouts are not here: a service failed, or they had no turn.`;
  return [
    h("div.card", {}, heading, prompt.map((each) => message(id, each)), expected),
    h("div", {}, missing > 0 && h("div.box.warn", {}, lacking)),
    h("div.row", { hidden: !hasTokens(rows[0]) }, choice, key),
    grid,
  ];
}

// Without the model's tokenizer, there is only the stored text.
const hasTokens = ({ turns }) => turns.every((turn) => turn.tokens);

function completion(id, row, shading) {
  const { reward, advantage, reward_parts, truncated, extra, error, completion } = row;
  const turns = hasTokens(row) ? row.turns : [];
  const parts = Object.entries(reward_parts).map(([name, value]) => `${name} ${number(value, 2)}`);
  const aligned = completion.filter(({ role }) => role === "assistant").length === turns.length;
  let turn = 0;
  const messages = completion.map((each) =>
    aligned && each.role === "assistant" ? [tokens(turns[turn], ++turn, shading, advantage), calls(each)] : message(id, each),
  );
  return h(
    "div.card.completion",
    {},
    h("h2", {}, `Reward ${number(reward)} `, h("span.soft", {}, `advantage ${number(advantage, 2)}${truncated ? ", cut off" : ""}${extra ? ", extra rollout" : ""}`)),
    h("p.soft", {}, parts.join(" · ")),
    error && h("div.box.bad", {}, error),
    messages,
    !aligned && turns.map((each, at) => tokens(each, at + 1, shading, advantage)),
  );
}

function tokens(turn, count, shading, advantage) {
  const values = shading.values(turn, advantage);
  const shaded = [];
  let start = 0; // of the tokens that make up one character
  turn.tokens.forEach((text, at) => {
    if (!text && at < values.length - 1) return;
    const value = shading.combine(values.slice(start, at + 1));
    shaded.push(h("span", { style: `background: ${shading.colour(value)}`, title: shading.title(value) }, text || "\ufffd"));
    start = at + 1;
  });
  const reward = turn.reward === undefined ? "" : `, reward ${number(turn.reward, 2)}`;
  return [h("div.soft", {}, `assistant, turn ${count}, version ${turn.version}${reward}`), h("div.text", {}, shaded)];
}

export async function example(body, id, env, example) {
  fill(body, h("p.soft", {}, "Searching the run's rollouts…"));
  const found = await get("history", { id, env, example });
  const cells = (each) => [
    h("a", { href: link("run", id, "rollouts", each.step, each.group) }, `Step ${each.step}`),
    number(mean(each.rewards)),
    spread(each.rewards),
    each.best,
  ];
  const chart = h("div.chart", { hidden: found.length < 2 });
  const heading = h("h2", {}, `${env}, example ${example} `, h("span.soft", {}, found[0]?.prompt));
  fill(body, h("div.card", {}, heading, chart, table(["", "Mean", "Rewards", "Best completion"], found.map(cells))));
  const points = found.map((each) => [each.step, mean(each.rewards)]);
  if (points.length > 1) draw(chart, [{ name: "reward", points, color: colour(0) }]);
}

"""Makes learning curves and finished runs with chosen rewards, for the tests of `rl compare`."""

import json

import tomli_w

from rl.compare.curves import Point

EXAMPLES = 200
MARGIN = 0.05  # of each eval's interval


def point(step, tokens, reward):
    """An eval in which the first examples are right, so a higher reward loses none."""
    scores = {str(n): float(n < round(reward * EXAMPLES)) for n in range(EXAMPLES)}
    return Point(step, tokens, scores, (reward - MARGIN, reward + MARGIN))


def curve(rewards, spacing=1000):
    """Evals from step 0 on, `spacing` tokens apart."""
    return [point(step, step * spacing, reward) for step, reward in enumerate(rewards)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_run(folder, rewards, seed=0, tokens_a_step=500, **settings):
    """A finished run with an eval at every second step."""
    (folder / "final").mkdir(parents=True)
    (folder / "config.toml").write_text(tomli_w.dumps({"seed": seed, **settings}))
    steps = range(1, 2 * len(rewards) - 1)
    write_rows(folder / "metrics.jsonl", [{"step": step, "tokens/sampled": tokens_a_step} for step in steps])
    records = []
    for each in curve(rewards):
        step = 2 * each.step
        file = f"eval-{step}.jsonl"
        write_rows(folder / file, [{"example_id": n, "prompt": "?", "reward": r} for n, r in each.scores.items()])
        figures = {"reward": each.reward, "interval": each.interval, "rollouts": EXAMPLES}
        records.append({"step": step, "split": "eval", "env": "task", "file": file, **figures})
    write_rows(folder / "evals.jsonl", records)
    return folder

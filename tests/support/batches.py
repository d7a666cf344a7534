"""Made-up rollouts and batches."""

import random

from rl_core.messages import Batch, Group, Rollout, Turn


def group_of(*rewards, version=0, env="task"):
    return Group(env, 0, [Rollout([Turn([1, 2], [3], [-1.0], "stop", version)], reward) for reward in rewards])


def random_batch(seed, groups=3, size=3, longest=12):
    """Of uneven lengths, with later turns that extend their history or rewrite it. The second group is flat."""
    rng = random.Random(seed)

    def ids():
        return rng.choices(range(256), k=rng.randint(1, longest))

    def rollout(prompt, advantage):
        turns = []
        for _ in range(rng.choice([1, 1, 2, 3])):
            sampled = ids()
            turns.append(Turn(prompt, sampled, [rng.uniform(-9, -4) for _ in sampled], "stop", 0))
            prompt = (prompt + sampled if rng.random() < 0.7 else []) + ids()
        return Rollout(turns, reward=advantage, advantage=advantage)

    made = []
    for number in range(groups):
        prompt = ids()
        made.append(Group("task", number, [rollout(prompt, rng.gauss(0, 1) * (number != 1)) for _ in range(size)]))
    return Batch(1, made)

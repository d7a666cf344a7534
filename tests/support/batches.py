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


def random_trees(seed):
    """Groups that share a system prompt, and rollouts that fork anywhere, repeat, or end inside one another."""
    rng = random.Random(seed)

    def ids(longest):
        return rng.choices(range(3) if rng.random() < 0.7 else range(256), k=rng.randint(1, longest))

    def rollout(prompt):
        turns = []
        for _ in range(rng.choice([1, 1, 3])):
            sampled = ids(rng.choice([2, 40]))
            turns.append(Turn(prompt, sampled, [rng.uniform(-9, -4) for _ in sampled], "stop", 0))
            history = prompt + sampled
            prompt = history[: rng.choice([len(history), rng.randrange(len(history))])] + ids(4)
        return Rollout(turns, reward=0, advantage=rng.gauss(0, 1))

    system = ids(20)
    prompts = [system * (rng.random() < 0.8) + ids(rng.choice([3, 150])) for _ in range(rng.randint(1, 4))]
    return Batch(1, [Group("task", 0, [rollout(prompt) for _ in range(rng.randint(2, 5))]) for prompt in prompts])

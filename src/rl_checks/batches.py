"""Made-up batches that fork in every way."""

import random

from rl_core.messages import Batch, Group, Rollout, Turn


def random_trees(seed: int) -> Batch:
    """Groups that share a system prompt, and rollouts that fork anywhere, repeat, or end inside one another."""
    rng = random.Random(seed)

    def ids(longest: int) -> list[int]:
        return rng.choices(range(3) if rng.random() < 0.7 else range(256), k=rng.randint(1, longest))

    def rollout(prompt: list[int]) -> Rollout:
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

"""Makes up batches whose rollouts fork in every way that a prefix tree must handle."""

import random

from rl_core.messages import Batch, Group, Rollout, Turn


def random_trees(seed: int) -> Batch:
    """Returns groups that share a system prompt, with rollouts that fork anywhere, repeat, or end inside another."""
    rng = random.Random(seed)
    system_prompt = _random_ids(rng, longest=20)
    prompts = []
    for _ in range(rng.randint(1, 4)):
        start = system_prompt if rng.random() < 0.8 else []
        prompts.append(start + _random_ids(rng, longest=rng.choice([3, 150])))

    groups = []
    for prompt in prompts:
        rollouts = [_random_rollout(rng, prompt) for _ in range(rng.randint(2, 5))]
        groups.append(Group("task", 0, rollouts))
    return Batch(1, groups)


def _random_rollout(rng: random.Random, prompt: list[int]) -> Rollout:
    turns = []
    for _ in range(rng.choice([1, 1, 3])):
        sampled = _random_ids(rng, longest=rng.choice([2, 40]))
        logprobs = [rng.uniform(-9, -4) for _ in sampled]
        turns.append(Turn(prompt, sampled, logprobs, "stop", 0))

        # The next turn continues from all of the history, or from only its start.
        history = prompt + sampled
        kept = rng.choice([len(history), rng.randrange(len(history))])
        prompt = history[:kept] + _random_ids(rng, longest=4)
    return Rollout(turns, reward=0, advantage=rng.gauss(0, 1))


def _random_ids(rng: random.Random, longest: int) -> list[int]:
    vocabulary = 3 if rng.random() < 0.7 else 256  # with three tokens, sequences often start alike by chance
    return rng.choices(range(vocabulary), k=rng.randint(1, longest))

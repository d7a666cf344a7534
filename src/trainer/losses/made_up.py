"""Makes up the batches, groups and models on which `rl loss check` tries an algorithm."""

import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from rl_core.algorithm.declaration import Need
from rl_core.algorithm.shapes import ByTurn
from rl_core.messages import ChatMessage, Group, Rollout, Turn
from trainer.losses import EnvironmentBatch, LossBatch

LENGTHS = [5, 2, 7, 3, 6, 1, 4, 7]
ADVANTAGES = [1.2, -0.4, 0.0, -1.1, -0.8, 0.5, 1.0, -0.7]
TURN_LENGTH = 4
GROUP_SIZE = 4
STEP = 10


def example(spread: float = 0.3, stretch: int = 1) -> LossBatch:
    """Makes two groups of four. `spread` is how far the old, the sampler's and the reference's logprobs stray."""
    generator = torch.Generator().manual_seed(0)
    positions = torch.arange(max(LENGTHS) * stretch)
    rollouts = torch.arange(len(LENGTHS))
    mask = positions < torch.tensor(LENGTHS)[:, None] * stretch

    def uniform(low: float, high: float) -> Tensor:
        return (low + (high - low) * torch.rand(mask.shape, generator=generator)) * mask

    logprobs = uniform(-3, -0.4)
    advantages = torch.tensor(ADVANTAGES)
    staleness = rollouts % 3 if spread else torch.zeros_like(rollouts)
    return LossBatch(
        logprobs=logprobs,
        old_logprobs=logprobs + uniform(-spread, spread),
        sampler_logprobs=logprobs + uniform(-spread, spread),
        ref_logprobs=logprobs + uniform(-spread, spread),
        advantages=advantages[:, None] * mask,
        mask=mask,
        token_ids=uniform(0, 100).long(),
        turn_ids=positions // (TURN_LENGTH * stretch) * mask,
        staleness=staleness[:, None] * mask,
        entropy=uniform(0.1, 3),
        rewards=(0.5 + advantages / 2).clamp(0, 1),
        truncated=rollouts == 7,
        group_ids=rollouts // GROUP_SIZE,
        step=STEP,
    )


def environment_example() -> EnvironmentBatch:
    """Makes the environment's tokens for the same rollouts. The second has none."""
    batch = example()
    mask = batch.mask.clone()
    mask[1] = False
    return EnvironmentBatch(
        logprobs=batch.logprobs * mask,
        mask=mask,
        token_ids=batch.token_ids * mask,
        turn_ids=(batch.turn_ids + 1) * mask,
        from_tool=(batch.turn_ids == 0) & mask,
        rewards=batch.rewards,
        step=STEP,
    )


def example_groups() -> list[Group]:
    """Returns the rollouts of `example` as the orchestrator would have them. Any key of their tables has a value."""
    batch = example()
    rollouts = [_rollout(batch, row) for row in range(len(LENGTHS))]
    groups = []
    for number, first in enumerate(range(0, len(rollouts), GROUP_SIZE)):
        info: dict[str, object] = defaultdict(lambda: "42", answer="42")
        groups.append(
            Group("task", number, rollouts[first : first + GROUP_SIZE], number=number, answer="42", info=info)
        )
    return groups


def _rollout(batch: LossBatch, row: int) -> Rollout:
    prompt = [{"role": "user", "content": "What is 6 times 7?"}]
    completion: list[ChatMessage] = []
    turns = []
    prompt_ids = [1, 2, 3]
    for start in range(0, LENGTHS[row], TURN_LENGTH):
        tokens = slice(start, min(start + TURN_LENGTH, LENGTHS[row]))
        sampled_ids = batch.token_ids[row, tokens].tolist()
        turns.append(Turn(prompt_ids, sampled_ids, batch.logprobs[row, tokens].tolist(), "stop", STEP - 1))
        prompt_ids = [*prompt_ids, *sampled_ids, 4]
        if completion:
            completion.append({"role": "user", "content": "Are you sure?"})
        completion.append({"role": "assistant", "content": f"It is {40 + row}."})
    reward = batch.rewards[row].item()
    parts: dict[str, float] = defaultdict(lambda: reward)
    return Rollout(turns, reward, parts, bool(batch.truncated[row]), prompt=prompt, completion=completion)


class MadeUpModel:
    """Stands for a `Model`, and notes in `used` which needs its use implies."""

    def __init__(self, used: set[Need], need_of_logprobs: Need) -> None:
        self._used = used
        self._need_of_logprobs = need_of_logprobs
        self._random = random.Random(0)

    async def logprobs(self, rollout: Rollout, hint: str = "") -> ByTurn:
        self._used.add(self._need_of_logprobs)
        return [[logprob * self._random.uniform(0.5, 1.5) for logprob in turn.logprobs] for turn in rollout.turns]

    async def chat(self, messages: list[ChatMessage]) -> str:
        return "2 > 1 > 4 > 3"


class MadeUpModels:
    """Stands for `Models`."""

    def __init__(self) -> None:
        self.used: set[Need] = set()
        self.policy = MadeUpModel(self.used, "policy_logprobs")
        self._teacher = MadeUpModel(self.used, "teacher_logprobs")

    @property
    def teacher(self) -> MadeUpModel:
        self.used.add("teacher")
        return self._teacher

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(f" w{token}" for token in ids)

    def warn(self, text: str) -> None:
        pass

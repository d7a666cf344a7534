"""Defines rollouts, groups and batches, and the messages that the orchestrator and the trainer exchange.

orchestrator -> trainer:         ProbeSamples,             TrainBatch, ...                  Finish
trainer -> orchestrator:  Ready,               ProbeScores,            StepDone, Saved, ...        Saved, Finish

The first three messages are the weight-sync check. SFT has no such check, and begins with a Validation instead.
From the first StepDone on, the trainer answers on a second channel, from the thread that writes the weights.
"""

import math
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from rl_core.prefixes import common_prefix_length

ChatMessage = dict[str, Any]
Metrics = dict[str, int | float | None]


# The domain, as the orchestrator and an advantage function see it.


class Turn(Struct):
    """Holds one request to the inference server, and its reply."""

    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]  # the sampler's, one for each sampled id
    finish_reason: Literal["stop", "length"]
    version: int  # that it began with. In a full fine-tune, newer weights may take over in the middle of a turn


class Rollout(Struct):
    """Holds what the model did with one example, over one or more turns, and its reward."""

    turns: list[Turn]
    reward: float
    reward_parts: dict[str, float] = {}  # by reward function, before weighting
    truncated: bool = False
    advantage: float = 0.0
    parsed: bool = True  # whether the environment's parser found an answer
    prompt: list[ChatMessage] = []
    completion: list[ChatMessage] = []
    tools: list[dict[str, Any]] = []  # that its first turn was offered
    error: str = ""  # why it, or one of its reward functions, took the worst score
    extra: bool = False  # whether it was sampled only because its group's first round had found nothing

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def rewritten(self) -> bool:
        """Tells whether some turn's prompt does not extend the turn before, so that it trains as several sequences."""
        for earlier, later in pairwise(self.turns):
            history = earlier.prompt_ids + earlier.sampled_ids
            if later.prompt_ids[: len(history)] != history:
                return True
        return False


class Group(Struct):
    """Holds the rollouts of one example, except those that an outage has taken. Advantages compare them."""

    env: str
    example_id: int
    rollouts: list[Rollout]
    started: float = 0.0  # on the clock of `time/elapsed`
    finished: float = 0.0
    skipped: int = 0  # examples that filtering passed over before this one
    skipped_reward: float = 0.0  # the sum of their last mean rewards
    number: int = 0  # of the groups that the run has started
    answer: str = ""  # the example's, for people to read
    missing: int = 0  # rollouts that an outage has taken
    reward_range: tuple[float, float] = (0.0, 1.0)  # of this example

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts]

    @property
    def mean(self) -> float:
        return fmean(self.rewards)

    @property
    def flat(self) -> bool:
        """Tells whether all rewards are equal. An advantage that only compares rewards is then 0."""
        rewards = self.rewards
        return not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12)  # 0.1 + 0.2 is not 0.3

    @property
    def first_round(self) -> Self:
        """Returns the group without its extra rollouts. Only hard examples get those, so they would bias a mean."""
        return replace(self, rollouts=[rollout for rollout in self.rollouts if not rollout.extra])


class Batch(Struct):
    """Holds the groups that step N trains on. That step turns version N - 1 into version N."""

    step: int
    groups: list[Group]
    checkpoint: bool = False  # whether one follows this step
    validate: bool = False  # whether SFT's validation loss is taken after it


class Weights(Struct, frozen=True):
    """Names a folder under `weights/`. An empty name is the base model. Names key the prefix cache, so none repeats."""

    name: str
    version: int


# The same batch as the trainer gets it: no chat text, and no token that the turn before has already sent.


class TrainTurn(Struct, array_like=True):
    """A turn whose prompt is the first `kept` tokens of the turn before, followed by `new_prompt_ids`."""

    kept: int
    new_prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]
    version: int


class TrainRollout(Struct, array_like=True):
    """Holds what the trainer needs of a rollout. Its size grows with its tokens, however many turns it has."""

    turns: list[TrainTurn]
    reward: float
    advantage: float
    truncated: bool

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        turns = []
        history: list[int] = []
        for turn in rollout.turns:
            kept = common_prefix_length(history, turn.prompt_ids)
            turns.append(TrainTurn(kept, turn.prompt_ids[kept:], turn.sampled_ids, turn.logprobs, turn.version))
            history = turn.prompt_ids + turn.sampled_ids
        return cls(turns, rollout.reward, rollout.advantage, rollout.truncated)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


class TrainBatch(Struct, tag=True):
    """Asks the trainer for one step."""

    step: int
    groups: list[list[TrainRollout]]
    checkpoint: bool = False
    validate: bool = False

    @classmethod
    def of(cls, batch: Batch) -> Self:
        groups = [[TrainRollout.of(rollout) for rollout in group.rollouts] for group in batch.groups]
        return cls(batch.step, groups, batch.checkpoint, batch.validate)

    @property
    def rollouts(self) -> list[TrainRollout]:
        """Lists the rollouts of all groups. The trainer refers to a rollout by its index in this list."""
        return [rollout for group in self.groups for rollout in group]


# The other messages.


class Validation(Struct, tag=True):
    """Gives the trainer SFT's held-out examples."""

    examples: list[TrainRollout]

    @classmethod
    def of(cls, groups: list[Group]) -> Self:
        return cls([TrainRollout.of(rollout) for group in groups for rollout in group.rollouts])


class Ready(Struct, tag=True):
    """Says that the trainer has published its first version."""

    weights: Weights
    probe: Weights  # the same weights with a random change, for the weight-sync check
    advantage: str = "grpo"  # that the loss declares. Only the trainer can import a loss, since that needs torch


class ProbeSamples(Struct, tag=True):
    """Gives the trainer what the servers have sampled from the probe."""

    turns: list[Turn]
    temperature: float


class ProbeScores(Struct, tag=True):
    """Holds the trainer's logprobs of the samples' tokens, end to end."""

    without_probe: list[float]
    with_probe: list[float]


class StepDone(Struct, tag=True):
    """Says that a step is trained, and that its version is written."""

    weights: Weights
    metrics: Metrics


class Saved(Struct, tag=True):
    """Says that the trainer's part of this step's checkpoint is written."""

    step: int


class Finish(Struct, tag=True):
    """Ends training, and overtakes any batch that waits. The trainer saves its last step, and sends this back."""

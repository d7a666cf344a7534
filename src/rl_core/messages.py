"""The domain as the orchestrator and the trainer exchange it.

orchestrator -> trainer:         ProbeSamples,             Batch, ...                  Finish
trainer -> orchestrator:  Ready,               ProbeScores,       StepDone, Saved, ...        Saved, Finish

SFT has no proof: a Validation goes first, and Ready never comes.
From the first StepDone on, the trainer answers on a second channel, from the thread that writes the weights.
"""

import math
from statistics import fmean
from typing import Any, Literal

from msgspec import Struct

ChatMessage = dict[str, Any]
Metrics = dict[str, int | float | None]


class Turn(Struct):
    prompt_ids: list[int]
    sampled_ids: list[int]
    logprobs: list[float]  # the sampler's, one for each sampled id
    finish_reason: Literal["stop", "length"]
    version: int


class Rollout(Struct):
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

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def rewritten(self) -> bool:
        """Whether some turn's prompt does not extend the turn before, so that it trains as several sequences."""
        seen = [turn.prompt_ids + turn.sampled_ids for turn in self.turns[:-1]]
        return any(turn.prompt_ids[: len(ids)] != ids for ids, turn in zip(seen, self.turns[1:], strict=True))


class Group(Struct):
    """The rollouts of one example, except those that an outage has taken."""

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
        rewards = self.rewards
        return not rewards or math.isclose(min(rewards), max(rewards), abs_tol=1e-12)  # 0.1 + 0.2 is not 0.3


class Batch(Struct, tag=True):
    """What step N trains on. It turns version N - 1 into version N."""

    step: int
    groups: list[Group]
    checkpoint: bool = False  # whether one follows this step
    validate: bool = False  # whether SFT's validation loss is taken after it


class Validation(Struct, tag=True):
    """SFT's held-out examples."""

    groups: list[Group]


class Weights(Struct, frozen=True):
    """A folder under `weights/`, or without a name the base model. Names key the prefix cache, so none repeats."""

    name: str
    version: int


class Ready(Struct, tag=True):
    weights: Weights
    probe: Weights  # a random non-zero adapter, for the start-up proof
    advantage: str = "grpo"  # that the loss declares


class ProbeSamples(Struct, tag=True):
    turns: list[Turn]
    temperature: float


class ProbeScores(Struct, tag=True):
    """The trainer's logprobs of the samples' tokens, end to end."""

    without_probe: list[float]
    with_probe: list[float]


class StepDone(Struct, tag=True):
    weights: Weights
    metrics: Metrics


class Saved(Struct, tag=True):
    """The trainer's part of this step's checkpoint is written."""

    step: int


class Finish(Struct, tag=True):
    """It overtakes any batch that waits. The trainer saves the step that it has reached, and sends it back."""

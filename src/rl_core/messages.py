"""The domain as the orchestrator and the trainer exchange it.

trainer -> orchestrator:  Ready,                ProbeScores,         StepDone, StepDone, ...
orchestrator -> trainer:         ProbeSamples,               Batch, Batch, ...
"""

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
    prompt: list[ChatMessage] = []
    completion: list[ChatMessage] = []

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


class Group(Struct):
    """The scored rollouts of one example. Failed rollouts are not in it."""

    env: str
    example_id: int
    rollouts: list[Rollout]
    started: float = 0.0  # on the clock of `time/elapsed`
    finished: float = 0.0

    @property
    def flat(self) -> bool:
        return len({rollout.reward for rollout in self.rollouts}) <= 1


class Batch(Struct, tag=True):
    """What step N trains on. It turns version N - 1 into version N."""

    step: int
    groups: list[Group]


class Weights(Struct, frozen=True):
    """An adapter under `weights/`. vLLM keys its prefix cache by name, so a name never repeats."""

    name: str
    version: int


class Ready(Struct, tag=True):
    weights: Weights
    probe: Weights  # a random non-zero adapter, for the start-up proof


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

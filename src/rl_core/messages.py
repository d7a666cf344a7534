"""Defines rollouts, groups and batches, and the messages that the orchestrator and the trainer exchange.

orchestrator -> trainer:         ProbeSamples,             TrainBatch, ...                  Finish
trainer -> orchestrator:  Ready,               ProbeScores,            StepDone, Saved, ...        Saved, Finish

The first three messages are the weight-sync check. SFT has no such check, and begins with a Validation instead.
If the services take turns on a device, a DeviceFree comes before them all.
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


class EnvironmentSpan(Struct, array_like=True):
    """Marks the tokens of a prompt that are the body of a message which the environment wrote."""

    start: int
    end: int
    from_tool: bool  # otherwise the environment spoke as the user


class Turn(Struct, omit_defaults=True):
    """Holds one request to the inference server, and its reply."""

    prompt_ids: list[int]  # those of an image are negative: see images/tokens.py
    sampled_ids: list[int]
    logprobs: list[float]  # the sampler's, one for each sampled id
    finish_reason: Literal["stop", "length"]
    version: int  # that it began with. In a full fine-tune, newer weights may take over in the middle of a turn
    reward: float | None = None  # that the environment gave this turn alone
    advantages: list[float] = []  # one for each sampled id. It is empty if they all have the rollout's
    values: dict[str, list[float]] = {}  # from an algorithm's `annotate`. Each has one number for each sampled id
    environment_spans: list[EnvironmentSpan] = []  # that are new in this turn. Only if the algorithm trains on them

    def extends(self, earlier: "Turn") -> bool:
        """Tells whether its prompt begins with all the tokens of an earlier turn."""
        history = earlier.prompt_ids + earlier.sampled_ids
        return self.prompt_ids[: len(history)] == history


class Rollout(Struct):
    """Holds what the model did with one example, over one or more turns, and its reward."""

    turns: list[Turn]
    reward: float
    reward_parts: dict[str, float] = {}  # by reward function, before weighting
    truncated: bool = False
    advantage: float = 0.0  # if its turns have advantages of their own, this is their mean over the tokens
    parsed: bool = True  # whether the environment's parser found an answer
    prompt: list[ChatMessage] = []
    completion: list[ChatMessage] = []
    tools: list[dict[str, Any]] = []  # that its first turn was offered
    error: str = ""  # why it, or one of its reward functions, took the worst score
    extra: bool = False  # whether it was sampled only because its group's first round had found nothing
    feedback: str = ""  # what the environment has to say about it, beyond its reward
    by_teacher: bool = False  # whether the teacher wrote its replies. Their logprobs are then placeholders

    @property
    def has_advantage(self) -> bool:
        return self.advantage != 0 or any(any(turn.advantages) for turn in self.turns)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def rewritten(self) -> bool:
        """Tells whether some turn's prompt does not extend the turn before, so that it trains as several sequences."""
        return not all(later.extends(earlier) for earlier, later in pairwise(self.turns))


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
    info: dict[str, Any] = {}  # the example's, for an algorithm that has `annotate`. "answer" is the whole answer
    algorithm: int = 0  # which of the config's algorithms trains it
    always_teaches: bool = False  # whether that algorithm learns from it even if all its advantages are 0

    @property
    def has_signal(self) -> bool:
        return self.always_teaches or any(rollout.has_advantage for rollout in self.rollouts)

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
    advantages: list[float] = []
    values: dict[str, list[float]] = {}
    environment_spans: list[EnvironmentSpan] = []

    @classmethod
    def of(cls, turn: Turn, history: list[int]) -> Self:
        kept = common_prefix_length(history, turn.prompt_ids)
        if turn.environment_spans:  # a rewritten history may happen to agree with their first tokens
            kept = min(kept, turn.environment_spans[0].start)
        return cls(
            kept,
            turn.prompt_ids[kept:],
            turn.sampled_ids,
            turn.logprobs,
            turn.version,
            turn.advantages,
            turn.values,
            turn.environment_spans,
        )


class TrainRollout(Struct, array_like=True):
    """Holds what the trainer needs of a rollout. Its size grows with its tokens, however many turns it has."""

    turns: list[TrainTurn]
    reward: float
    advantage: float
    truncated: bool
    by_teacher: bool = False

    @classmethod
    def of(cls, rollout: Rollout) -> Self:
        turns = []
        history: list[int] = []
        for turn in rollout.turns:
            turns.append(TrainTurn.of(turn, history))
            history = turn.prompt_ids + turn.sampled_ids
        return cls(turns, rollout.reward, rollout.advantage, rollout.truncated, rollout.by_teacher)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)


class TrainGroup(Struct, array_like=True):
    """Holds what the trainer needs of a group."""

    rollouts: list[TrainRollout]
    algorithm: int
    has_signal: bool

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls([TrainRollout.of(rollout) for rollout in group.rollouts], group.algorithm, group.has_signal)


class TrainBatch(Struct, tag=True):
    """Asks the trainer for one step."""

    step: int
    groups: list[TrainGroup]
    checkpoint: bool = False
    validate: bool = False

    @classmethod
    def of(cls, batch: Batch) -> Self:
        return cls(batch.step, [TrainGroup.of(group) for group in batch.groups], batch.checkpoint, batch.validate)

    @property
    def rollouts(self) -> list[TrainRollout]:
        """Lists the rollouts of all groups. The trainer refers to a rollout by its index in this list."""
        return [rollout for group in self.groups for rollout in group.rollouts]


# The other messages.


class Validation(Struct, tag=True):
    """Gives the trainer SFT's held-out examples."""

    examples: list[TrainRollout]

    @classmethod
    def of(cls, groups: list[Group]) -> Self:
        return cls([TrainRollout.of(rollout) for group in groups for rollout in group.rollouts])


class LoadedLoss(Struct, frozen=True):
    """Tells the orchestrator what a loss declares, so that it need not load one that may import torch."""

    advantage: str = "grpo"
    source: str = ""  # the text of its file, if it declares more for the orchestrator than an advantage's name


class DeviceFree(Struct, tag=True):
    """Tells the trainer that inference is asleep, so that it may load the model."""


class Ready(Struct, tag=True):
    """Says that the trainer has published its first version."""

    weights: Weights
    probe: Weights  # the same weights with a random change, for the weight-sync check
    losses: tuple[LoadedLoss, ...] = (LoadedLoss(),)  # one for each of the config's algorithms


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

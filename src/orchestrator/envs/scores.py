"""Turns what happened to a group's rollouts into their rewards. What the model did never escapes its score.

A reward function that failed takes its worst value, and the others still count. A rollout that failed outside its
reward functions takes the lowest reward. Only a rollout that an outage has taken is left out.
In training, `rl_core/algorithm/advantage.py` also makes sure that a failed rollout never ranks above another.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrator.worker.protocol import Failure, Json, Outcome, Reply, RewardPart, ScoredRollout, TurnRequest
from rl_core.messages import EnvironmentSpan, Group, Rollout, Turn
from rl_core.secrets import redact, redact_variables

Exchanges = list[tuple[TurnRequest, Reply]]  # a rollout's turns so far
Range = tuple[float, float]  # the lowest and the highest

UNIT_RANGE = (0.0, 1.0)  # of a reward function's values, until it returns others
MAX_ANSWER_LENGTH = 1000  # that is recorded: an answer may be a whole test suite
TOLERANCE = 1e-9  # for rounding errors at the ends of a range
BLAME_PRECEDENCE = ("credentials", "outage", "model")


@dataclass
class GroupOutcome:
    """Holds one group as its worker has left it, before the failures in it are given their rewards."""

    env: str
    example_id: int
    answer: str
    outcomes: list[Outcome]
    histories: list[Exchanges]  # one for each outcome
    info: Json = field(default_factory=dict)

    @property
    def failures(self) -> list[Failure]:
        """Returns one failure for each rollout that failed, without secrets."""
        failures = []
        for outcome in self.outcomes:
            failure = _deciding_failure(outcome)
            if failure:
                failures.append(replace(failure, error=redact(failure.error), details=redact(failure.details)))
        return failures

    @property
    def scored_rollouts(self) -> list[ScoredRollout]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, ScoredRollout)]


class RewardScale:
    """Learns the range of one environment's rewards and each function's worst value, and scores failures by them."""

    def __init__(self, reward_range: Sequence[float], is_stated: bool) -> None:
        low, high = reward_range
        self._environment_range = (low, high)
        self._is_stated = is_stated  # by the environment. Otherwise the range follows from the functions' weights
        self._function_ranges: dict[str, Range] = {}  # by name, of those that have gone beyond UNIT_RANGE
        # These are the extremes of the rewards that have been outside their example's range.
        self._lowest_outlier = math.inf
        self._highest_outlier = -math.inf
        self.is_certain = True  # that the top of a range is the full reward, which pass@k needs
        self.weights: dict[str, float] = {}  # of the reward functions that have been seen to have one, by name

    def score(self, groups: Sequence[GroupOutcome]) -> list[Group]:
        """Returns the groups with their rewards. It looks at all of them first, so that their order changes nothing."""
        for group in groups:
            self._widen_ranges(group)
        return [self._score_group(group) for group in groups]

    def _widen_ranges(self, group: GroupOutcome) -> None:
        nominal_range = self._nominal_range(group)
        for rollout in group.scored_rollouts:
            for part in rollout.parts:
                self.weights[part.name] = part.weight
                if part.value is not None and not _is_within(part.value, UNIT_RANGE):
                    low, high = self._function_ranges.get(part.name, UNIT_RANGE)
                    self._function_ranges[part.name] = (min(low, part.value), max(high, part.value))
                    if not self._is_stated:
                        self.is_certain = False
            if not _deciding_failure(rollout) and not _is_within(rollout.reward, nominal_range):
                self._lowest_outlier = min(self._lowest_outlier, rollout.reward)
                self._highest_outlier = max(self._highest_outlier, rollout.reward)
                self.is_certain = False

    def _nominal_range(self, group: GroupOutcome) -> Range:
        """Returns the stated range, or else the one that follows from the functions that apply to this example."""
        if self._is_stated:
            return self._environment_range
        weights = _applicable_weights(group.scored_rollouts)
        if not weights:
            return self._environment_range
        low = math.fsum(min(weight, 0) for weight in weights)
        high = math.fsum(max(weight, 0) for weight in weights)
        return low, high

    def _score_group(self, group: GroupOutcome) -> Group:
        nominal_low, nominal_high = self._nominal_range(group)
        lowest_reward = min(nominal_low, self._lowest_outlier)
        highest_reward = max(nominal_high, self._highest_outlier)
        rollouts = []
        for outcome, history in zip(group.outcomes, group.histories, strict=True):
            failure = _deciding_failure(outcome)
            if failure and failure.blame != "model":
                continue
            if isinstance(outcome, ScoredRollout):
                rollout = self._finished_rollout(outcome, history, lowest_reward)
            else:
                rollout = _unfinished_rollout(history, lowest_reward)
            if failure:
                rollout.error = redact(failure.error)
            if history:
                first_request, _ = history[0]
                rollout.tools = redact(first_request.tools)
            rollouts.append(rollout)
        return Group(
            group.env,
            group.example_id,
            rollouts,
            answer=redact(group.answer)[:MAX_ANSWER_LENGTH],
            missing=len(group.outcomes) - len(rollouts),
            reward_range=(lowest_reward, highest_reward),
            info=redact_variables(group.info | {"answer": group.answer}),
        )

    def _finished_rollout(self, outcome: ScoredRollout, history: Exchanges, lowest_reward: float) -> Rollout:
        """Returns a rollout that was scored, in which each function that failed takes its worst value."""
        reward = outcome.reward
        values = dict(outcome.metrics)
        failed_parts = [part for part in outcome.parts if part.failure]
        if failed_parts:
            values |= {part.name: self._worst_value(part) for part in failed_parts}
            if any(part.value is not None for part in outcome.parts):
                reward += sum(part.weight * self._worst_value(part) for part in failed_parts)
                reward = max(reward, lowest_reward)
            else:  # no function has given it a value
                reward = lowest_reward
        replies = {reply.call: reply for _, reply in history}
        turns = [_to_turn(replies[call]) for call in outcome.calls]
        if not failed_parts:  # or else a failed rollout could keep what its turns had earned
            for turn, turn_reward in zip(turns, outcome.turn_rewards, strict=False):
                turn.reward = turn_reward
        return Rollout(
            turns=turns,
            reward=reward,
            reward_parts=values,
            truncated=outcome.truncated,
            parsed=outcome.parsed,
            prompt=redact(outcome.prompt),
            completion=redact(outcome.completion),
            feedback=redact(outcome.feedback),
        )

    def _worst_value(self, part: RewardPart) -> float:
        low, high = self._function_ranges.get(part.name, UNIT_RANGE)
        return low if part.weight > 0 else high


def _is_within(value: float, bounds: Range) -> bool:
    low, high = bounds
    return low - TOLERANCE <= value <= high + TOLERANCE


def _applicable_weights(rollouts: list[ScoredRollout]) -> list[float]:
    """Returns the weights of the functions that apply to an example: all but those that returned None throughout."""
    applicable: set[str] = set()
    for rollout in rollouts:
        applicable.update(part.name for part in rollout.parts if part.value is not None or part.failure)
    # The rollouts may have met different functions. The one that has met the most stands for the example.
    most_weights: list[float] = []
    for rollout in rollouts:
        weights = [part.weight for part in rollout.parts if part.name in applicable]
        if len(weights) > len(most_weights):
            most_weights = weights
    return most_weights


def _deciding_failure(outcome: Outcome) -> Failure | None:
    """Returns a rollout's failure. If it has several, this is the one that decides what becomes of it."""
    if isinstance(outcome, Failure):
        return outcome
    failures = [part.failure for part in outcome.parts if part.failure]
    return min(failures, key=lambda failure: BLAME_PRECEDENCE.index(failure.blame), default=None)


def _unfinished_rollout(history: Exchanges, lowest_reward: float) -> Rollout:
    """Returns a rollout that its environment did not score, made from the turns that the model had taken."""
    if not history:
        return Rollout([], lowest_reward)
    first_request, _ = history[0]
    last_request, last_reply = history[-1]
    prompt = first_request.messages
    completion = [*last_request.messages[len(prompt) :], last_reply.message]
    return Rollout(
        turns=[_to_turn(reply) for _, reply in history],
        reward=lowest_reward,
        truncated=any(reply.finish_reason == "length" for _, reply in history),
        prompt=redact(prompt),
        completion=redact(completion),
    )


def _to_turn(reply: Reply) -> Turn:
    turn = Turn(reply.prompt_ids, reply.sampled_ids, reply.logprobs, reply.finish_reason, reply.version)
    turn.environment_spans = [EnvironmentSpan(*span) for span in reply.environment_spans]
    return turn

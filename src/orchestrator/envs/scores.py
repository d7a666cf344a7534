"""Turns what happened to a group's rollouts into their rewards. What the model did never escapes its score.

A reward function that failed takes its worst value, and the others still count. A rollout that failed outside its
reward functions takes the lowest reward. Only a rollout that an outage has taken is left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.worker.protocol import Failure, Outcome, Part, Reply, Scored, TurnRequest
from rl_core.messages import Group, Rollout, Turn
from rl_core.secrets import redact

Exchanges = list[tuple[TurnRequest, Reply]]  # a rollout's turns so far
Range = tuple[float, float]  # the lowest and the highest
ANSWER_LENGTH = 1000  # that is recorded: an answer may be a whole test suite
SLACK = 1e-9


@dataclass
class GroupOutcome:
    """One group, as its worker has left it."""

    env: str
    example_id: int
    answer: str
    outcomes: list[Outcome]
    histories: list[Exchanges]  # one for each outcome

    @property
    def failures(self) -> list[Failure]:
        """One for each rollout that failed, without secrets."""
        found = filter(None, map(_failure_of, self.outcomes))
        return [Failure(redact(each.error), redact(each.details), each.blame, each.in_reward) for each in found]


class RewardScale:
    """What is known of one environment's rewards: their range, and each function's worst value."""

    def __init__(self, reward_range: Sequence[float], is_stated: bool) -> None:
        self._default, self._is_stated = (reward_range[0], reward_range[1]), is_stated
        self._values: dict[str, Range] = {}  # by function: 0 to 1, or as far beyond that as it has gone
        self._lowest_stray, self._highest_stray = math.inf, -math.inf  # of the rewards outside their range
        self.is_certain = True  # that the top of a range is the full reward, which pass@k needs

    def score(self, groups: Sequence[GroupOutcome]) -> list[Group]:
        """It looks at all the groups first, so that their order does not change a failure's score."""
        for played in groups:
            self._observe(played)
        return [self._score(played) for played in groups]

    def _observe(self, played: GroupOutcome) -> None:
        low, high = self._nominal_range(played)
        for outcome in played.outcomes:
            if not isinstance(outcome, Scored):
                continue
            for part in outcome.parts:
                if part.value is not None and not -SLACK <= part.value <= 1 + SLACK:
                    least, most = self._values.get(part.name, (0, 1))
                    self._values[part.name] = min(least, part.value), max(most, part.value)
                    self.is_certain &= self._is_stated
            if not _failure_of(outcome) and not low - SLACK <= outcome.reward <= high + SLACK:
                self._lowest_stray = min(self._lowest_stray, outcome.reward)
                self._highest_stray = max(self._highest_stray, outcome.reward)
                self.is_certain = False

    def _nominal_range(self, played: GroupOutcome) -> Range:
        """The stated range, or else that of the signed weights of the functions that apply to this example."""
        if self._is_stated:
            return self._default
        scored = [outcome.parts for outcome in played.outcomes if isinstance(outcome, Scored)]
        applying = {part.name for parts in scored for part in parts if part.value is not None or part.failure}
        weights = max(
            ([part.weight for part in parts if part.name in applying] for parts in scored), key=len, default=[]
        )
        if not weights:
            return self._default
        return math.fsum(min(weight, 0) for weight in weights), math.fsum(max(weight, 0) for weight in weights)

    def _score(self, played: GroupOutcome) -> Group:
        low, high = self._nominal_range(played)
        low, high = min(low, self._lowest_stray), max(high, self._highest_stray)
        rollouts = []
        for outcome, history in zip(played.outcomes, played.histories, strict=True):
            failure = _failure_of(outcome)
            if failure and failure.blame != "model":
                continue
            rollout = self._scored(outcome, history, low) if isinstance(outcome, Scored) else _unscored(history, low)
            rollout.error = redact(failure.error) if failure else ""
            rollout.tools = redact(history[0][0].tools) if history else []
            rollouts.append(rollout)
        return Group(
            played.env,
            played.example_id,
            rollouts,
            answer=redact(played.answer)[:ANSWER_LENGTH],
            missing=len(played.outcomes) - len(rollouts),
            reward_range=(low, high),
        )

    def _scored(self, outcome: Scored, history: Exchanges, low: float) -> Rollout:
        reward, values = outcome.reward, dict(outcome.metrics)
        if failed := [part for part in outcome.parts if part.failure]:
            reward += sum(part.weight * self._worst_value(part) for part in failed)
            values |= {part.name: self._worst_value(part) for part in failed}
            others_count = any(part.value is not None for part in outcome.parts)
            reward = max(reward, low) if others_count else low
        answers = {answer.call: answer for _, answer in history}
        return Rollout(
            turns=[_turn(answers[call]) for call in outcome.calls],
            reward=reward,
            reward_parts=values,
            truncated=outcome.truncated,
            parsed=outcome.parsed,
            prompt=redact(outcome.prompt),
            completion=redact(outcome.completion),
        )

    def _worst_value(self, part: Part) -> float:
        least, most = self._values.get(part.name, (0.0, 1.0))
        return least if part.weight > 0 else most


def _failure_of(outcome: Outcome) -> Failure | None:
    """Of several, the one that decides what becomes of the rollout."""
    if isinstance(outcome, Failure):
        return outcome
    failures = [part.failure for part in outcome.parts if part.failure]
    return min(failures, key=lambda each: ("credentials", "outage", "model").index(each.blame), default=None)


def _unscored(history: Exchanges, low: float) -> Rollout:
    """A rollout that its environment did not finish, from the turns that the model had taken."""
    if not history:
        return Rollout([], low)
    prompt, (last_ask, last_answer) = history[0][0].messages, history[-1]
    return Rollout(
        turns=[_turn(answer) for _, answer in history],
        reward=low,
        truncated=any(answer.finish_reason == "length" for _, answer in history),
        prompt=redact(prompt),
        completion=redact([*last_ask.messages[len(prompt) :], last_answer.message]),
    )


def _turn(answer: Reply) -> Turn:
    return Turn(answer.prompt_ids, answer.sampled_ids, answer.logprobs, answer.finish_reason, answer.version)

"""The health monitor follows a run step by step, says each finding once, and stops a run that has no signal."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from orchestrator.metrics.batch_metrics import groups_by_env
from orchestrator.metrics.health import symptoms
from orchestrator.metrics.health.collapse import Collapse, find_collapse, has_recovered
from orchestrator.metrics.health.env_history import RECENT_GROUPS, EnvHistory
from orchestrator.metrics.health.lost_answers import lost_answers
from orchestrator.metrics.health.no_signal import explain_no_signal
from orchestrator.metrics.verdict import TOO_EASY_ABOVE, normalised_reward
from orchestrator.worker.protocol import Failure
from rl_core.events import Reporter
from rl_core.messages import Batch, Group, Metrics

FLAT_GROUPS_TO_WARN = 128  # in a row. If a tenth of the groups vary, chance gives so many once in a million tries
# By default a run stops when both of these are reached. A small batch is often flat by chance, so it gets more steps.
# A large one can learn from a signal so rare that 400 groups show none.
FLAT_GROUPS_TO_STOP = 400
FLAT_STEPS_TO_STOP = 25
SOLVED_ABOVE = 0.97  # of the reward's range


class FlatBatch(NamedTuple):
    groups: list[Group]
    failures: dict[str, list[Failure]]  # by environment


def flat_step_limit(max_flat_steps: int | None, groups_per_batch: int) -> int:
    """Returns after how many flat steps in a row the run stops. 0 means never."""
    if max_flat_steps is not None:
        return max_flat_steps
    return max(FLAT_STEPS_TO_STOP, math.ceil(FLAT_GROUPS_TO_STOP / groups_per_batch))


class HealthMonitor:
    """Reports trouble and success, and tells the loop when `max_flat_steps` batches in a row had no signal."""

    def __init__(
        self,
        max_flat_steps: int,
        histories: Sequence[EnvHistory],
        reporter: Reporter,
        without_reward: Collection[str] = (),
    ) -> None:
        """`without_reward` names the environments whose algorithm needs none. Theirs may be level, or a teacher's."""
        self._without_reward = without_reward
        self.max_flat_steps = max_flat_steps
        self._histories = {history.label: history for history in histories}
        self._reporter = reporter
        self._said: set[str] = set()  # topics
        self._untrained: dict[int, list[Group]] = {}  # the groups of the batches that the trainer has, by step
        self._collapses: dict[str, Collapse] = {}  # by environment, until it recovers
        self._learning_rate = 0.0  # of the last update before any collapse
        self._fresh_mismatches: list[symptoms.Mismatch] = []
        self._stale_mismatches: list[symptoms.Mismatch] = []
        # These three describe the batches since the last that had signal.
        self._flat_steps = 0
        self._flat_groups = 0
        self._flat_batches: deque[FlatBatch] = deque()  # the latest of them, for the diagnosis

    @property
    def has_no_signal(self) -> bool:
        return self.max_flat_steps > 0 and self._flat_steps >= self.max_flat_steps

    @property
    def is_solved(self) -> bool:
        """Tells whether the batches without signal had high rewards in every environment."""
        return self._has_high_flat_rewards() and self._knows_full_reward()

    def recall_step(self, row: Metrics) -> None:
        """Takes in the trainer's figures for a step from before a resume, without warning of them."""
        self._note_update(row)

    def note_batch(self, batch: Batch, replaced: list[Group], failures: dict[str, list[Failure]]) -> None:
        """Takes in a batch that is about to be sent, with the flat groups that were sampled but left out of it."""
        self._untrained[batch.step] = sorted(batch.groups + replaced, key=lambda group: group.number)
        if any(map(_has_signal, batch.groups)):
            self._flat_steps = 0
            self._flat_groups = 0
            self._flat_batches.clear()
            return
        self._flat_steps += 1
        self._flat_groups += len(batch.groups)
        self._flat_batches.append(FlatBatch(batch.groups, failures))
        while sum(len(flat.groups) for flat in list(self._flat_batches)[1:]) >= FLAT_GROUPS_TO_WARN:
            self._flat_batches.popleft()

    def note_step(self, row: Metrics) -> None:
        """Takes in the row of a step that the trainer has finished, and reports whatever is new."""
        step = int(row["step"] or 0)
        self._note_update(row)
        rate = self._learning_rate
        for env, groups in groups_by_env(self._untrained.pop(step)).items():
            history = self._histories[env]
            history.add_step(row, [group.first_round for group in groups])
            self._check_collapse(step, history)
            self._warn_once(step, f"truncation {env}", symptoms.rising_truncation(history, rate))
            is_explained = env in self._collapses or self._flat_lasts() or env in self._without_reward
            if not is_explained:
                self._warn_once(step, f"plateau {env}", symptoms.plateau(history, rate))
        self._warn_once(step, "fresh mismatch", symptoms.fresh_mismatch(self._fresh_mismatches, rate))
        self._warn_once(step, "stale mismatch", symptoms.stale_mismatch(self._stale_mismatches, rate))
        self._check_flat(step)
        is_mastered = self._knows_full_reward() and all(map(_is_mastered, self._histories.values()))
        if is_mastered and not self._without_reward:
            self.say_solved(step)

    def say_solved(self, step: int) -> None:
        if self._is_new("solved"):
            self._reporter.stage(f"solved by step {step}: rewards are so high that more steps will teach little", step)

    def say_lasting_trouble(self, step: int) -> None:
        """Names at the run's end each collapse that it has not recovered from, and any answer that it has lost."""
        for env, history in self._histories.items():
            if env in self._collapses:
                text = f'the run ends with the model collapsed on "{env}". {self._collapses[env].description}'
            else:
                text = lost_answers(history)
            if text:
                self._reporter.write("warning", text, step=step)

    def diagnosis(self) -> str:
        """Says for each environment why its latest batches had no signal."""
        return f"stopped after {self._flat_steps} steps in a row without signal (max_flat_steps).\n{self._explain()}"

    def _note_update(self, row: Metrics) -> None:
        is_update = bool(row.get("grad_norm")) and not self._collapses
        if is_update or not self._learning_rate:
            self._learning_rate = row.get("learning_rate") or 0.0
        mismatch = row.get("mismatch_kl")
        if mismatch is not None:
            mismatches = self._stale_mismatches if row["staleness/max"] else self._fresh_mismatches
            mismatches.append(symptoms.Mismatch(mismatch, row["rollouts/scored"] or 0))

    def _check_collapse(self, step: int, history: EnvHistory) -> None:
        env = history.label
        if env in self._collapses:
            if has_recovered(history, self._collapses[env]):
                del self._collapses[env]
                self._reporter.stage(f'by step {step}, the model has recovered from its collapse on "{env}"', step)
            return
        collapse = find_collapse(history)
        if collapse:
            self._collapses[env] = collapse
            text = (
                f'step {step}: the model has collapsed on "{env}". {collapse.description} Training did this, not the '
                f"task. Unless it recovers, train again with {symptoms.suggest_learning_rate(self._learning_rate)}."
            )
            self._reporter.write("warning", text, step=step)

    def _check_flat(self, step: int) -> None:
        is_explained = self.has_no_signal or self._collapses  # by the stop, or by the warning of the collapse
        if not self._flat_lasts() or is_explained or self._has_high_flat_rewards():
            return
        if self._is_new("flat"):
            text = (
                f"step {step}: the last {self._flat_groups} groups were all flat (the rollouts of each got one "
                f"reward), so they taught nothing.\n{self._explain()}"
            )
            self._reporter.write("warning", text, step=step)

    def _explain(self) -> str:
        explanations = []
        by_env = self._flat_groups_by_env()
        for env, history in self._histories.items():
            if env in by_env:
                failures = [failure for batch in self._flat_batches for failure in batch.failures.get(env, [])]
                collapse = self._collapses.get(env)
                explanations.append(explain_no_signal(history, by_env[env], failures, collapse, self._learning_rate))
        return "\n".join(explanations)

    def _warn_once(self, step: int, topic: str, text: str) -> None:
        if text and self._is_new(topic):
            self._reporter.write("caveat", f"step {step}: {text}", step=step)

    def _is_new(self, topic: str) -> bool:
        """Returns True the first time that it is asked about a topic."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def _flat_lasts(self) -> bool:
        return self._flat_groups >= FLAT_GROUPS_TO_WARN

    def _flat_groups_by_env(self) -> dict[str, list[Group]]:
        return groups_by_env(group for batch in self._flat_batches for group in batch.groups)

    def _has_high_flat_rewards(self) -> bool:
        by_env = self._flat_groups_by_env()
        return bool(by_env) and all(normalised_reward(groups) > TOO_EASY_ABOVE for groups in by_env.values())

    def _knows_full_reward(self) -> bool:
        """High rewards mean "solved" only where the top of the range is known to be the full reward."""
        return all(history.facts.scale.is_certain for history in self._histories.values())


def _has_signal(group: Group) -> bool:
    """A flat group may teach too: through a teacher, or an advantage such as the length penalty."""
    return not group.flat or group.has_signal


def _is_mastered(history: EnvHistory) -> bool:
    rewards = [answers.reward for answers in history.recent_answers]
    return len(rewards) == RECENT_GROUPS and sum(rewards) > SOLVED_ABOVE * RECENT_GROUPS

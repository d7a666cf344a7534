"""With `learning_rate = "auto"`, a measured step makes its update, measures it, and resizes it as `rule.py` says.

An optimizer's update is proportional to the rate, and its state does not depend on the rate. So with one update a
step, the resized update is just what the new rate would have given. Only the resized one is published.
"""

import math

from torch import Tensor

from rl_core.config import Config
from rl_core.messages import Metrics, TrainBatch
from trainer.distributed import local_shard
from trainer.learning_rate import rule
from trainer.learning_rate.divergence import DivergenceMeter, groups_with_signal
from trainer.learning_rate.stated import schedule_factor
from trainer.model.policy import Policy
from trainer.oom import OomBackoff
from trainer.optimizers.updater import Updater

MAX_MEASUREMENTS = 4  # of one update
# Rounding to bfloat16 alone gives a divergence of about 0.001 a token, and a long rollout's target is below that.
# Then we measure an update that is magnified to move each token by this much, and scale the result back.
MEASURABLE_DIVERGENCE = 0.01


def copy_weights(policy: Policy) -> list[Tensor]:
    """Copies this rank's shards of the adapter to the CPU, where they take no memory from the passes."""
    return [local_shard(parameter).to("cpu", copy=True) for parameter in policy.trained().values()]


class ResizableUpdate:
    """Holds the weights from before and after an update, so that it can be made larger or smaller."""

    def __init__(self, policy: Policy, before: list[Tensor]) -> None:
        self._parameters = list(policy.trained().values())
        self._before = before
        self._after = copy_weights(policy)

    def resize(self, size: float) -> None:
        """Makes the update `size` times what it was at first."""
        for parameter, before, after in zip(self._parameters, self._before, self._after, strict=True):
            local_shard(parameter).copy_(before.lerp(after, size))


class AutoRate:
    """Sets the learning rate from the divergence of the updates."""

    def __init__(
        self, policy: Policy, optimizer: Updater, backoff: OomBackoff, config: Config, resumed_peak: float | None
    ) -> None:
        self._policy = policy
        self._optimizer = optimizer
        self._backoff = backoff
        self._config = config
        self._factor = 1.0  # of the warm-up and decay that the config states
        self._updates_before = 0
        self._weights_before: list[Tensor] = []  # of a step that is measured
        self.peak = resumed_peak or rule.FIRST_RATE

    def begin_step(self, step: int) -> float:
        settings = self._config.optimizer
        self._factor = schedule_factor(step, self._config.max_steps, settings)
        self._updates_before = self._optimizer.update_count
        is_measured = rule.is_measured(step, steps_with_update=self._updates_before // settings.updates_per_step)
        self._weights_before = copy_weights(self._policy) if is_measured else []
        return self.peak * self._factor

    def end_step(self, batch: TrainBatch) -> Metrics:
        divergence = None
        if self._weights_before and self._optimizer.update_count > self._updates_before:
            update = ResizableUpdate(self._policy, self._weights_before)
            divergence = self._fit_rate(update, batch) * self._factor**2
        return {"learning_rate": self.peak * self._factor, "peak_learning_rate": self.peak, "update_kl": divergence}

    def _fit_rate(self, update: ResizableUpdate, batch: TrainBatch) -> float:
        """Sets the new peak rate, and resizes the update to it. Returns the divergence of an update at that peak."""
        applied_rate = self.peak * self._factor
        target = rule.target_divergence(batch.step)
        may_rise = rule.has_enough_signal(len(groups_with_signal(batch)), len(batch.groups))

        update.resize(0)
        meter = DivergenceMeter(self._policy, self._backoff, batch, self._config.sampling)
        magnification = math.sqrt(max(1, MEASURABLE_DIVERGENCE * meter.mean_length / target))

        for _ in range(MAX_MEASUREMENTS):
            measured_rate = self.peak
            update.resize(magnification * measured_rate / applied_rate)
            divergence = meter.measure() / magnification**2
            self.peak = rule.next_rate(measured_rate, divergence, target, may_rise)
            if divergence <= rule.MAX_OVERSHOOT * target:
                break
            may_rise = False  # far above the target the square law understates, so we measure again

        update.resize(self.peak * self._factor / applied_rate)
        return divergence * (self.peak / measured_rate) ** 2

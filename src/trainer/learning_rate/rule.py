"""This is the rule by which the learning rate sets itself. It has no tensors and no state.

It keeps each update's divergence near a target. The divergence is the KL between the policy before the update and
after it, in nats a rollout. That says how much the replies change, whatever the model's size or the adapter's rank.
For small updates it grows with the square of the rate, so one measurement tells which rate would meet the target.
"""

import math

FIRST_RATE = 1e-4
MIN_RATE = 1e-7
MAX_RATE = 1e-3

FIRST_TARGET = 0.5  # in nats a rollout
TARGET_HALVES_AT_STEP = 25
MAX_OVERSHOOT = 4  # a measured update never keeps more than this many times the target
MAX_RISE = 1.5  # in one step. That is the warm-up

WARMUP_STEPS = 12  # each is measured. Steps without an update do not count
MEASURE_INTERVAL = 4  # in steps, after the warm-up

# A batch has little signal if fewer of its groups than either of these have an advantage that is not 0.
MIN_GROUPS_WITH_SIGNAL = 2
MIN_SHARE_WITH_SIGNAL = 0.25


def is_measured(step: int, steps_with_update: int) -> bool:
    """A measurement costs two forward passes, and after the warm-up the right rate changes slowly."""
    return steps_with_update < WARMUP_STEPS or step % MEASURE_INTERVAL == 0


def target_divergence(step: int) -> float:
    """The target falls as 1 / step. So the rate falls as 1 / sqrt(step), and the gradient's noise averages out."""
    return FIRST_TARGET / (1 + step / TARGET_HALVES_AT_STEP)


def has_enough_signal(groups_with_signal: int, groups: int) -> bool:
    return groups_with_signal >= max(MIN_GROUPS_WITH_SIGNAL, MIN_SHARE_WITH_SIGNAL * groups)


def next_rate(rate: float, divergence: float, target: float, enough_signal: bool) -> float:
    """Returns the rate that an update should have had, if at `rate` it moved the policy by `divergence`."""
    if divergence == 0:  # the update has changed no logprob, which says nothing about the rate
        return rate
    exact_factor = math.sqrt(target / divergence)  # this would meet the target exactly
    safe_factor = exact_factor * math.sqrt(MAX_OVERSHOOT)

    # One batch's divergence is noisy, so the rate goes half of the way, on a logarithmic scale.
    # With little signal, a small update means that there was little to learn, and not that the rate is too low.
    factor = min(math.sqrt(exact_factor), MAX_RISE) if enough_signal else 1.0
    lowest = min(rate, MIN_RATE)
    return max(min(rate * factor, rate * safe_factor, MAX_RATE), lowest)

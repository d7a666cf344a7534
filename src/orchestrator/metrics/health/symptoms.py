"""These checks find the slower kinds of trouble: a reward that never rises, more truncation, and a growing mismatch.

Each returns its warning, or an empty text if it has none.
"""

from statistics import median
from typing import NamedTuple

from orchestrator.metrics.health.env_history import EnvHistory
from orchestrator.metrics.health.series import pooled, standard_error
from orchestrator.metrics.replies import find_rambling, quote_rollout
from orchestrator.metrics.verdict import TOO_EASY_ABOVE

PLATEAU_STEPS = 50  # it is tested once in this many steps, since each test may err
PLATEAU_GROUPS = 128  # in each third. Fewer may all fail by chance, in a hard task that is being learned
WORTHWHILE_GAIN = 0.05  # of the reward's range
PLATEAU_STANDARD_ERRORS = 2.5

TRUNCATION_WINDOWS = (32, 128)  # groups
TRUNCATION_RISE = 0.2
TRUNCATION_STANDARD_ERRORS = 4

# A window of mismatch_kl has at least this many steps, and this many rollouts.
MISMATCH_STEPS = 5
MISMATCH_ROLLOUTS = 256
MISMATCH_RISE_FACTOR = 5
HARMLESS_MISMATCH = 1e-3
HARMLESS_MISMATCH_WHEN_STALE = 0.5  # a small model that learns fast reaches 0.2

LEARNING_RATE_FACTOR = 3


class Mismatch(NamedTuple):
    """One step's mismatch_kl."""

    value: float
    rollouts: float


def suggest_learning_rate(current: float, factor: float = 1 / LEARNING_RATE_FACTOR) -> str:
    """Names a rate to try, since the user may have set none. It completes a sentence that begins with "Try"."""
    if not current:
        return "a learning_rate above 0"
    return f"learning_rate = {_short(current * factor, 0)} (it was {_short(current, 1)})"


def plateau(history: EnvHistory, learning_rate: float) -> str:
    """Warns if the last third of the run shows that it has gained nothing. Levelling off after a rise is healthy."""
    steps = history.rewards.steps
    if not steps or len(steps) % PLATEAU_STEPS:
        return ""
    third = len(steps) // 3
    first = pooled(steps[:third])
    last = pooled(steps[-third:])
    if last.groups < PLATEAU_GROUPS or history.normalised(last.mean) > TOO_EASY_ABOVE:
        return ""
    # A run that learned quickly has its whole rise within the first third, so the very start is compared too.
    start = history.rewards.first(len(history.start))
    if last.mean - start.mean > standard_error(start, last):
        return ""
    error = standard_error(first, last)
    gain = last.mean - first.mean
    if gain > error or gain + PLATEAU_STANDARD_ERRORS * error > WORTHWHILE_GAIN * history.reward_width:
        return ""
    return (
        f'the reward of "{history.label}" is not rising: it was {first.mean:.2f} in the first third of the steps, and '
        f"{last.mean:.2f} in the last. If most groups are flat, try [buffer] filtering. "
        f"If not, try {suggest_learning_rate(learning_rate, LEARNING_RATE_FACTOR)}."
    )


def rising_truncation(history: EnvHistory, learning_rate: float) -> str:
    for groups in TRUNCATION_WINDOWS:
        first = history.truncated.first(groups)
        now = history.truncated.latest(groups)
        if now.mean - first.mean > max(TRUNCATION_RISE, TRUNCATION_STANDARD_ERRORS * standard_error(first, now)):
            rise = f'truncation in "{history.label}" has climbed from {first.mean:.0%} to {now.mean:.0%} of rollouts.'
            return f"{rise} {_cause_of_truncation(history, learning_rate)}"
    return ""


def _cause_of_truncation(history: EnvHistory, learning_rate: float) -> str:
    rambling = find_rambling(history.recent, history.facts.wants_bare_answer)
    if not rambling:
        return (
            "The replies have grown, and do not seem to ramble. Raise sampling.max_tokens, "
            "or check that the reward does not favour length."
        )
    return (
        f"The model rambles: most replies that were cut off {rambling.evidence}, so a higher sampling.max_tokens is "
        f"unlikely to help. Check that such replies score lower, or try {suggest_learning_rate(learning_rate)}.\n"
        f"  example: {quote_rollout(rambling.group, rambling.rollout)}"
    )


def stale_mismatch(mismatches: list[Mismatch], learning_rate: float) -> str:
    """Takes the steps that had stale samples, in which some mismatch is the mark of learning."""
    recent = _latest_window(mismatches)
    if not recent or median(recent) < HARMLESS_MISMATCH_WHEN_STALE:
        return ""
    return (
        f"the weights move far while a rollout waits: mismatch_kl has been about {median(recent):.1g} for "
        f"{len(recent)} steps. Try a lower max_staleness, or {suggest_learning_rate(learning_rate)}."
    )


def fresh_mismatch(mismatches: list[Mismatch], learning_rate: float) -> str:
    """Takes the steps that had no stale sample. The first of them show what rounding alone causes."""
    recent = _latest_window(mismatches)
    before = mismatches[: min(len(recent), len(mismatches) - len(recent))]
    if not before:
        return ""
    first = median(mismatch.value for mismatch in before)
    if min(recent) < max(MISMATCH_RISE_FACTOR * first, HARMLESS_MISMATCH):
        return ""
    return (
        f"sampler and trainer disagree: mismatch_kl has risen from {first:.1g} to {median(recent):.1g}, for "
        f"{len(recent)} steps. No sample was stale, so they compute different things. Likely causes are lora.dropout, "
        "a server that does not apply the adapter, or an adapter that has grown too large for bfloat16. "
        f"For that, try {suggest_learning_rate(learning_rate)}."
    )


def _latest_window(mismatches: list[Mismatch]) -> list[float]:
    """Returns the latest values. It is empty until there are enough."""
    values = []
    rollouts = 0.0
    for mismatch in reversed(mismatches):
        values.append(mismatch.value)
        rollouts += mismatch.rollouts
        if len(values) >= MISMATCH_STEPS and rollouts >= MISMATCH_ROLLOUTS:
            return values
    return []


def _short(rate: float, decimals: int) -> str:
    """Writes a rate as people do: 3e-4, and not 3.0e-04."""
    digits, _, exponent = f"{rate:.{decimals}e}".partition("e")
    return f"{digits.removesuffix('.0')}e{int(exponent)}"

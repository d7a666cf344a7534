"""Finds out whether a checkpoint from earlier in a run is really better than its last step."""

import math
from statistics import fmean
from typing import NamedTuple

from rl.launch.gains import PairedGain, eval_gain, validation_gain
from rl.statistics import bonferroni_factor
from rl_core.config import Config
from rl_core.run import history
from rl_core.run.folder import RunFolder


class BetterStep(NamedTuple):
    step: int  # its checkpoint exists
    figures: str  # its own, and the last step's


def find_better_step(folder: RunFolder, config: Config) -> BetterStep | None:
    """Returns the best checkpoint, if it beats the last step beyond noise. Pruning has spared that checkpoint."""
    best = history.best_step(folder, config)
    last = history.last_step(folder)
    if not best or best >= last:
        return None
    return _compare_losses(folder, best, last) if config.is_sft else _compare_evals(folder, best, last)


def _compare_evals(folder: RunFolder, best: int, last: int) -> BetterStep | None:
    """Compares the means over the environments, by which the best step was chosen."""
    records = history.evals(folder)
    at_best = {record.env: record for record in records if record.step == best}
    at_last = [record for record in records if record.step == last and record.env in at_best]
    gains = []
    for record in at_last:
        gain = eval_gain(folder, record, at_best[record.env])
        if not gain:
            return None
        gains.append(gain)
    candidates = len({record.step for record in records if 0 < record.step < last})
    if not gains or not _is_beyond_noise(gains, candidates):
        return None
    last_score = fmean(record.score or 0 for record in at_last)
    best_score = last_score + fmean(gain.mean for gain in gains)
    return BetterStep(best, f"eval reward {best_score:.3f} against {last_score:.3f}")


def _compare_losses(folder: RunFolder, best: int, last: int) -> BetterStep | None:
    losses = {row["step"]: row["val/loss"] for row in history.steps(folder) if row["val/loss"] is not None}
    gain = validation_gain(folder, last, best)
    if last not in losses or not gain or not _is_beyond_noise([gain], candidates=len(losses) - 1):
        return None
    return BetterStep(best, f"validation loss {losses[best]:.4f} against {losses[last]:.4f}")


def _is_beyond_noise(gains: list[PairedGain], candidates: int) -> bool:
    """The best of several steps is likely to have been lucky, so the margin widens with their number (Bonferroni)."""
    margin = math.hypot(*(gain.mean - gain.least for gain in gains)) / len(gains)
    return fmean(gain.mean for gain in gains) > bonferroni_factor(candidates) * margin

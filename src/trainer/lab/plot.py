"""Draws how hard losses push a token, against how far its probability has moved."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from trainer.losses.objective import Objective
from trainer.losses.trial import Trial

PROBABILITY = 0.25  # when it was sampled
RATIOS = [percent / 100 for percent in range(5, 301)]
# A ratio can come about in two ways. In the first, old_logprobs have moved away from the sampler's too.
OLD_LOGPROBS_MOVED_BY_CASE = {"the sampler lags": True, "in a step's later updates": False}


def gradient_by_ratio(trial: Trial, ratio: float, advantage: float, old_logprobs_moved: bool) -> float:
    """Returns the loss's gradient by the logprob of a token that is `ratio` times as likely as when it was sampled."""
    batch = trial.example(0)
    when_sampled = math.log(PROBABILITY) * batch.mask
    now = math.log(PROBABILITY * ratio) * batch.mask
    batch = replace(
        batch,
        logprobs=now,
        old_logprobs=now if old_logprobs_moved else when_sampled,
        sampler_logprobs=when_sampled,
        ref_logprobs=when_sampled,
        advantages=advantage * batch.mask,
    )
    return trial.apply(batch).gradient[0, 0].item()


def plot(objectives: dict[str, Objective], file: Path) -> None:
    """Draws up to two losses, in a panel for each case and each sign of the advantage."""
    trials = {name: Trial(objective) for name, objective in objectives.items()}
    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = product(OLD_LOGPROBS_MOVED_BY_CASE.items(), (1.0, -1.0))
    for axes, ((case, old_logprobs_moved), advantage) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        for (name, trial), line_style in zip(trials.items(), ("-", "--"), strict=False):
            gradients = [gradient_by_ratio(trial, ratio, advantage, old_logprobs_moved) for ratio in RATIOS]
            axes.plot(RATIOS, gradients, line_style, label=name.replace("$", r"\$"))
        axes.set_title(f"advantage {advantage:+g}, {case}", fontsize="medium")
    figure.supxlabel(f"ratio to the sampler's probability of {PROBABILITY}", fontsize="medium")
    figure.supylabel("gradient by the logprob", fontsize="medium")
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=130)

"""Draws how hard losses push a token, against how far its probability has moved."""

import math
from dataclasses import replace
from itertools import product
from pathlib import Path

from matplotlib.figure import Figure

from trainer.losses.check import apply, example
from trainer.losses.objective import Objective

PROBABILITY = 0.25  # when it was sampled
CASES = {"the sampler lags": True, "in a step's later updates": False}  # whether old_logprobs have moved too


def gradient_by_ratio(objective: Objective, ratio: float, advantage: float, lagging: bool) -> float:
    batch = example(0)
    then, now = (math.log(PROBABILITY * each) * batch.mask for each in (1, ratio))
    batch = replace(batch, sampler_logprobs=then, ref_logprobs=then, advantages=advantage * batch.mask)
    return apply(objective, replace(batch, logprobs=now, old_logprobs=now if lagging else then)).gradient[0, 0].item()


def plot(objectives: dict[str, Objective], file: Path) -> None:
    figure, ratios = Figure(figsize=(8, 6), layout="constrained"), [step / 100 for step in range(5, 301)]
    for axes, (case, advantage) in zip(figure.subplots(2, 2).flat, product(CASES, (1.0, -1.0)), strict=True):
        for (name, objective), style in zip(objectives.items(), ("-", "--"), strict=False):
            gradients = [gradient_by_ratio(objective, ratio, advantage, CASES[case]) for ratio in ratios]
            axes.plot(ratios, gradients, style, label=name.replace("$", r"\$"))
        axes.set_title(f"advantage {advantage:+g}, {case}", fontsize="medium")
    figure.supxlabel(f"ratio to the sampler's probability of {PROBABILITY}", fontsize="medium")
    figure.supylabel("gradient by the logprob", fontsize="medium")
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=130)

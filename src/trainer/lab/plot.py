"""Draws how hard losses push a token, against how far its probability has moved."""

from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure

from trainer.lab.check import apply, example
from trainer.objective import Objective

PROBABILITY = 0.25  # when it was sampled


def gradient_by_ratio(objective: Objective, ratios: list[float], advantage: float) -> list[float]:
    batch = example(0)
    then = torch.tensor(PROBABILITY).log() * batch.mask
    batch = replace(
        batch, old_logprobs=then, sampler_logprobs=then, ref_logprobs=then, advantages=advantage * batch.mask
    )
    moved = (replace(batch, logprobs=then + torch.tensor(ratio).log() * batch.mask) for ratio in ratios)
    return [apply(objective, each).gradient[0, 0].item() for each in moved]


def plot(objectives: dict[str, Objective], file: Path) -> None:
    figure, ratios = Figure(figsize=(8, 3.2), layout="constrained"), [step / 100 for step in range(5, 301)]
    for axes, advantage in zip(figure.subplots(1, 2), (1.0, -1.0), strict=True):
        for (name, objective), style in zip(objectives.items(), ("-", "--"), strict=False):
            axes.plot(ratios, gradient_by_ratio(objective, ratios, advantage), style, label=name.replace("$", r"\$"))
        axes.set(title=f"advantage {advantage:+g}", xlabel=f"ratio to a probability of {PROBABILITY}")
    figure.axes[0].set_ylabel("gradient by the logprob")
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=130)

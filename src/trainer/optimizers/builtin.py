"""These are the built-in optimizers. To change one, copy this file, and name yours as "file.py:function".

Each takes weights by their names and the [optimizer] table, and returns a torch optimizer or a list of them.
The trainer clips the gradient, and sets the learning rate before each update.
"""

import re
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from rl_core.config import Optimizer

EMBEDDINGS_AND_HEAD = re.compile(r"embed|lm_head|\bw[tp]e\b")


def adamw(weights: dict[str, Tensor], settings: Optimizer) -> torch.optim.Optimizer:
    beta1, beta2 = settings.betas
    return torch.optim.AdamW(weights.values(), betas=(beta1, beta2), weight_decay=settings.weight_decay, fused=True)


def sgd(
    weights: dict[str, Tensor], settings: Optimizer, momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
) -> torch.optim.Optimizer:
    return torch.optim.SGD(weights.values(), momentum=momentum, weight_decay=settings.weight_decay)


def muon(weights: dict[str, Tensor], settings: Optimizer) -> list[torch.optim.Optimizer]:
    """Muon orthogonalises each matrix's momentum (Jordan et al. 2024). All other weights get AdamW.

    The update is scaled to the size of AdamW's, so that one learning rate suits both (Liu et al. 2025).
    """
    matrices = {name: each for name, each in weights.items() if each.ndim == 2 and not EMBEDDINGS_AND_HEAD.search(name)}
    others = {name: each for name, each in weights.items() if name not in matrices}
    optimizers = [adamw(others, settings)] if others else []
    if matrices:
        momentum, _ = settings.betas
        optimizer = torch.optim.Muon(
            matrices.values(), momentum=momentum, weight_decay=settings.weight_decay, adjust_lr_fn="match_rms_adamw"
        )
        optimizers.append(optimizer)
    return optimizers

"""Runs the trainer's gradient in this process, on a policy that is set up as the service sets it up."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_core.config import Lora, Sampling
from rl_core.config.training import Loss
from rl_core.messages import Batch, TrainBatch
from rl_core.model.setup import ModelSetup
from trainer.gradient import accumulate_gradient
from trainer.losses.builtin import grpo
from trainer.losses.objective import Objective
from trainer.model.fast_paths import enable_fast_paths
from trainer.model.policy import Policy
from trainer.model.sharding import ShardingOptions
from trainer.tokens.batch import TokenBatch


def objective(function: Callable[..., Any] = grpo, max_tokens: int = 16, **settings: Any) -> Objective:
    return Objective(function, Loss(**settings), max_tokens)


GRPO = objective()


def start_policy(
    model_dir: Path,
    adapter: Path | None = None,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    recompute: int = 0,
    lora: Lora | None = None,
    shards: ShardingOptions | None = None,
    setup: ModelSetup | None = None,
    images: Path = Path(),
) -> Policy:
    """Returns a policy with its fast paths on. It fails if one of them had to be turned off."""
    lora = lora or Lora(r=4, alpha=8)  # as `models.random_adapter` writes it
    policy = Policy(str(model_dir), lora, dtype, torch.device(device), 0, shards, setup=setup, images=images)
    if adapter:
        policy.load(adapter)
    policy.recompute(recompute)
    warnings = enable_fast_paths(policy)
    assert warnings == [], warnings
    return policy


def gradient(
    policy: Policy, batch: Batch, budget: int, loss: Objective = GRPO, **sampling: Any
) -> tuple[dict[str, Tensor], TokenBatch]:
    """Returns the batch's gradient and its per-token values. `budget` is the most tokens of a micro-batch."""
    policy.zero_grad()
    train_batch = TrainBatch.of(batch)
    tokens = TokenBatch.of(train_batch)
    accumulate_gradient(policy, train_batch, tokens, [loss], Sampling(**sampling), budget)
    return gradient_of(policy), tokens


def gradient_of(policy: Policy) -> dict[str, Tensor]:
    """Returns the gradient that the policy holds, by the parameter's name, gathered from all ranks onto the CPU."""
    sharded: dict[str, Any] = {name: parameter.grad for name, parameter in policy.trained().items()}
    return {name: grad.full_tensor().cpu() for name, grad in sharded.items()}

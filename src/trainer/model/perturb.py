"""Adds reversible noise to the trained weights, for the start-up checks."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from trainer.distributed import local, shard_count
from trainer.model.policy import Policy


def first_scale(policy: Policy) -> float:
    """A scale for `perturbed` that moves the logprobs of a typical model a little."""
    return 0.02 if policy.whole else 0.005 * policy.lora_config.r**0.5 / policy.lora_config.lora_alpha


@contextmanager
def perturbed(policy: Policy, scale: float) -> Iterator[None]:
    """Adds the same noise each time to what trains, and restores the weights exactly."""
    weights = [weight for name, weight in policy.trained().items() if policy.whole or "lora_B" in name]
    saved = [local(weight).clone() for weight in weights]
    generator = torch.Generator(saved[0].device).manual_seed(dist.get_rank() % shard_count(weights[0]))
    draw = partial(torch.randn, generator=generator, device=saved[0].device)
    for shard in map(local, weights):
        if policy.whole:  # a factor for each column: a draw for each weight would take too long
            shard.mul_(1 + scale * draw(shard.shape[-1:]))
        else:
            shard.add_(draw(shard.shape), alpha=scale)
    try:
        yield
    finally:
        for weight, original in zip(weights, saved, strict=True):
            local(weight).copy_(original)  # FSDP may have moved the shard in its first pass


def random_ids(policy: Policy, count: int, seed: int) -> list[int]:
    vocabulary = range(policy.model.config.get_text_config().vocab_size // 2)  # special tokens come last
    return random.Random(seed).choices(vocabulary, k=count)

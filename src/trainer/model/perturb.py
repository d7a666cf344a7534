"""Adds reversible noise to the trained weights, for the start-up checks."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist

from trainer.distributed import local_shard, shard_count
from trainer.model.policy import Policy


@contextmanager
def perturbed(policy: Policy, scale: float) -> Iterator[None]:
    """Adds the same noise each time to what trains, and restores the weights exactly."""
    weights = [weight for name, weight in policy.trained().items() if policy.tuning.takes_noise(name)]
    originals = [local_shard(weight).clone() for weight in weights]

    device = originals[0].device
    shard_number = dist.get_rank() % shard_count(weights[0])  # the copies of a shard must get the same noise
    randn = partial(torch.randn, generator=torch.Generator(device).manual_seed(shard_number), device=device)
    for weight in weights:
        policy.tuning.add_noise(local_shard(weight), scale, randn)
    try:
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            local_shard(weight).copy_(original)  # FSDP may have moved the shard in its first pass


def random_ids(policy: Policy, count: int, seed: int) -> list[int]:
    ordinary_tokens = range(policy.model.config.get_text_config().vocab_size // 2)  # special tokens come last
    return random.Random(seed).choices(ordinary_tokens, k=count)

"""The trainer's half of the start-up proof that the server samples from the weights it is given."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.batching.packing import TokenSequence, to_sequences
from trainer.distributed import largest, local, shard_count
from trainer.model.policy import Policy

PROBE_EFFECT = 1.0  # how far the probe should move a logprob: well above bf16's noise, well short of chaos


class Probe:
    """A random change to what trains, large enough that a server which ignores any of it gives itself away."""

    @torch.no_grad()
    def __init__(self, policy: Policy) -> None:
        self._policy, self._scale = policy, first_scale(policy)
        sequences = [TokenSequence(random_ids(policy, 32, seed=0), list(range(1, 32)))]
        before = _score(policy, sequences)
        for _ in range(4):
            with self.applied():
                effect = largest((_score(policy, sequences) - before).abs().mean().item())
            self._scale *= min(PROBE_EFFECT / max(effect, 1e-9), 8)
            if effect > PROBE_EFFECT / 4:
                break

    def applied(self) -> AbstractContextManager[None]:
        return perturbed(self._policy, self._scale)

    @torch.no_grad()
    def score(self, samples: ProbeSamples) -> ProbeScores:
        sequences = [sequence for turn in samples.turns for sequence in to_sequences([turn])]
        without = _score(self._policy, sequences, samples.temperature)
        with self.applied():
            return ProbeScores(without.tolist(), _score(self._policy, sequences, samples.temperature).tolist())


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


def _score(policy: Policy, sequences: list[TokenSequence], temperature: float = 1.0) -> Tensor:
    # A pass without a gradient would compile graphs of its own, which training never uses.
    with policy.sharding.passes(), torch.compiler.set_stance("force_eager"):
        return policy(sequences, Sampling(temperature=temperature))[0]

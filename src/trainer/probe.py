"""The trainer's half of the start-up proof that the server samples from the weights it is given."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.checks import random_ids
from trainer.packing import TokenSequence, to_sequences
from trainer.policy import Policy
from trainer.ranks import largest

PROBE_EFFECT = 1.0  # how far the probe should move a logprob: well above bf16's noise, well short of chaos


class Probe:
    """A random change to the adapter, large enough that a server which ignores any of it gives itself away."""

    @torch.no_grad()
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._shards = [weight.to_local() for name, weight in policy.adapter().items() if "lora_B" in name]  # type: ignore[attr-defined]
        generator = torch.Generator().manual_seed(dist.get_rank())
        self._noise = [torch.randn(shard.shape, generator=generator) for shard in self._shards]
        config = policy.lora_config
        self._scale = 0.005 * config.r**0.5 / config.lora_alpha
        sequences = [TokenSequence(random_ids(policy, 32, seed=0), list(range(1, 32)))]
        before = _score(policy, sequences)
        for _ in range(4):
            with self.applied():
                effect = largest((_score(policy, sequences) - before).abs().mean().item())
            self._scale *= min(PROBE_EFFECT / max(effect, 1e-9), 8)
            if effect > PROBE_EFFECT / 4:
                break

    @contextmanager
    def applied(self) -> Iterator[None]:
        saved = [shard.clone() for shard in self._shards]
        for shard, noise in zip(self._shards, self._noise, strict=True):
            shard.add_(noise.to(shard.device), alpha=self._scale)
        try:
            yield
        finally:
            for shard, original in zip(self._shards, saved, strict=True):
                shard.copy_(original)

    @torch.no_grad()
    def score(self, samples: ProbeSamples) -> ProbeScores:
        sequences = [sequence for turn in samples.turns for sequence in to_sequences([turn])]
        without = _score(self._policy, sequences, samples.temperature)
        with self.applied():
            return ProbeScores(without.tolist(), _score(self._policy, sequences, samples.temperature).tolist())


def _score(policy: Policy, sequences: list[TokenSequence], temperature: float = 1.0) -> Tensor:
    with policy.sharding.passes():
        return policy(sequences, Sampling(temperature=temperature))[0]

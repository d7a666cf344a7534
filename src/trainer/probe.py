"""The trainer's half of the start-up proof that the server samples from the weights it is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.checks import random_ids
from trainer.packing import TokenSequence, to_sequences
from trainer.policy import Policy
from trainer.ranks import largest, local, shard_count

PROBE_EFFECT = 1.0  # how far the probe should move a logprob: well above bf16's noise, well short of chaos


class Probe:
    """A random change to what trains, large enough that a server which ignores any of it gives itself away."""

    @torch.no_grad()
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._weights = [weight for name, weight in policy.trained().items() if policy.whole or "lora_B" in name]
        self._scale = 0.02 if policy.whole else 0.005 * policy.lora_config.r**0.5 / policy.lora_config.lora_alpha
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
        shards = [local(weight) for weight in self._weights]
        saved = [shard.clone() for shard in shards]
        generator = torch.Generator(shards[0].device).manual_seed(dist.get_rank() % shard_count(self._weights[0]))
        draw = partial(torch.randn, generator=generator, device=shards[0].device)
        for shard in shards:
            if self._policy.whole:  # a factor for each column: a draw for each weight would take too long
                shard.mul_(1 + self._scale * draw(shard.shape[-1:]))
            else:
                shard.add_(draw(shard.shape), alpha=self._scale)
        try:
            yield
        finally:
            for shard, original in zip(shards, saved, strict=True):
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

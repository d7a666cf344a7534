"""The trainer's start-up checks: fast paths against the plain one, and its half of the proof of the weight path."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.attention import can_pack
from trainer.packing import TokenSequence, to_sequences
from trainer.policy import Policy
from trainer.ranks import largest

# Mean differences of logprobs that rounding explains.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.2}
PROBE_EFFECT = 1.0  # how far the probe should move a logprob: well above bf16's noise, well short of chaos


@torch.no_grad()
def enable_fast_paths(policy: Policy, dtype: torch.dtype) -> list[str]:
    """Turns on each fast path that agrees with the plain one. Returns a warning for each that should have."""
    first, other, second = _random_sequences(policy, [9, 9, 24])
    plain = _score(policy, [first, second])

    def disagrees() -> bool:
        return largest((_score(policy, [first, second]) - plain).abs().mean().item()) > TOLERANCE[dtype]

    def leaks() -> bool:
        after = [_score(policy, [before, second])[len(before.sampled) :] for before in (first, other)]
        return largest((after[0] - after[1]).abs().max().item()) > 1e-4

    warnings = []
    policy.chunked = True
    if disagrees():
        policy.chunked = False
        warnings.append("the chunked head disagrees with this model's own, and is off. Training needs more memory.")
    if can_pack(policy.model):
        policy.set_packed(True)
        if disagrees() or leaks():
            policy.set_packed(False)
            warnings.append("packing changes this model's logprobs, and is off. Sequences are padded instead.")
    return warnings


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
        sequences = _random_sequences(policy, [32])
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
    return policy(sequences, Sampling(temperature=temperature))[0]


def _random_sequences(policy: Policy, lengths: list[int]) -> list[TokenSequence]:
    vocabulary = range(policy.model.config.get_text_config().vocab_size // 2)  # special tokens come last
    rng = random.Random(0)
    return [TokenSequence(rng.choices(vocabulary, k=length), list(range(1, length))) for length in lengths]

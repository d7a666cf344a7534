"""The trainer's half of the start-up proof that the server samples from the weights it is given."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.batching.packing import TokenSequence, to_sequences
from trainer.distributed import max_over_ranks
from trainer.model.perturb import first_scale, perturbed, random_ids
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
                effect = max_over_ranks((_score(policy, sequences) - before).abs().mean().item())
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


def _score(policy: Policy, sequences: list[TokenSequence], temperature: float = 1.0) -> Tensor:
    # A pass without a gradient would compile graphs of its own, which training never uses.
    with policy.sharding.passes(), torch.compiler.set_stance("force_eager"):
        return policy(sequences, Sampling(temperature=temperature))[0]

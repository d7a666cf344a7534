"""Does the trainer's half of the weight-sync check, which shows that the servers sample from the weights they get."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from rl_core.config import Sampling
from rl_core.messages import ProbeSamples, ProbeScores
from trainer.batching.packing import TokenSequence
from trainer.distributed import max_over_ranks
from trainer.model.perturb import perturbed, random_ids
from trainer.model.policy import Policy

TARGET_EFFECT = 1.0  # how far the probe should move a logprob: well above bf16's noise, well short of chaos
CALIBRATION_ROUNDS = 4
CALIBRATION_TOKENS = 32
MAX_GROWTH = 8  # of the noise's scale, in one round


class Probe:
    """Changes what trains at random, by so much that a server which ignores any of it gives itself away."""

    @torch.no_grad()
    def __init__(self, policy: Policy) -> None:
        """Finds the scale of noise that has about the target effect on this model."""
        self._policy = policy
        self._scale = policy.tuning.noise_scale
        ids = random_ids(policy, CALIBRATION_TOKENS, seed=0)
        sequences = [TokenSequence(ids, sampled=list(range(1, len(ids))))]
        before = _logprobs(policy, sequences)
        for _ in range(CALIBRATION_ROUNDS):
            with self.applied():
                after = _logprobs(policy, sequences)
            effect = max_over_ranks((after - before).abs().mean().item())
            self._scale *= min(TARGET_EFFECT / max(effect, 1e-9), MAX_GROWTH)
            if effect > TARGET_EFFECT / 4:
                break

    def applied(self) -> AbstractContextManager[None]:
        return perturbed(self._policy, self._scale)

    @torch.no_grad()
    def score(self, samples: ProbeSamples) -> ProbeScores:
        """Computes the logprobs of what the servers have sampled, without the probe and with it."""
        sequences = []
        for turn in samples.turns:
            ids = turn.prompt_ids + turn.sampled_ids
            sequences.append(TokenSequence(ids, sampled=list(range(len(turn.prompt_ids), len(ids)))))
        without_probe = _logprobs(self._policy, sequences, samples.temperature)
        with self.applied():
            with_probe = _logprobs(self._policy, sequences, samples.temperature)
        return ProbeScores(without_probe.tolist(), with_probe.tolist())


def _logprobs(policy: Policy, sequences: list[TokenSequence], temperature: float = 1.0) -> Tensor:
    # A pass without a gradient would compile graphs of its own, which training never uses.
    with policy.sharding.passes(), torch.compiler.set_stance("force_eager"):
        return policy(sequences, Sampling(temperature=temperature)).logprobs

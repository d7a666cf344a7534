"""Proves before step 1 that the weights the trainer writes are the weights the server samples from.

vLLM loads an adapter whose names match no layer without complaint, and training would then go on, silently wrong.
So the server samples with and without a random change to the weights, the probe, and the trainer scores the same
tokens both ways.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from orchestrator.generation.router import Router
from rl_core.config import Sampling
from rl_core.errors import RunError
from rl_core.messages import ProbeSamples, ProbeScores, Ready, Turn, Weights
from rl_core.network.transport import AsyncChannel

PROMPT = "Three things about the sea:"
# Not 1, so that a server which reports logprobs from before the temperature is caught.
SAMPLING = Sampling(max_tokens=12, temperature=1.4)
SAMPLES = 6  # of each kind
MAX_NOISE = 0.25  # bf16 stays well under this


@dataclass
class Agreement:
    """Mean absolute differences of logprobs."""

    noise: float  # server against trainer, without the probe
    error: float  # server against trainer, with it
    effect: float  # how far the probe moves the trainer

    def check(self, whole: bool = False) -> None:
        if not self.noise <= MAX_NOISE:
            raise RunError(
                f"the inference server and the trainer disagree before any training: logprobs differ by "
                f"{self.noise:.3g} on average. The server must run the same model, unquantised, "
                "with --logprobs-mode processed_logprobs."
            )
        if not self.error < min(0.02 * self.effect + 3 * self.noise, 0.6 * self.effect):
            cause = "reload all" if whole else "support LoRA on some"
            cure = "use LoRA" if whole else "name the others in lora.target_modules"
            raise RunError(
                f"the inference server does not apply {'weights' if whole else 'adapters'} as the trainer does. "
                f"A probe moves the trainer's logprobs by {self.effect:.3g}, and the two then differ by "
                f"{self.error:.3g} ({self.noise:.3g} without it). The server may not {cause} layers of this model: "
                f"{cure}, or try another inference.backend."
            )


async def prove(replicas: Router, trainer: AsyncChannel, ready: Ready, prompt_ids: list[int]) -> Agreement:
    """The probe goes first, so that a server which kept its cached prefixes would fail too."""
    versions = replicas.versions

    async def samples(weights: Weights) -> list[Turn]:
        versions.add(weights)
        with versions.pin(weights):
            return await asyncio.gather(
                *(
                    replicas.sample(f"proof/{seed}", weights, prompt_ids, SAMPLING, seed, ignore_eos=True)
                    for seed in range(SAMPLES)
                )
            )

    probed, plain = await asyncio.gather(samples(ready.probe), samples(ready.weights))
    await trainer.send(ProbeSamples(plain + probed, SAMPLING.temperature))
    agreement = compare(plain, probed, await trainer.receive(ProbeScores))
    agreement.check(versions.whole)
    return agreement


def compare(plain: Sequence[Turn], probed: Sequence[Turn], scores: ProbeScores) -> Agreement:
    def distance(these: Sequence[float], those: Sequence[float]) -> float:
        return fmean(abs(this - that) for this, that in zip(these, those, strict=True))

    served_plain, served_probed = ([each for turn in turns for each in turn.logprobs] for turns in (plain, probed))
    split = len(served_plain)
    return Agreement(
        noise=distance(served_plain, scores.without_probe[:split]),
        error=distance(served_probed, scores.with_probe[split:]),
        effect=distance(scores.with_probe[split:], scores.without_probe[split:]),
    )

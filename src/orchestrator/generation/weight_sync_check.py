"""This module checks before step 1 that the weights the trainer writes are the weights the server samples from.

vLLM loads an adapter whose names match no layer without complaint, and training would then go on, silently wrong.
So the server samples with and without a random change to the weights, the probe, and the trainer scores the same
tokens both ways. For a model that sees images, the prompt holds one.
"""

import asyncio
import io
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from PIL import Image

from orchestrator.chat.template import ChatTemplate
from orchestrator.generation.device_owner import DeviceOwner
from orchestrator.generation.replica import SampleRequest
from orchestrator.generation.router import Router
from orchestrator.generation.serving import BASE, WeightServing
from orchestrator.worker.protocol import TurnRequest
from rl_core.config import Sampling
from rl_core.errors import RunError
from rl_core.images.store import PREFIX, image_part
from rl_core.messages import ProbeSamples, ProbeScores, Ready, Turn, Weights
from rl_core.prefixes import common_prefix_length

PROMPT = "Three things about the sea:"
# The temperature is not 1, so that a server which reports logprobs from before the temperature is caught.
SAMPLING = Sampling(max_tokens=12, temperature=1.4)
SAMPLES = 6  # with the probe, and as many without it
MAX_NOISE = 0.25  # bf16 stays well under this


class Disagreement(RunError):
    """The server and the trainer do not run the same model."""


@dataclass
class Agreement:
    """Holds three mean absolute differences of logprobs, and judges them."""

    noise: float  # server against trainer, without the probe
    error: float  # server against trainer, with it
    effect: float  # how far the probe moves the trainer

    def check(self, serving: WeightServing) -> None:
        """Raises unless server and trainer agree. The comparisons are negated so that NaN fails them."""
        if not self.noise <= MAX_NOISE:
            raise Disagreement(
                f"the inference server and the trainer disagree before any training: logprobs differ by "
                f"{self.noise:.3g} on average. The server must run the same model, quantised alike, "
                "with --logprobs-mode processed_logprobs."
            )
        explained_by_rounding = 0.02 * self.effect + 3 * self.noise
        # A server that ignores the probe is off by all of its effect, which must fail however noisy the engines are.
        tolerance = min(explained_by_rounding, 0.6 * self.effect)
        if not self.error < tolerance:
            raise Disagreement(
                f"the inference server does not apply {serving.noun} as the trainer does. "
                f"A probe moves the trainer's logprobs by {self.effect:.3g}, and the two then differ by "
                f"{self.error:.3g} ({self.noise:.3g} without it). "
                f"{serving.mismatch_advice}, or try another inference.backend."
            )


async def check_weight_sync(
    router: Router,
    chat: ChatTemplate,
    ready: Ready,
    score_on_trainer: Callable[[ProbeSamples], Awaitable[ProbeScores]],
    device: DeviceOwner,
    max_seq_len: int,
) -> Agreement:
    """Loads the probe and the first version, and raises unless the server applies them as the trainer does."""
    request = _request(chat, max_seq_len)
    # The probe goes first, so that a server which kept its cached prefixes would fail too.
    probed, plain = await asyncio.gather(
        _load_and_sample(router, ready.probe, request),
        _load_and_sample(router, ready.weights, request),
    )
    async with device.trainers_turn():
        scores = await score_on_trainer(ProbeSamples(plain + probed, SAMPLING.temperature))
    agreement = compare(plain, probed, scores)
    agreement.check(router.versions.serving)
    if device.takes_turns:
        check_after_sleep(probed, await _sample(router, ready.probe, request), agreement)
    return agreement


def check_after_sleep(before: Sequence[Turn], after: Sequence[Turn], agreement: Agreement) -> None:
    """Raises unless the same seeds give the same logprobs, for as long as they give the same tokens."""
    distances = []
    for old, new in zip(before, after, strict=True):
        # Rounding may change a token, but seldom the first. The one that differs then counts too.
        compared = max(common_prefix_length(old.sampled_ids, new.sampled_ids), 1)
        distances += [abs(a - b) for a, b in zip(old.logprobs[:compared], new.logprobs[:compared], strict=True)]
    if not fmean(distances) < 0.1 * agreement.effect + 3 * agreement.noise:
        raise Disagreement(
            f"after a sleep, the inference server's logprobs differ by {fmean(distances):.3g} from those before it. "
            "Try another inference.version or inference.backend, or a model that fits without taking turns."
        )


def _request(chat: ChatTemplate, max_seq_len: int) -> SampleRequest:
    prompt_ids = chat.text_ids(PROMPT)
    if chat.images:
        file = io.BytesIO()
        Image.effect_mandelbrot((224, 56), (-2, -1, 1, 1), 50).save(file, "PNG")  # a wide one has few tiles
        content = [image_part(PREFIX + chat.images.store.add(file.getvalue())), {"type": "text", "text": PROMPT}]
        with_image = chat.prompt_ids(TurnRequest(0, 0, 0, [{"role": "user", "content": content}]), [], None)
        if len(with_image) + SAMPLING.max_tokens <= max_seq_len:
            prompt_ids = with_image
    return SampleRequest(prompt_ids, SAMPLING, seed=0, ignore_eos=True, with_images=chat.for_server(prompt_ids))


async def adapter_has_effect(router: Router, chat: ChatTemplate, adapter: Weights) -> bool:
    """Tells whether an adapter changes the server's logprobs. `rl eval` has no trainer, so it can check no more."""
    request = SampleRequest(chat.text_ids(PROMPT), SAMPLING, seed=0)
    plain = await router.sample("weight-sync check", BASE, request)
    adapted = await router.sample("weight-sync check", adapter, request)
    return plain.logprobs != adapted.logprobs


def compare(plain: Sequence[Turn], probed: Sequence[Turn], scores: ProbeScores) -> Agreement:
    """Compares the server's logprobs with the trainer's, which cover the plain turns and then the probed ones."""
    server_plain = _logprobs(plain)
    server_probed = _logprobs(probed)
    split = len(server_plain)
    return Agreement(
        noise=_mean_distance(server_plain, scores.without_probe[:split]),
        error=_mean_distance(server_probed, scores.with_probe[split:]),
        effect=_mean_distance(scores.with_probe[split:], scores.without_probe[split:]),
    )


async def _load_and_sample(router: Router, weights: Weights, request: SampleRequest) -> list[Turn]:
    router.load_weights(weights)
    return await _sample(router, weights, request)


async def _sample(router: Router, weights: Weights, request: SampleRequest) -> list[Turn]:
    with router.pin(weights):
        requests = [replace(request, seed=seed) for seed in range(SAMPLES)]
        return await asyncio.gather(
            *(router.sample(f"weight-sync check/{each.seed}", weights, each) for each in requests)
        )


def _logprobs(turns: Sequence[Turn]) -> list[float]:
    return [logprob for turn in turns for logprob in turn.logprobs]


def _mean_distance(first: Sequence[float], second: Sequence[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))

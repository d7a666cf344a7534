"""Plans what replaces a vLLM that fails before the first step: vLLM in eager mode, and then the embedded engine.

Both are slower and sample from the same distribution. Neither replaces a vLLM that the user asked for.
"""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from rl.models.model_info import ModelInfo
from rl.planning.memory import MemoryModel
from rl.planning.placement import Placement
from rl.planning.sizing import fit_requests, least_cache, size_inference
from rl.services.commands import ServiceCommand, services
from rl_core.config import Config
from rl_core.launch import Launch
from rl_core.sizes import Sizes


@dataclass
class Fallback:
    name: str
    cost: str  # a clause that follows the name
    service: ServiceCommand
    sizes: Sizes


def fallbacks(config: Config, launch: Launch, placement: Placement, model: ModelInfo) -> list[Fallback]:
    """Returns the fallbacks in the order in which they are tried."""
    asked_for = config.inference.backend == "vllm" or config.inference.version or config.inference.args
    if placement.backend != "vllm" or asked_for or placement.replicas != 1 or placement.tensor_parallel > 1:
        return []
    memory = MemoryModel.of(
        config.synchronous() if launch.sizes.takes_turns else config,
        model,
        bool(placement.inference_gpus),
        placement.dtype,
    )

    def fallback(name: str, cost: str, changed: Placement) -> Fallback:
        service = services(config, replace(launch, sizes=changed.sizes), changed, model)["inference"]
        return Fallback(name, cost, service, changed.sizes)

    in_order = []
    if placement.inference_gpus:  # on a CPU it is eager already
        sizes = replace(launch.sizes, cache_bytes=max(launch.sizes.cache_bytes // 2, least_cache(memory)))
        eager = dataclasses.replace(placement, sizes=fit_requests(memory, sizes), eager=True)
        in_order.append(fallback("vLLM in eager mode", "which samples more slowly, from a smaller KV cache", eager))
    sizes = size_inference(memory, "embedded", launch.sizes, placement.inference_bytes)
    embedded = dataclasses.replace(placement, backend="embedded", sizes=sizes)
    cost = "which may sample several times more slowly" if placement.inference_gpus else "which suits a CPU as well"
    return [*in_order, fallback("the embedded engine", cost, embedded)]

"""Estimates from the model's shape how many bytes each service needs on one of its devices, and what they are for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from rl.models.model_info import ModelInfo
from rl.planning.tuning import FP32_BYTES, MemoryParts, TuningCosts, tuning_costs, weight_bytes
from rl_core.config import Config
from rl_core.model.families import NO_QUERY_NORM, VISION_FAMILIES
from rl_core.sizes import CHUNK_LOGITS, GRAPHS_KEPT, IMAGE_CACHE_BYTES, PREFILL_TOKENS, Dtype, Sizes

MIB = 2**20
GIB = 2**30
# Libraries take this much, with their context and workspaces on a GPU. The CPU's figures are measured, the GPU's not.
RUNTIME = {"cpu": 800 * MIB, "cuda": 1 * GIB}
VLLM_RUNTIME = 3 * GIB  # with its graphs and activations
VLLM_ASLEEP = 1536 * MIB  # its context and its graphs. That is an estimate too
VLLM_PASS_TOKENS = 8192  # by default, on the largest GPUs
GAPS = {"cpu": 1.3, "cuda": 1.0}  # activations of many sizes leave gaps in the heap, and so take this many times more
LOGIT_BYTES = 16  # for each logit of a chunk: it and its derivatives, in fp32 and in 16 bits
SAMPLING_COPIES = 3  # of the logits, while the embedded engine samples


@dataclass(frozen=True)
class MemoryModel:
    """Estimates the memory of the trainer and of inference, for one config and model on one kind of device."""

    config: Config
    model: ModelInfo
    device: str  # "cpu" or "cuda"
    dtype_bytes: int  # of one weight or activation
    scored_tokens: int = 0  # of the longest sequence that inference is asked to score

    @classmethod
    def of(cls, config: Config, model: ModelInfo, on_gpu: bool, dtype: Dtype) -> Self:
        device = "cuda" if on_gpu else "cpu"
        dtype_bytes = FP32_BYTES if dtype == "float32" else 2
        return cls(config, model, device, dtype_bytes, config.max_seq_len if config.asks_policy else 0)

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @cached_property
    def tuning(self) -> TuningCosts:
        return tuning_costs(self.config, self.model, self.on_gpu, self.dtype_bytes)

    def trainer(self, sizes: Sizes, ranks: int) -> MemoryParts:
        """Returns the needs of one rank, where `ranks` of them share one copy of the model."""
        model = self.model
        tokens = max(sizes.micro_batch_tokens, self.config.max_seq_len)  # a rollout is never split
        # A block under activation checkpointing saves only its input.
        checkpointed = sizes.recomputed_blocks * model.hidden_size * self.dtype_bytes
        # The block that the backward pass is in holds gradients too, which counts as one block more.
        saved = (model.layers - sizes.recomputed_blocks + 1) * self._block_bytes_per_token
        activations = int(tokens * (saved + checkpointed) * GAPS[self.device])
        return {
            "runtime": RUNTIME[self.device],
            **self.tuning.trainer_parts(sizes, ranks, activations),
            **self._tower_parts(),
            "activations": activations,
            "logits": LOGIT_BYTES * min(CHUNK_LOGITS[self.device], tokens * model.vocabulary),
        }

    def inference(self, backend: str, sizes: Sizes, tensor_parallel: int = 1) -> MemoryParts:
        """Returns the needs of one replica on each of its devices."""
        weights = weight_bytes(self.model, self.dtype_bytes, in_vllm=backend == "vllm") // tensor_parallel
        parts = {
            "runtime": VLLM_RUNTIME if backend == "vllm" else RUNTIME[self.device],
            "weights": weights,
            **self._tower_parts(),
            "cache": sizes.cache_bytes,
            **self.tuning.inference_parts(backend, weights),
        }
        if backend == "embedded":
            # Attention copies one layer's KV cache, rounded up to a power of two.
            copied_cache = 2 * sizes.cache_bytes // self.model.layers
            parts["activations"] = PREFILL_TOKENS * self._block_bytes_per_token + copied_cache
            graphs = GRAPHS_KEPT if self.on_gpu else 0
            parts["logits"] = (SAMPLING_COPIES + graphs) * sizes.requests * self.model.vocabulary * FP32_BYTES
        elif self.scored_tokens:  # vLLM holds the logits and the logprobs of all positions in a pass
            parts["logits"] = 2 * min(self.scored_tokens, VLLM_PASS_TOKENS) * self.model.vocabulary * FP32_BYTES
        return parts

    def idle_bytes(self, backend: str, trainer: MemoryParts, inference: MemoryParts) -> dict[str, int]:
        """Returns what each service keeps on the device during the other's turn."""
        asleep = VLLM_ASLEEP if backend == "vllm" else inference["runtime"] + inference["adapter"]
        return {"trainer": trainer["runtime"] + trainer["adapter"], "inference": asleep}

    def _tower_parts(self) -> MemoryParts:
        """An image may fill all of max_seq_len. Its features are kept in host memory."""
        model = self.model
        if not (model.setup.sees_images or model.model_type in VISION_FAMILIES):
            return {}
        numbers = model.tower.parameters + self.config.max_seq_len * model.tower.numbers_per_token
        return {"vision": numbers * self.dtype_bytes + (0 if self.on_gpu else IMAGE_CACHE_BYTES)}

    def kv_cache_bytes(self, tokens: int, tensor_parallel: int = 1) -> int:
        """Returns what the tokens take on each of a replica's devices. Each device holds at least one head."""
        heads = math.ceil(self.model.key_value_heads / tensor_parallel)
        keys = tokens * self.model.layers * heads * self.model.head_size * self.dtype_bytes
        return 2 * keys  # the values take as much

    @cached_property
    def _block_bytes_per_token(self) -> int:
        """What one block saves for the backward pass, uncompiled. A compiled block saves less."""
        model = self.model
        norms = 2 * model.hidden_size * (self.tuning.saved_norm_bytes + self.dtype_bytes)  # with their outputs
        if model.model_type not in NO_QUERY_NORM:
            norms += (model.query_size + model.key_size) * self.tuning.saved_norm_bytes

        # These three count numbers, and not bytes.
        has_flash_attention = self.on_gpu and self.dtype_bytes < FP32_BYTES
        attention_outputs = 1 if has_flash_attention else 2  # without FlashAttention, the output is copied
        attention = (1 + attention_outputs) * model.query_size + 2 * model.key_size
        mlp = 4 * (model.intermediate_size + model.routed_size)
        routing = 2 * model.experts_per_token * model.hidden_size + 2 * model.experts

        saved = norms + (attention + mlp + routing) * self.dtype_bytes + self.tuning.saved_adapter_bytes
        if model.allows_prefix_tree:
            return saved
        # Qwen3.5's recurrent layers save this much more, in fp32. Other such models have not been measured.
        factor = 3 if self.dtype_bytes == FP32_BYTES else 4
        return saved * factor

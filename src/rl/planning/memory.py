"""How many bytes each service needs on one of its devices, by what they are for. It follows from the model's shape."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from inference.vllm import lora_slot_rank, lora_slots
from rl.models.model_info import ModelInfo
from rl_core.config import Config
from rl_core.plugins import BUILT_IN, PluginSource
from rl_core.sizes import CHUNK_LOGITS, GRAPHS_KEPT, PREFILL_TOKENS, Dtype, Sizes

MIB, GIB = 2**20, 2**30
# Libraries, and on a GPU their context and workspaces. The CPU's figures are measured, the GPU's are not.
RUNTIME = {"cpu": 800 * MIB, "cuda": 1 * GIB}
GAPS = {"cpu": 1.3, "cuda": 1.0}  # activations of many sizes leave gaps in the heap
VLLM_RUNTIME = 3 * GIB  # with its graphs and activations

LOGIT_BYTES = 16  # for each logit of a chunk: it and its derivatives, in fp32 and in 16 bits
NO_QUERY_NORM = ("llama", "mistral", "qwen2", "phi3", "gemma2")  # other model types are taken to have one

Parts = dict[str, int]


@dataclass(frozen=True)
class MemoryModel:
    config: Config
    model: ModelInfo
    device: str  # "cpu" or "cuda"
    width: int  # the bytes of a weight or an activation

    @classmethod
    def of(cls, config: Config, model: ModelInfo, on_gpu: bool, dtype: Dtype) -> Self:
        return cls(config, model, "cuda" if on_gpu else "cpu", 4 if dtype == "float32" else 2)

    def trainer(self, sizes: Sizes, ranks: int) -> Parts:
        """`ranks` share one copy of the model."""
        model = self.model
        tokens = max(sizes.micro_batch_tokens, self.config.max_seq_len)  # a rollout is never split
        kept = model.layers - sizes.recomputed_blocks
        # A recomputed block keeps its input. The block that the backward pass is in holds gradients too.
        token = (kept + 1) * self._block + sizes.recomputed_blocks * model.hidden_size * self.width
        activations = int(tokens * token * GAPS[self.device])
        return {
            "runtime": RUNTIME[self.device],
            **self._weights(sizes, ranks, activations),
            "activations": activations,
            "logits": LOGIT_BYTES * min(CHUNK_LOGITS[self.device], tokens * model.vocabulary),
        }

    def _weights(self, sizes: Sizes, ranks: int, activations: int) -> Parts:
        model, width = self.model, self.width
        head = model.vocabulary * model.hidden_size
        embeddings = head * (1 if model.tied else 2)
        block = (model.parameters - embeddings) // model.layers
        shard = 0 if self.config.trainer.cpu_offload and self.device == "cuda" else model.parameters // ranks
        # The embeddings and two blocks are whole at any time, and a third block is on its way.
        gathered = (embeddings + 3 * block) * width
        if self.config.lora.enabled:
            return {
                "weights": shard * width + gathered if sizes.shard_base else model.parameters * width,
                # fp32 shards of the weights and two moments; whole fp32 weights and gradient; a copy to compute with.
                "adapter": self._adapter * 12 // ranks + self._adapter * (8 + width),
            }
        # What is whole is reduced in fp32. The embeddings come last, when the activations have made room.
        reducing = max(block * 4, (embeddings + block) * 4 - activations)
        return {
            "weights": shard * 4 + gathered,
            "gradient": shard * 4 + (embeddings + block) * width + reducing,
            "optimizer": shard * 8,
        } | ({"reference": shard * width + embeddings * width} if self._needs_reference else {})

    def inference(self, backend: str, sizes: Sizes, devices: int = 1) -> Parts:
        parts = {
            "runtime": VLLM_RUNTIME if backend == "vllm" else RUNTIME[self.device],
            "weights": self.model.parameters * self.width // devices,
            "cache": sizes.cache_bytes,
        }
        if self.config.lora.enabled:
            rank = lora_slot_rank(self.config) if backend == "vllm" else self.config.lora.r
            parts["adapter"] = lora_slots(self.config) * self._adapter // self.config.lora.r * rank * self.width
        else:  # one block of the next version
            parts["reloading"] = parts["weights"] // self.model.layers
        if backend == "embedded":
            copies = 3 + GRAPHS_KEPT * (self.device == "cuda")
            # Attention copies one layer's cache, rounded up to a power of two.
            parts["activations"] = PREFILL_TOKENS * self._block + 2 * sizes.cache_bytes // self.model.layers
            parts["logits"] = copies * 4 * sizes.requests * self.model.vocabulary
        return parts

    def cache(self, tokens: int, devices: int = 1) -> int:
        """On each of a replica's devices. Where they outnumber the heads, each still holds one."""
        return (
            tokens
            * 2
            * self.model.layers
            * -(-self.model.key_value_heads // devices)
            * self.model.head_size
            * self.width
        )

    @cached_property
    def _needs_reference(self) -> bool:
        """Running a user's loss would import torch, so its file is searched for the name instead."""
        loss = self.config.loss
        if loss.kl_weight or loss.name in BUILT_IN["loss"][1]:
            return bool(loss.kl_weight)
        return ".py:" not in loss.name or "ref_logprobs" in PluginSource.find("loss", loss.name).read()

    @property
    def _block(self) -> int:
        """The bytes that one block keeps of one token for the backward pass, uncompiled. Compiled, it keeps fewer."""
        model, width, lora = self.model, self.width, self.config.lora
        queries, keys = model.heads * model.head_size, model.key_value_heads * model.head_size
        # A norm keeps its input in fp32. If its weight trains, it keeps the normalised values too.
        norm = 4 if lora.enabled else 4 + width
        kept = 2 * model.hidden_size * (norm + width)
        if model.model_type not in NO_QUERY_NORM:
            kept += (queries + keys) * norm
        outputs = 1 if self.device == "cuda" and width == 2 else 2  # without FlashAttention, the output is copied
        kept += ((1 + outputs) * queries + 2 * keys) * width
        kept += 4 * (model.intermediate_size + model.routed_size) * width
        kept += (2 * model.experts_a_token * model.hidden_size + 2 * model.experts) * width
        if lora.enabled:
            kept += 7 * lora.r * width
        # Qwen3.5's recurrent layers keep this much more, in fp32. Other such models have not been measured.
        return kept if model.takes_trees else kept * (3 if width == 4 else 4)

    @property
    def _adapter(self) -> int:
        """Its parameters, were every linear layer adapted."""
        model = self.model
        sides = 7 * model.hidden_size + 2 * (model.heads + model.key_value_heads) * model.head_size
        return self.config.lora.r * (sides + 3 * model.intermediate_size) * model.layers

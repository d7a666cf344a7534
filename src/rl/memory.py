"""How many bytes each service needs on one of its devices, by what they are for. It follows from the model's shape."""

from dataclasses import dataclass

from rl.models import Model
from rl_core.config import Config
from rl_core.service import CHUNK_LOGITS, GRAPHS_KEPT, PREFILL_TOKENS, Sizes

MIB, GIB = 2**20, 2**30
# Libraries, and on a GPU their context and workspaces. The CPU's figures are measured, the GPU's are not.
RUNTIME = {"cpu": 800 * MIB, "cuda": 1 * GIB}
GAPS = {"cpu": 1.3, "cuda": 1.0}  # activations of many sizes leave gaps in the heap
VLLM_RUNTIME = 3 * GIB  # with its graphs and activations

Parts = dict[str, int]


@dataclass(frozen=True)
class Memory:
    config: Config
    model: Model
    device: str  # "cpu" or "cuda"
    width: int  # the bytes of a weight or an activation

    def trainer(self, sizes: Sizes, ranks: int) -> Parts:
        """`ranks` share one copy of the model."""
        model = self.model
        tokens = max(sizes.micro_batch_tokens, self.config.max_seq_len)  # a rollout is never split
        kept = model.layers - sizes.recomputed_blocks
        # A recomputed block keeps its input. The block that the backward pass is in holds gradients too.
        token = (kept + 1 + (kept < model.layers)) * self._block + sizes.recomputed_blocks * model.hidden_size
        return {
            "runtime": RUNTIME[self.device],
            **self._weights(sizes, ranks),
            "activations": int(tokens * token * self.width * GAPS[self.device]),
            "logits": 3 * 4 * min(CHUNK_LOGITS[self.device], tokens * model.vocabulary),
        }

    def _weights(self, sizes: Sizes, ranks: int) -> Parts:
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
                # In fp32: shards of weights, gradient and two moments, and whole copies to compute with and to publish.
                "adapter": self._adapter * 4 * (4 + 4 * ranks) // ranks,
            }
        return {
            "weights": shard * 4 + gathered,
            "gradient": shard * 4 + (embeddings + block) * (width + 4),  # what is whole is reduced in fp32
            "optimizer": shard * 8,
        } | ({"reference": shard * width + embeddings * width} if self.config.loss.kl_weight else {})

    def inference(self, backend: str, sizes: Sizes, devices: int = 1) -> Parts:
        versions = self.config.max_staleness + 2
        parts = {
            "runtime": VLLM_RUNTIME if backend == "vllm" else RUNTIME[self.device],
            "weights": self.model.parameters * self.width // devices,
            "cache": sizes.cache_bytes,
        }
        if self.config.lora.enabled:
            parts["adapter"] = versions * self._adapter * self.width
        else:  # one block of the next version
            parts["reloading"] = parts["weights"] // self.model.layers
        if backend == "embedded":
            copies = 3 + GRAPHS_KEPT * (self.device == "cuda")
            # Attention copies one layer's cache, rounded up to a power of two.
            parts["activations"] = (
                PREFILL_TOKENS * self._block * self.width + 2 * sizes.cache_bytes // self.model.layers
            )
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

    @property
    def _block(self) -> int:
        """The numbers that one block keeps of one token for the backward pass."""
        model = self.model
        attention = (3 * model.heads + 2 * model.key_value_heads) * model.head_size
        plain = 4 * model.hidden_size + attention + 4 * model.intermediate_size + 7 * self.config.lora.r
        plain += 4 * model.routed_size + 2 * model.experts_a_token * model.hidden_size + 2 * model.experts
        # Qwen3.5's recurrent layers keep this much more, in fp32. Other such models have not been measured.
        return plain if model.takes_trees else plain * (3 if self.width == 4 else 4)

    @property
    def _adapter(self) -> int:
        """Its parameters, were every linear layer adapted."""
        model = self.model
        sides = 7 * model.hidden_size + 2 * (model.heads + model.key_value_heads) * model.head_size
        return self.config.lora.r * (sides + 3 * model.intermediate_size) * model.layers

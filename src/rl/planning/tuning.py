"""Holds all that differs in the plan between LoRA and a full fine-tune, as one object for each."""

from abc import ABC, abstractmethod
from functools import cached_property

from inference.vllm import lora_slot_rank, lora_slots
from rl.models.model_info import ModelInfo
from rl_core.config import Config
from rl_core.sizes import Sizes

FP32_BYTES = 4
NF4_BYTES = 0.5 + 1 / 64  # with a byte for the scale of every 64 weights
NF4_BYTES_IN_VLLM = 0.5 + FP32_BYTES / 64  # which unpacks the scales
ADAM_MOMENTS = 2
LINEAR_LAYERS_PER_BLOCK = 7  # four in attention, and three in the MLP

MemoryParts = dict[str, int]  # bytes, by what they are for


class TuningCosts(ABC):
    """Estimates the memory and the work that depend on which weights are trained."""

    always_shards: bool  # whether the model is sharded over the ranks even where each could hold all of it
    passes_per_token: int  # the work of training on a token, in units of one forward pass

    def __init__(self, config: Config, model: ModelInfo, on_gpu: bool, dtype_bytes: int) -> None:
        self._config = config
        self._model = model
        self._dtype_bytes = dtype_bytes
        self._offloads = config.trainer.cpu_offload and on_gpu

    @abstractmethod
    def trainer_parts(self, sizes: Sizes, ranks: int, activation_bytes: int) -> MemoryParts:
        """Returns one rank's bytes for the weights, the gradient and the optimizer's state."""

    @abstractmethod
    def inference_parts(self, backend: str, held_bytes: int) -> MemoryParts:
        """Returns the bytes that a server needs to take new versions, on a device with `held_bytes` of the model."""

    @property
    @abstractmethod
    def saved_norm_bytes(self) -> int:
        """The bytes that a norm saves for the backward pass, for each number of its input."""

    @property
    @abstractmethod
    def saved_adapter_bytes(self) -> int:
        """The bytes that the adapters of one block save for the backward pass, for each token."""

    def _shard_parameters(self, ranks: int) -> int:
        """Returns how many parameters of a sharded model stay on one rank's device."""
        return 0 if self._offloads else self._model.parameters // ranks

    @property
    def _gathered_bytes(self) -> int:
        """The embeddings and two blocks of a sharded model are gathered at any time, and a third is on its way."""
        return (self._model.embedding_parameters + 3 * self._model.block_parameters) * self._dtype_bytes


class LoraCosts(TuningCosts):
    """With LoRA the base is frozen, and the servers hold several adapters at once."""

    always_shards = False
    passes_per_token = 2  # the backward pass needs no gradient for the base's weights

    def trainer_parts(self, sizes: Sizes, ranks: int, activation_bytes: int) -> MemoryParts:
        if sizes.shard_base:
            weights = self._shard_parameters(ranks) * self._dtype_bytes + self._gathered_bytes
        else:
            weights = weight_bytes(self._model, self._dtype_bytes)

        parameters = self._adapter_parameters(self._config.lora.r)
        sharded_weights_and_state = (
            parameters * FP32_BYTES + optimizer_bytes(self._config, parameters, ranks)
        ) // ranks
        gathered_weights_and_gradient = parameters * 2 * FP32_BYTES
        copy_to_compute_with = parameters * self._dtype_bytes
        adapter = sharded_weights_and_state + gathered_weights_and_gradient + copy_to_compute_with
        return {"weights": weights, "adapter": adapter}

    def inference_parts(self, backend: str, held_bytes: int) -> MemoryParts:
        rank = lora_slot_rank(self._config) if backend == "vllm" else self._config.lora.r
        return {"adapter": lora_slots(self._config) * self._adapter_parameters(rank) * self._dtype_bytes}

    @property
    def saved_norm_bytes(self) -> int:
        return FP32_BYTES  # its input

    @property
    def saved_adapter_bytes(self) -> int:
        return LINEAR_LAYERS_PER_BLOCK * self._config.lora.r * self._dtype_bytes

    def _adapter_parameters(self, rank: int) -> int:
        """Returns the size of an adapter on every linear layer. Each layer adds rank * (its inputs + its outputs)."""
        model = self._model
        attention = 4 * model.hidden_size + 2 * model.query_size + 2 * model.key_size
        mlp = 3 * (model.hidden_size + model.intermediate_size)
        return rank * (attention + mlp) * model.layers


class FullFinetuneCosts(TuningCosts):
    """In a full fine-tune every weight has a gradient and an optimizer's state, in fp32 and sharded over the ranks."""

    always_shards = True
    passes_per_token = 3

    def trainer_parts(self, sizes: Sizes, ranks: int, activation_bytes: int) -> MemoryParts:
        embeddings = self._model.embedding_parameters
        block = self._model.block_parameters
        shard = self._shard_parameters(ranks)
        unreduced_gradient = (embeddings + block) * self._dtype_bytes
        # A gradient is reduced in fp32. The embeddings come last, when the activations have made room.
        reduction_buffer = max(block * FP32_BYTES, (embeddings + block) * FP32_BYTES - activation_bytes)
        parts = {
            "weights": shard * FP32_BYTES + self._gathered_bytes,
            "gradient": shard * FP32_BYTES + unreduced_gradient + reduction_buffer,
            "optimizer": 0
            if self._offloads
            else optimizer_bytes(self._config, self._model.parameters, ranks, embeddings) // ranks,
        }
        if self._needs_reference_model:
            parts["reference"] = (shard + embeddings) * self._dtype_bytes
        return parts

    def inference_parts(self, backend: str, held_bytes: int) -> MemoryParts:
        return {"reloading": held_bytes // self._model.layers}  # one block of the next version

    @property
    def saved_norm_bytes(self) -> int:
        return FP32_BYTES + self._dtype_bytes  # its input, and the normalised values since its weight trains

    @property
    def saved_adapter_bytes(self) -> int:
        return 0

    @cached_property
    def _needs_reference_model(self) -> bool:
        algorithms = self._config.algorithms
        return any(choice.loss.kl_weight or choice.mentions("ref_logprobs") is not False for choice in algorithms)


def weight_bytes(model: ModelInfo, dtype_bytes: int, in_vllm: bool = False) -> int:
    """Returns the size of the text model. In NF4, the embeddings and one matrix at a time are not packed."""
    if not model.setup.nf4:
        return model.parameters * dtype_bytes
    unpacked = model.embedding_parameters + model.hidden_size * model.intermediate_size
    packed = model.layers * model.block_parameters * (NF4_BYTES_IN_VLLM if in_vllm else NF4_BYTES)
    return int(packed) + unpacked * dtype_bytes


def optimizer_bytes(config: Config, parameters: int, ranks: int, embeddings: int = 0) -> int:
    """Returns what the optimizer keeps for these parameters, on all ranks together. A user's is taken for AdamW."""
    optimizer = config.optimizer
    if optimizer.name == "sgd":
        numbers = parameters if optimizer.args.get("momentum") else 0
    elif optimizer.name == "muon":
        numbers = parameters - embeddings + ADAM_MOMENTS * embeddings
    else:
        numbers = ADAM_MOMENTS * parameters
    if ranks > 1 and not optimizer.is_elementwise:
        numbers += 2 * parameters  # each tensor's owner has the whole of it, and of its gradient
    return numbers * FP32_BYTES


def tuning_costs(config: Config, model: ModelInfo, on_gpu: bool, dtype_bytes: int) -> TuningCosts:
    costs = LoraCosts if config.lora.enabled else FullFinetuneCosts
    return costs(config, model, on_gpu, dtype_bytes)

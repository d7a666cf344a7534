"""The policy is the model, with any adapter, as a function from token sequences to their sampled tokens' logprobs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_core.config import Lora, Sampling
from rl_core.images.store import ImageStore
from rl_core.model.setup import ModelSetup
from rl_torch.layers import blocks_of, routers_of, set_text_attention, text_attention, weights_beside_text_model
from rl_torch.vision import Stretch, vision_of
from trainer.batching.flops import FlopsModel, Span
from trainer.batching.packing import Layout, TokenSequence
from trainer.batching.prefix_tree import build_tree
from trainer.batching.transfer import upload
from trainer.model import loading
from trainer.model.attention import TREE_ATTENTION, FlashTreeAttention, SdpaTreeAttention
from trainer.model.logprobs import LogitTransform, chunked_logprobs, token_logprobs
from trainer.model.lora import set_fused
from trainer.model.loss_scaling import LossScaler, NoScaling
from trainer.model.sharding import ReplicatedBase, ShardedBase, ShardingOptions
from trainer.model.tuning import FastPath, FullTuning, LoraTuning, Tuning

# What never trains, beside any vision tower: a mixture's routers, those and its routed experts, or everything.
Frozen = Literal["routers", "experts", "all"]


class PolicyOutput(NamedTuple):
    logprobs: Tensor  # [sampled tokens], in fp32, the sequences end to end
    entropy: Tensor  # [sampled tokens]
    spans: list[Span]  # the positions that went through the model
    environment_logprobs: Tensor  # [the environment's trained tokens], at temperature 1


@dataclass
class _ModelInputs:
    arguments: dict[str, Any]  # for the model's forward pass
    paths: list[np.ndarray]  # for each sequence, where its tokens are among the model's flattened positions
    spans: list[Span]
    stretches: Iterator[Stretch]  # the same positions with their ids, which only a model that sees images reads


class Policy(nn.Module):
    """Computes logprobs with the weights that are being trained.

    It starts on the plain path: PEFT's layers, a padded row for each sequence, and the model's own head.
    `fast_paths.py` then turns on whatever gives the same results faster.
    """

    def __init__(
        self,
        model_dir: str,
        lora: Lora,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
        shards: ShardingOptions | None = None,
        trust_remote_code: bool = False,
        frozen: Frozen = "routers",
        setup: ModelSetup | None = None,
        images: Path = Path(),
    ) -> None:
        """Without `shards`, every rank holds the whole base, if that is frozen. `images` is the run's store."""
        super().__init__()
        setup = setup or ModelSetup()
        self.device = device
        self.dtype = dtype  # in which it computes
        self.fast_paths: Collection[FastPath] = ()
        self.recomputed = 0  # how many blocks have activation checkpointing
        self.share_prefixes = True

        load_frozen_base = partial(
            Policy, model_dir, lora, dtype, device, seed, shards, trust_remote_code, "all", setup, images
        )
        self.tuning: Tuning = LoraTuning(lora) if lora.enabled else FullTuning(load_frozen_base)
        if self.tuning.always_sharded and shards is None:
            shards = ShardingOptions()

        # A sharded model is built empty, so that no rank ever holds all of it.
        is_empty = shards is not None
        base_dtype = dtype if frozen == "all" else self.tuning.base_dtype(dtype)
        self.model = loading.build(model_dir, base_dtype, device, setup, is_empty, trust_remote_code)
        self._plain_attention = text_attention(self.model)
        self._vision = vision_of(self.model, model_dir, setup)
        self._images = ImageStore(images)
        initial_values = self.tuning.prepare(self.model, seed, is_empty)
        _freeze(self.model, frozen)
        self.blocks = blocks_of(self.model)
        self.flops_model = FlopsModel.of(self.model)
        self._logit_transform = LogitTransform.of(self.model)

        self.sharding: ShardedBase | ReplicatedBase
        if shards is None:
            self.sharding = ReplicatedBase(self, device)
        else:
            self.sharding = ShardedBase(self, self.blocks, device, dtype, shards)
            loading.fill_model(self.model, model_dir)
            loading.fill(self.trained(), initial_values)
        self.loss_scaler = LossScaler(self.trained().values()) if dtype == torch.float16 else NoScaling()

    def forward(
        self, sequences: Sequence[TokenSequence], sampling: Sampling, train_entropy: bool = False
    ) -> PolicyOutput:
        """Call it within `sharding.passes()`. The entropy has a gradient only with `train_entropy`."""
        rows = [sequence.inputs for sequence in sequences]
        inputs = self._padded_inputs(rows) if self.layout == "padded" else self._tree_inputs(rows)
        with self._vision.seeing(inputs.stretches, self._images.read):
            if "chunked head" in self.fast_paths:
                states = self.model.base_model(**inputs.arguments, use_cache=False).last_hidden_state
            else:
                states = self.model(**inputs.arguments, use_cache=False).logits
        states = states.flatten(0, 1)  # [positions, hidden size or vocabulary]

        sampled = _distinct_predictions(sequences, inputs.paths, [sequence.sampled for sequence in sequences])
        logprobs, entropy = self._score(states, sampled, sampling, train_entropy)

        environment_logprobs = logprobs.new_zeros(0)
        from_environment = [sequence.from_environment for sequence in sequences]
        if any(from_environment):  # nothing has sampled those, so no temperature or cut-off applies
            predictions = _distinct_predictions(sequences, inputs.paths, from_environment)
            environment_logprobs, _ = self._score(states, predictions, Sampling(), train_entropy=False)
        return PolicyOutput(logprobs, entropy, inputs.spans, environment_logprobs)

    def _score(
        self, states: Tensor, predictions: "_Predictions", sampling: Sampling, train_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the logprob of each predicted token, and the entropy at its position."""
        nodes, tokens = upload(predictions.nodes_and_tokens, self.device)
        if "chunked head" in self.fast_paths:
            logprobs, entropy = chunked_logprobs(
                states.index_select(0, nodes),
                self.model.get_output_embeddings(),
                self._logit_transform,
                tokens,
                sampling,
                compiled="compilation" in self.fast_paths,
                train_entropy=train_entropy,
            )
        else:
            logprobs, entropy = token_logprobs(states.index_select(0, nodes).float(), tokens, sampling, train_entropy)
        of_each_token = upload(predictions.of_each_token, self.device)
        return logprobs.index_select(0, of_each_token), entropy.index_select(0, of_each_token)

    @torch.no_grad()
    def reference_logprobs(self, sequences: Sequence[TokenSequence], sampling: Sampling) -> Tensor:
        """Returns the base model's logprobs, under the same temperature, top_p and top_k."""
        with self.tuning.reference(self) as base:
            return base(sequences, sampling).logprobs

    @property
    def layout(self) -> Layout:
        if "packing" not in self.fast_paths:
            return "padded"
        return "tree" if self.share_prefixes else "flat"

    def trained(self) -> dict[str, nn.Parameter]:
        """Returns the parameters that train, by the names under which they are saved."""
        parameters = self.model.named_parameters()
        return {self.tuning.stored_name(name): weight for name, weight in parameters if weight.requires_grad}

    def load(self, folder: str | Path) -> None:
        """Loads an adapter, or in a full fine-tune a model."""
        self.tuning.load(self, folder)

    def use(self, fast_paths: Collection[FastPath]) -> None:
        """Turns these fast paths on, and all others off."""
        self.fast_paths = fast_paths
        set_fused(self.model, "fused adapter" in fast_paths)
        set_text_attention(self.model, TREE_ATTENTION if "packing" in fast_paths else self._plain_attention)
        self.recompute(self.recomputed)

    def recompute(self, blocks: int) -> None:
        """Turns on activation checkpointing for the first so many blocks, which then run again in the backward pass."""
        self.recomputed = blocks
        for number, block in enumerate(self.blocks):
            forward: Any = MethodType(type(block).forward, block)
            if "compilation" in self.fast_paths:
                forward = torch.compile(forward, dynamic=True)
            if number < blocks:  # transformers' own switch needs train mode, which would turn the base's dropout on
                forward = partial(checkpoint, forward, use_reentrant=False)
            block.forward = forward

    def forget_failed_pass(self) -> None:
        """Clears what a pass has left that an error ended."""
        for model in (self, *self.tuning.other_models()):
            model.sharding.reset()
        self.zero_grad()

    def set_dropout(self, on: bool) -> None:
        """Switches the adapter's dropout. The base never has any."""
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train(on)

    def _padded_inputs(self, rows: list[list[int]]) -> _ModelInputs:
        """Padding on the right needs no mask, since no real token comes after it."""
        width = max(map(len, rows))
        padded = [row + [0] * (width - len(row)) for row in rows]
        return _ModelInputs(
            arguments={"input_ids": upload(padded, self.device)},
            paths=list(np.arange(len(rows) * width).reshape(-1, width)),
            spans=[Span(0, width)] * len(rows),
            stretches=(Stretch(row, 0, width) for row in padded),
        )

    def _tree_inputs(self, rows: list[list[int]]) -> _ModelInputs:
        tree = build_tree(rows, self.share_prefixes)
        attention = FlashTreeAttention if "FlashAttention" in self.fast_paths else SdpaTreeAttention
        return _ModelInputs(
            arguments={
                "input_ids": upload(tree.ids[None], self.device),
                "position_ids": upload(tree.positions[None], self.device),
                "tree": attention(tree, self.device),
            },
            paths=tree.paths,
            spans=[Span(branch.ancestors, len(branch.path)) for branch in tree.branches],
            stretches=(Stretch(tree.ids[each.path].tolist(), each.ancestors, len(each.path)) for each in tree.branches),
        )


class _Predictions(NamedTuple):
    nodes_and_tokens: np.ndarray  # [2, predictions]: a position of the model's output, and a token to score there
    of_each_token: np.ndarray  # [scored tokens], which of those it is


def _distinct_predictions(
    sequences: Sequence[TokenSequence], paths: list[np.ndarray], positions: list[list[int]]
) -> _Predictions:
    """Takes the positions to score in each sequence. The same token after the same prefix is scored only once."""
    pairs = []
    for sequence, path, own_positions in zip(sequences, paths, positions, strict=True):
        scored = np.array(own_positions, dtype=np.int64)
        nodes = path[scored - 1]  # a token is predicted at the position before it
        tokens = np.array(sequence.ids)[scored]
        pairs.append(np.stack([nodes, tokens]))
    distinct, inverse = np.unique(np.concatenate(pairs, axis=1), axis=1, return_inverse=True)
    return _Predictions(distinct, inverse.ravel())


def _freeze(model: nn.Module, frozen: Frozen) -> None:
    modules = [model] if frozen == "all" else routers_of(model)
    if frozen == "experts":
        modules += [module for name, module in model.named_modules() if name.endswith(".experts")]
    for module in modules:
        module.requires_grad_(False)
    for weight in weights_beside_text_model(model):
        weight.requires_grad_(False)

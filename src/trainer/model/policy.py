"""The model, with any adapter, as a function from token sequences to the logprobs of their sampled tokens."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import Path
from types import MethodType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rl_core.config import Lora, Sampling
from rl_torch.layers import blocks_of, routers_of
from trainer.batching.flops import FlopsModel
from trainer.batching.packing import Layout, TokenSequence
from trainer.batching.prefix_tree import build_tree
from trainer.batching.transfer import upload
from trainer.model import loading
from trainer.model.attention import TREE, FlashTreeAttention, SdpaTreeAttention
from trainer.model.logprobs import chunked_logprobs, token_logprobs
from trainer.model.lora import adapt, draw_adapter, set_fused, switched_off
from trainer.model.loss_scaling import LossScaler, NoScaling
from trainer.model.sharding import ReplicatedBase, ShardedBase, ShardingOptions

FastPath = Literal["chunked head", "fused adapter", "packing", "FlashAttention", "compilation"]


class Policy(nn.Module):
    """It starts on the plain path: PEFT's layers, a padded row for each sequence, and the model's own head."""

    def __init__(
        self,
        model_dir: str,
        lora: Lora,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
        shards: ShardingOptions | None = None,
        trust_remote_code: bool = False,
        frozen: Literal["routers", "experts", "all"] = "routers",
    ) -> None:
        """Without `shards`, every rank holds the whole base. Without LoRA there are always shards."""
        super().__init__()
        self.whole, shards = not lora.enabled, shards or (None if lora.enabled else ShardingOptions())
        kept_as = torch.float32 if self.whole and frozen != "all" else dtype
        self.model = model = loading.build(model_dir, kept_as, bool(shards), trust_remote_code)
        self._plain_attention = model.config._attn_implementation
        if lora.enabled:
            torch.manual_seed(seed)  # every rank must start from the same adapter
            self.lora_config = adapt(model, lora)
            if shards:
                torch.manual_seed(seed)
                draw_adapter(model)
            model.eval()
        experts = [
            module for name, module in model.named_modules() if name.endswith(".experts") and frozen == "experts"
        ]
        for module in [model] if frozen == "all" else routers_of(model) + experts:
            module.requires_grad_(False)
        self.device, self.dtype, self.blocks, self.work = device, dtype, blocks_of(model), FlopsModel.of(model)
        if shards:
            drawn = {} if self.whole else {name: each.detach() for name, each in self.trained().items()}
            self.sharding: ShardedBase | ReplicatedBase = ShardedBase(self, self.blocks, device, dtype, shards)
            loading.fill_model(model, model_dir)
            loading.fill(self.trained() if drawn else {}, drawn)
        else:
            self.sharding = ReplicatedBase(self, device)
        self._base = cache(partial(Policy, model_dir, lora, dtype, device, seed, shards, trust_remote_code, "all"))
        self.loss_scaler = LossScaler(self.trained().values()) if dtype == torch.float16 else NoScaling()
        self.fast_paths: Collection[FastPath] = ()
        self.recomputed = 0
        self.share_prefixes = True
        self.spans: list[tuple[int, int]] = []  # the positions that went through the model in the latest pass

    @property
    def layout(self) -> Layout:
        return "padded" if "packing" not in self.fast_paths else "tree" if self.share_prefixes else "flat"

    def trained(self) -> dict[str, nn.Parameter]:
        """An adapter's parameters go by PEFT's names for them on disk."""
        prefix = "" if self.whole else "base_model.model."
        return {
            prefix + name.replace(".default.", "."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def load(self, folder: str | Path) -> None:
        """An adapter, or without LoRA a model."""
        if self.whole:
            loading.fill_model(self.model, folder)
        else:
            loading.fill(self.trained(), loading.read_adapter(folder, self.trained()))

    def use(self, fast_paths: Collection[FastPath]) -> None:
        self.fast_paths = fast_paths
        set_fused(self.model, "fused adapter" in fast_paths)
        self.model.set_attn_implementation(TREE if "packing" in fast_paths else self._plain_attention)
        self.recompute(self.recomputed)

    def recompute(self, blocks: int) -> None:
        """The first so many blocks keep no activations, and run again in the backward pass."""
        self.recomputed = blocks
        for number, block in enumerate(self.blocks):
            forward: Any = MethodType(type(block).forward, block)
            if "compilation" in self.fast_paths:
                forward = torch.compile(forward, dynamic=True)
            # transformers' own switch needs train mode, which would turn the base's dropout on.
            block.forward = partial(checkpoint, forward, use_reentrant=False) if number < blocks else forward

    def set_dropout(self, on: bool) -> None:
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train(on)

    @torch.no_grad()
    def reference(self, sequences: Sequence[TokenSequence], sampling: Sampling) -> Tensor:
        """The base model's logprobs, under the same temperature, top_p and top_k."""
        if self.whole:  # a second model, loaded only if a loss needs it
            (base := self._base()).share_prefixes = self.share_prefixes
            if base.fast_paths != self.fast_paths:
                base.use(self.fast_paths)
            return base(sequences, sampling)[0]
        with switched_off(self.model):
            return self(sequences, sampling)[0]

    def forward(
        self, sequences: Sequence[TokenSequence], sampling: Sampling, train_entropy: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Logprobs and entropies, in fp32, of the sequences' sampled tokens end to end. Call it within `passes()`."""
        inputs, paths = self._lay_out([sequence.inputs for sequence in sequences])
        pairs = [
            np.stack([path[np.array(sequence.sampled) - 1], np.array(sequence.ids)[sequence.sampled]])
            for path, sequence in zip(paths, sequences, strict=True)
        ]
        # Rollouts that chose the same token at the same node need its logprob once.
        distinct, inverse = np.unique(np.concatenate(pairs, 1), axis=1, return_inverse=True)
        (nodes, tokens), spread = upload(distinct, self.device), upload(inverse.ravel(), self.device)
        if "chunked head" in self.fast_paths:
            hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state.flatten(0, 1)
            head, config = self.model.get_output_embeddings(), self.model.config.get_text_config()
            compiled = "compilation" in self.fast_paths
            found = chunked_logprobs(
                hidden.index_select(0, nodes), head, config, tokens, sampling, compiled, train_entropy
            )
        else:
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
            found = token_logprobs(logits.index_select(0, nodes).float(), tokens, sampling, train_entropy)
        return found[0].index_select(0, spread), found[1].index_select(0, spread)

    def _lay_out(self, rows: list[list[int]]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The model's inputs, and where each sequence's tokens are among their flattened positions."""
        if self.layout == "padded":
            width = max(map(len, rows))  # padding on the right needs no mask: no real token comes after it
            self.spans = [(0, width)] * len(rows)
            padded = upload([row + [0] * (width - len(row)) for row in rows], self.device)
            return {"input_ids": padded}, list(np.arange(len(rows) * width).reshape(-1, width))
        tree = build_tree(rows, self.share_prefixes)
        self.spans = [(len(branch.path) - branch.size, len(branch.path)) for branch in tree.branches]
        inputs = {
            "input_ids": upload(tree.ids[None], self.device),
            "position_ids": upload(tree.positions[None], self.device),
            "tree": (FlashTreeAttention if "FlashAttention" in self.fast_paths else SdpaTreeAttention)(
                tree, self.device
            ),
        }
        return inputs, tree.paths

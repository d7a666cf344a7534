"""The model with its adapter, as a function from token sequences to the logprobs of their sampled tokens."""

from collections.abc import Collection, Sequence
from functools import partial
from types import MethodType
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from rl_core.config import Lora, Sampling
from rl_core.errors import InputError
from rl_torch.layers import blocks_of
from trainer.attention import TREE, Tiles, Varlen
from trainer.logprobs import chunked_logprobs, token_logprobs
from trainer.lora import adapt, set_fused, switched_off
from trainer.packing import Layout, TokenSequence
from trainer.sharding import ShardedBase, WholeBase
from trainer.transfer import upload
from trainer.tree import build_tree
from trainer.work import Work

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
        shard_base: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype, trust_remote_code=trust_remote_code)
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA would drop the cap
        self._plain_attention = model.config._attn_implementation
        torch.manual_seed(seed)  # every rank must start from the same adapter
        self.lora_config = adapt(model, lora)
        self.model = model.eval()  # the sampler has no dropout, so the base must have none
        self.device, self.dtype, self.blocks, self.work = device, dtype, blocks_of(model), Work.of(model)
        self.sharding = ShardedBase(self, self.blocks, device, dtype) if shard_base else WholeBase(self, device)
        self.fast_paths: Collection[FastPath] = ()
        self.recomputed = 0
        self.share_prefixes = True
        self.spans: list[tuple[int, int]] = []  # the positions that went through the model in the latest pass

    @property
    def layout(self) -> Layout:
        return "padded" if "packing" not in self.fast_paths else "tree" if self.share_prefixes else "flat"

    def adapter(self) -> dict[str, nn.Parameter]:
        """The trained parameters, under PEFT's names for them on disk."""
        return {
            "base_model." + name.replace(".default.", "."): parameter
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }

    @torch.no_grad()
    def load_adapter(self, file: str) -> None:
        stored = {name.replace(".language_model.", "."): tensor for name, tensor in load_file(file).items()}
        shards = self.adapter()
        shapes = [{(name, tensor.shape) for name, tensor in each.items()} for each in (stored, shards)]
        if odd := shapes[0] ^ shapes[1]:
            raise InputError(
                f"start_from: {file} is for another model or other lora.target_modules, as {min(odd)[0]} shows."
            )
        for name, shard in shards.items():
            shard.copy_(distribute_tensor(stored[name], shard.device_mesh, shard.placements, src_data_rank=None))  # type: ignore[attr-defined]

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

    def enable_dropout(self) -> None:
        for name, module in self.named_modules():
            if name.endswith("lora_dropout"):
                module.train()

    @torch.no_grad()
    def reference(self, sequences: Sequence[TokenSequence], sampling: Sampling) -> Tensor:
        """The base model's logprobs, under the same temperature, top_p and top_k."""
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
            "tree": (Varlen if "FlashAttention" in self.fast_paths else Tiles)(tree, self.device),
        }
        return inputs, tree.paths

"""Holds the sizes that the plan chooses, and the constants that the plan and the services must count alike."""

from typing import Literal

import msgspec

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**26}  # how many logits exist at once
SHARED_TOKEN_WEIGHT = 0.1  # of a token of the budget: each branch of a tree keeps a copy of its ancestors' keys
PREFILL_TOKENS = 1024  # in one pass of the embedded engine
GRAPHS_KEPT = 8  # the embedded engine's CUDA graphs, each of which holds its logits
IMAGE_CACHE_BYTES = 2**29  # of encoded images, which each service keeps in host memory

Dtype = Literal["bfloat16", "float16", "float32"]


class Sizes(msgspec.Struct, frozen=True):
    """What the plan chose, so that everything fits in memory."""

    micro_batch_tokens: int = 0
    recomputed_blocks: int = 0  # that run under activation checkpointing
    shard_base: bool = False  # whether the model is sharded over the ranks
    requests: int = 0  # that inference works on at once
    cache_bytes: int = 0  # of the KV cache
    shared_cores: int = 0  # that either service may use while the other is idle; 0 if they don't share
    takes_turns: bool = False  # whether only one service at a time has its weights on the device

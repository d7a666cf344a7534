"""Chooses the fastest sizes that fit in a given amount of memory, for the trainer and for inference."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from inference.vllm import VLLM_CPU_CACHE_GIB
from rl.planning.memory import GIB, MemoryModel
from rl_core.config import Config
from rl_core.sizes import SHARED_TOKEN_WEIGHT, Sizes

# A micro-batch should hold a group, so that its prompt runs once. Below this range the device idles; above, no gain.
EFFICIENT_MICRO_BATCH = {"cpu": (512, 2048), "cuda": (8192, 32768)}
# Each micro-batch computes again what all groups share, such as few-shot examples. This keeps that a small part of it.
MIN_SEQUENCES = 4  # of max_seq_len
# Below this many tokens, activation checkpointing costs less than smaller micro-batches do.
SMALL_MICRO_BATCH = {"cpu": 512, "cuda": 1024}
MICRO_BATCH_STEP = {"cpu": 128, "cuda": 256}
MAX_REQUESTS = {("embedded", "cpu"): 64, ("embedded", "cuda"): 256, ("vllm", "cpu"): 128, ("vllm", "cuda"): 512}
EVAL_REQUESTS = 64  # an eval has this many in flight, however small the batch is
USABLE_SHARE = 0.9  # of the memory. The rest is for what the estimates miss


def size_trainer(memory: MemoryModel, ranks: int, available_bytes: int) -> Sizes:
    """Returns the fastest sizes that fit. If none does, it returns those that need the least memory."""
    choices = list(_trainer_sizes_fastest_first(memory, ranks))
    for sizes in choices:
        if sum(memory.trainer(sizes, ranks).values()) <= available_bytes * USABLE_SHARE:
            return sizes
    return choices[-1]


def _trainer_sizes_fastest_first(memory: MemoryModel, ranks: int) -> Iterator[Sizes]:
    """Shrinks the micro-batch, then checkpoints ever more blocks, and then tries all of that with a sharded model."""
    config = memory.config
    stated = config.trainer.micro_batch_tokens
    largest = stated or _best_micro_batch(config, memory.device)
    small = stated or max(config.max_seq_len, SMALL_MICRO_BATCH[memory.device])
    all_blocks = memory.model.layers

    for shard_base in _sharding_choices(memory, ranks):
        for tokens in range(largest, small, -MICRO_BATCH_STEP[memory.device]):
            yield Sizes(tokens, 0, shard_base)
        for blocks in range(all_blocks + 1):
            yield Sizes(small, blocks, shard_base)
        if not stated:
            for tokens in (small // 2, small // 4, config.max_seq_len):
                yield Sizes(max(tokens, config.max_seq_len), all_blocks, shard_base)


def _best_micro_batch(config: Config, device: str) -> int:
    shared_tokens = int(config.rollouts_per_example * config.max_seq_len * SHARED_TOKEN_WEIGHT)
    one_group = _max_group_tokens(config) + shared_tokens
    low, high = EFFICIENT_MICRO_BATCH[device]
    efficient = min(max(one_group, MIN_SEQUENCES * config.max_seq_len, low), high)
    return max(efficient, config.max_seq_len)


def _sharding_choices(memory: MemoryModel, ranks: int) -> list[bool]:
    trainer = memory.config.trainer
    if memory.tuning.always_shards or trainer.cpu_offload or trainer.copies > 1:
        return [True]
    if ranks > 1 and not memory.model.setup.nf4:
        return [False, True]
    return [False]


def size_inference(
    memory: MemoryModel, backend: str, sizes: Sizes, available_bytes: int, tensor_parallel: int = 1
) -> Sizes:
    """Returns `sizes` with the number of requests and the KV cache filled in. If nothing fits, those are the least."""
    config = memory.config
    in_flight = max(config.batch_size * (config.max_staleness + 1), EVAL_REQUESTS)
    requests = min(in_flight, MAX_REQUESTS[backend, memory.device])
    sizes = replace(sizes, requests=requests, cache_bytes=0)
    spare_bytes = available_bytes - sum(memory.inference(backend, sizes, tensor_parallel).values())

    if backend == "embedded":
        cache_bytes = min(spare_bytes, _most_useful_embedded_cache(memory, requests))
    elif memory.on_gpu:
        cache_bytes = spare_bytes  # vLLM takes all that it is given
    else:
        cache_bytes = VLLM_CPU_CACHE_GIB * GIB
    sizes = replace(sizes, cache_bytes=max(cache_bytes, least_cache(memory, tensor_parallel)))
    if backend == "vllm":
        return fit_requests(memory, sizes, tensor_parallel)
    return sizes


def _most_useful_embedded_cache(memory: MemoryModel, requests: int) -> int:
    config = memory.config
    if memory.model.allows_prefix_tree:
        groups = math.ceil(requests / config.rollouts_per_example)
        return memory.kv_cache_bytes(groups * _max_group_tokens(config))
    # Padded rows share nothing, and exist twice while they are rearranged.
    return memory.kv_cache_bytes(3 * requests * config.max_seq_len)


def least_cache(memory: MemoryModel, tensor_parallel: int = 1) -> int:
    """Returns the bytes of a KV cache that holds one group. A smaller one would sample its rollouts one by one."""
    config = memory.config
    tokens = max(_max_group_tokens(config), 2 * config.max_seq_len)
    states = config.rollouts_per_example * _recurrent_state_bytes(memory, tensor_parallel)
    return memory.kv_cache_bytes(tokens, tensor_parallel) + states


def fit_requests(memory: MemoryModel, sizes: Sizes, tensor_parallel: int = 1) -> Sizes:
    """Lowers the requests to as many as the cache has recurrent states for. With more, vLLM refuses to start."""
    state_bytes = _recurrent_state_bytes(memory, tensor_parallel)
    if not state_bytes:
        return sizes
    states = sizes.cache_bytes // state_bytes
    return replace(sizes, requests=max(1, min(sizes.requests, states)))


def _recurrent_state_bytes(memory: MemoryModel, tensor_parallel: int) -> int:
    """Returns the bytes of one request on one device. vLLM pads an attention layer's page to the size of a state."""
    return memory.model.recurrent_state_bytes * memory.model.layers // tensor_parallel


def _max_group_tokens(config: Config) -> int:
    """Returns the most tokens that a group of single-turn rollouts can have, counting their prompt once."""
    longest_reply = min(config.sampling.max_tokens, config.max_seq_len)
    return config.max_seq_len + (config.rollouts_per_example - 1) * longest_reply

"""Chooses the token budget, recomputation, sharding, requests and cache: the fastest that fit the room there is."""

from collections.abc import Iterator

from msgspec.structs import replace

from inference.vllm import VLLM_CPU_CACHE_GIB
from rl.planning.memory import GIB, MemoryModel
from rl_core.config import Config
from rl_core.sizes import SHARED_TOKEN_WEIGHT, Sizes

# A micro-batch should hold a group, so that its prompt runs once. Below this range the device idles; above, no gain.
BUDGETS = {"cpu": (512, 2048), "cuda": (8192, 32768)}
LEAST_BUDGET = {"cpu": 512, "cuda": 1024}  # below this, recomputing blocks costs less than smaller micro-batches do
BUDGET_STEP = {"cpu": 128, "cuda": 256}
REQUESTS = {("embedded", "cpu"): 64, ("embedded", "cuda"): 256, ("vllm", "cpu"): 128, ("vllm", "cuda"): 512}
HEADROOM = 0.9  # of the room, for what the estimates miss


def size_trainer(memory: MemoryModel, ranks: int, room: int) -> Sizes:
    """If nothing fits, the leanest."""
    choices = list(_fastest_first(memory, ranks))
    return next((each for each in choices if sum(memory.trainer(each, ranks).values()) <= room * HEADROOM), choices[-1])


def _fastest_first(memory: MemoryModel, ranks: int) -> Iterator[Sizes]:
    config, (low, high) = memory.config, BUDGETS[memory.device]
    shared = int(config.rollouts_per_example * config.max_seq_len * SHARED_TOKEN_WEIGHT)
    best = config.trainer.micro_batch_tokens or max(config.max_seq_len, min(max(_group(config) + shared, low), high))
    least = config.trainer.micro_batch_tokens or max(config.max_seq_len, LEAST_BUDGET[memory.device])
    must_shard = not config.lora.enabled or config.trainer.cpu_offload or config.trainer.copies > 1
    for shard_base in (True,) if must_shard else (False, True) if ranks > 1 else (False,):
        for tokens in range(best, least, -BUDGET_STEP[memory.device]):
            yield Sizes(tokens, 0, shard_base)
        for blocks in range(memory.model.layers + 1):
            yield Sizes(least, blocks, shard_base)
        for tokens in () if config.trainer.micro_batch_tokens else (least // 2, least // 4, 0):
            yield Sizes(max(tokens, config.max_seq_len), memory.model.layers, shard_base)


def size_inference(memory: MemoryModel, backend: str, sizes: Sizes, room: int, devices: int = 1) -> Sizes:
    """Adds requests and cache to `sizes`. If nothing fits, the leanest."""
    config = memory.config
    in_flight = max(config.batch_size * (config.max_staleness + 1), 64)  # an eval has as many, whatever the batch
    requests = min(in_flight, REQUESTS[backend, memory.device])
    sizes = replace(sizes, requests=requests, cache_bytes=0)
    spare = room - sum(memory.inference(backend, sizes, devices).values())
    if (backend, memory.device) == ("vllm", "cpu"):
        spare = VLLM_CPU_CACHE_GIB * GIB
    elif backend == "embedded":  # on a GPU, vLLM takes all it is given
        groups = -(-requests // config.rollouts_per_example)
        # Padded rows share nothing, and exist twice while they are rearranged.
        wanted = groups * _group(config) if memory.model.takes_trees else 3 * requests * config.max_seq_len
        spare = min(spare, memory.cache(wanted))
    sizes = replace(sizes, cache_bytes=max(spare, least_cache(memory, devices)))
    return fit_requests(memory, sizes, devices) if backend == "vllm" else sizes


def least_cache(memory: MemoryModel, devices: int = 1) -> int:
    """A KV cache that is smaller than one group would sample its rollouts one after another."""
    config = memory.config
    tokens = max(_group(config), 2 * config.max_seq_len)
    return memory.cache(tokens, devices) + config.rollouts_per_example * _recurrent_state(memory, devices)


def fit_requests(memory: MemoryModel, sizes: Sizes, devices: int = 1) -> Sizes:
    """vLLM refuses to start if its cache cannot hold the recurrent state of as many requests as it may run."""
    if not (state := _recurrent_state(memory, devices)):
        return sizes
    return replace(sizes, requests=max(1, min(sizes.requests, sizes.cache_bytes // state)))


def _recurrent_state(memory: MemoryModel, devices: int) -> int:
    """The bytes of one request on one device. vLLM pads an attention layer's page to the size of a state."""
    return memory.model.recurrent_state_bytes * memory.model.layers // devices


def _group(config: Config) -> int:
    """The most tokens in a group of one turn."""
    return config.max_seq_len + (config.rollouts_per_example - 1) * min(config.sampling.max_tokens, config.max_seq_len)

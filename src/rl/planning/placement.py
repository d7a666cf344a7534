"""Decides which service runs on which device, and with how much memory and how many threads."""

import dataclasses
from dataclasses import dataclass, field

from msgspec.structs import replace

from rl.models.model_info import ModelInfo
from rl.models.setups import why_not_nf4
from rl.planning.advice import advise_on_gpus
from rl.planning.backend import Backend, choose_backend, choose_dtype
from rl.planning.devices import Gpu, Machine
from rl.planning.fit import MemoryPool, fit_memory, fit_taking_turns
from rl.planning.layouts import GpuSplit, Role, gpu_splits, obstacle_to_turns, trainer_machines
from rl.planning.memory import GIB, MemoryModel
from rl.planning.tuning import MemoryParts
from rl_core.config import Config
from rl_core.errors import InputError
from rl_core.sizes import Dtype, Sizes

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_CPU_BILLIONS = 1.0
# These count the rollouts of max_seq_len that a replica's KV cache holds.
USEFUL_CACHE = 32  # with fewer, the replica is better spread over more GPUs
CRAMPED_CACHE = 8  # with fewer, the user is warned


@dataclass
class Placement:
    """Says where the services of one machine run, with which sizes, and whether they fit."""

    backend: Backend
    dtype: Dtype
    ranks: int
    trainer_gpus: list[Gpu]
    trainer_threads: int  # for each rank
    inference_device: str
    inference_gpus: list[Gpu]
    inference_threads: int  # for each replica
    sizes: Sizes = field(default_factory=Sizes)
    needs: dict[str, MemoryParts] = field(default_factory=dict)  # of "trainer" and "inference", on each device
    shortage: str = ""  # why it does not fit
    gpus_needed: int | None = None  # of this size, if it does not fit and some number would do
    replicas: int = 1
    cached_rollouts: int = 0  # of max_seq_len, on each replica
    eager: bool = False  # whether vLLM runs without compilation and CUDA graphs
    teacher: "Placement | None" = None  # of the teacher's server, which is placed as inference alone would be
    idle_needs: dict[str, int] = field(default_factory=dict)  # what each keeps while it waits, if they take turns
    free_host_bytes: int = 0
    nf4: bool = False

    @property
    def tensor_parallel(self) -> int:
        if not self.inference_gpus:
            return 1
        return len(self.inference_gpus) // self.replicas

    @property
    def inference_bytes(self) -> int:
        return sum(self.needs.get("inference", {}).values())

    @property
    def starts_vllm(self) -> bool:
        return self.backend == "vllm" and self.replicas > 0

    @property
    def shares_a_gpu(self) -> bool:
        return any(gpu in self.trainer_gpus for gpu in self.inference_gpus)

    @property
    def host_bytes(self) -> int:
        """If the services take turns on a GPU, each keeps a copy of its weights in host memory."""
        if not (self.sizes.takes_turns and self.trainer_gpus):
            return 0
        return sum(parts["weights"] for parts in self.needs.values())

    @property
    def caution(self) -> str:
        """A warning about a placement that fits the devices but is slow or at risk, or an empty string."""
        if not self.shortage and self.host_bytes > self.free_host_bytes:
            free = f"this machine has {self.free_host_bytes / GIB:.0f} free"
            return f"taking turns needs {self.host_bytes / GIB:.0f} GiB of host memory, and {free}."
        vllm_on_gpus = self.starts_vllm and self.inference_gpus
        if self.shortage or not vllm_on_gpus or self.cached_rollouts >= CRAMPED_CACHE:
            return ""
        return f"a replica's KV cache holds only {self.cached_rollouts} rollouts of max_seq_len, so sampling is slow."

    def describe(self) -> str:
        """Returns a line such as "trainer: 1 rank on GPU 1 (H100); inference: vllm on GPU 0 (H100); bfloat16"."""
        clauses = []
        if self.ranks:
            devices = _describe_devices(self.trainer_gpus, self.trainer_threads * self.ranks)
            clauses.append(f"trainer: {_counted(self.ranks, 'rank')} on {devices}")
        if self.replicas or self.backend == "attached":
            clauses.append(f"inference: {self._describe_inference()}")
        if self.sizes.shared_cores:
            clauses.append("either borrows the other's while it is idle")
        if self.sizes.takes_turns:
            clauses.append("they take turns, and no rollout is stale")
        if self.teacher:
            clauses.append(f"teacher: {self.teacher._describe_inference()}")
        clauses.append(f"{self.dtype} on a base in 4 bits" if self.nf4 else self.dtype)
        return "; ".join(clauses)

    def _describe_inference(self) -> str:
        if self.backend == "attached":
            return "attached"
        if self.inference_device == "mps":
            return "embedded on the Apple GPU"
        words: list[str] = [self.backend]
        if self.replicas > 1:
            words.append(f"{self.replicas} replicas")
        if self.tensor_parallel > 1:
            words.append(f"{self.tensor_parallel} GPUs each" if self.replicas > 1 else "tensor-parallel")
        devices = _describe_devices(self.inference_gpus, self.inference_threads * self.replicas)
        return f"{', '.join(words)} on {devices}"


# This is the placement of a machine that runs neither service.
NO_SERVICES = Placement(
    backend="attached",
    dtype="float32",
    ranks=0,
    trainer_gpus=[],
    trainer_threads=0,
    inference_device="cpu",
    inference_gpus=[],
    inference_threads=0,
    replicas=0,
)


def place(config: Config, machine: Machine, model: ModelInfo, role: Role = "both") -> Placement:
    """Returns the best placement of the services that `role` names. If none fits, its `shortage` says what to do.

    An eval has only inference. SFT, and a run with an attached server, have only the trainer.
    """
    billions_to_train = 0 if role == "inference" else model.parameters / 1e9
    gpus = usable_gpus(config, machine, billions_to_train)
    if role == "both" and (config.is_sft or config.inference.url):
        role = "trainer"
    must_take_turns = bool(config.inference.take_turns) and role == "both"
    if must_take_turns and (obstacle := obstacle_to_turns(config, on_gpu=bool(gpus))):
        raise InputError(f"inference.take_turns needs {obstacle}.")
    if not gpus:
        on_cpus = _on_cpus(config.synchronous() if must_take_turns else config, machine, role)
        return _with_memory(on_cpus, config, machine, model, must_take_turns)

    placement = _best_on_gpus(config, machine, model, role)
    if placement is None:
        raise InputError(
            f"{_stated_split(config)}: there is no such split of {_counted(len(gpus), 'GPU')}. Leave it to the plan."
        )
    if placement.shortage:
        _add_advice(placement, config, machine, model, role)
    return placement


def usable_gpus(config: Config, machine: Machine, billions: float) -> list[Gpu]:
    """Returns the GPUs to train on. It refuses to crawl through a large model on a CPU, unless the user chose that."""
    if config.device == "cuda" and not machine.gpus:
        raise InputError('device = "cuda", but nvidia-smi and CUDA_VISIBLE_DEVICES leave no GPU.')
    if config.device == "auto" and not machine.gpus and billions >= MAX_CPU_BILLIONS:
        raise InputError(
            f'no NVIDIA GPU was found, and "{config.model}" is too large to train at a useful speed on a CPU.\n'
            f"To try a smaller model, add: --model {SMALL_MODEL} --batch-size {2 * config.rollouts_per_example} "
            "--max-steps 3 --sampling.max-tokens 64\nTo train this one on the CPU anyway, add: --device cpu"
        )
    return [] if config.device == "cpu" else machine.gpus


def _best_on_gpus(config: Config, machine: Machine, model: ModelInfo, role: Role) -> Placement | None:
    """Returns the best placement that fits well, or else the best that fits at all, or else the best that does not.

    The services take turns only if they cannot both stay resident.
    It returns None if the config's settings allow no split of the GPUs.
    """
    dtype = choose_dtype(config, machine.gpus, model.model_type)
    backend = choose_backend(config, machine.gpus, dtype, model)
    may_take_turns = role == "both" and not obstacle_to_turns(config, on_gpu=True)

    def taking_turns() -> Placement:
        one_gpu = dataclasses.replace(machine, gpus=machine.gpus[:1])
        return _with_memory(_on_gpus(GpuSplit(1, 1, 1), one_gpu, backend, dtype), config, one_gpu, model, True)

    if may_take_turns and config.inference.take_turns:
        return taking_turns()
    tried = []
    for split in gpu_splits(config, len(machine.gpus), model, backend, role):
        placement = _with_memory(_on_gpus(split, machine, backend, dtype), config, machine, model)
        if _fits_well(placement):
            return placement
        tried.append(placement)
    fitting = [placement for placement in tried if not placement.shortage]
    if fitting:
        return fitting[0]
    if tried and may_take_turns and config.inference.take_turns is None and len(machine.gpus) == 1:
        return taking_turns()
    return tried[0] if tried else None


def _fits_well(placement: Placement) -> bool:
    if placement.shortage or placement.shares_a_gpu:
        return False
    return not placement.starts_vllm or placement.cached_rollouts >= USEFUL_CACHE


def _on_gpus(split: GpuSplit, machine: Machine, backend: Backend, dtype: Dtype) -> Placement:
    attached = backend == "attached"
    processes = split.ranks + split.inference_gpus + 1  # the last is the orchestrator
    threads = max(1, machine.cores // processes)
    return Placement(
        backend=backend,
        dtype=dtype,
        ranks=split.ranks,
        trainer_gpus=machine.gpus[len(machine.gpus) - split.ranks :],
        trainer_threads=threads,
        inference_device="cuda",
        inference_gpus=[] if attached else machine.gpus[: split.inference_gpus],
        inference_threads=threads,
        replicas=0 if attached else split.replicas,
    )


def _on_cpus(config: Config, machine: Machine, role: Role) -> Placement:
    dtype = choose_dtype(config, [])
    backend = choose_backend(config, [], dtype)
    ranks = 0
    if role != "inference":
        ranks = config.trainer.ranks or 1
    replicas = 0
    if role != "trainer" and backend != "attached":
        replicas = config.inference.replicas or 1

    world_size = ranks * trainer_machines(config)
    if world_size % config.trainer.copies:
        raise InputError(f"trainer.copies = {config.trainer.copies} must divide the ranks, which are {world_size}.")
    if replicas and (config.inference.tensor_parallel or 1) > 1:
        raise InputError("inference.tensor_parallel needs GPUs, and this run has none.")
    on_apple_gpu = machine.apple_gpu and config.device == "auto" and backend == "embedded"

    # More busy threads than cores is many times slower. Without staleness the services take turns, so each gets all.
    inference_cores = machine.cores
    trainer_cores = machine.cores
    shared_cores = 0
    busy_at_once = config.max_staleness > 0 and ranks > 0 and replicas > 0 and not on_apple_gpu
    if busy_at_once:
        inference_cores = max(1, machine.cores // 2)
        trainer_cores = machine.cores - inference_cores
        if backend == "embedded" and replicas == 1 and machine.cores > 1:
            shared_cores = machine.cores

    return Placement(
        backend=backend,
        dtype=dtype,
        ranks=ranks,
        trainer_gpus=[],
        trainer_threads=_threads_each(trainer_cores, ranks),
        inference_device="mps" if on_apple_gpu else "cpu",
        inference_gpus=[],
        inference_threads=_threads_each(inference_cores, replicas),
        sizes=Sizes(shared_cores=shared_cores),
        replicas=replicas,
    )


def _threads_each(cores: int, processes: int) -> int:
    return max(1, cores // max(processes, 1))


def _with_memory(
    placement: Placement, config: Config, machine: Machine, model: ModelInfo, takes_turns: bool = False
) -> Placement:
    """Fills in the placement's sizes, its needs and any shortage, and returns it."""
    on_gpu = bool(placement.inference_gpus or placement.trainer_gpus)
    memory = MemoryModel.of(config.synchronous() if takes_turns else config, model, on_gpu, placement.dtype)
    if on_gpu:
        pools = _gpu_pools(placement)
    else:
        pools = [MemoryPool("This machine", machine.free_bytes, placement.ranks, placement.replicas)]
    ranks_per_copy = placement.ranks * trainer_machines(config) // config.trainer.copies
    if takes_turns:
        fit = fit_taking_turns(memory, pools[0], placement.backend)
    else:
        fit = fit_memory(memory, pools, placement.backend, ranks_per_copy, placement.tensor_parallel)

    rollout_bytes = memory.kv_cache_bytes(config.max_seq_len, placement.tensor_parallel)
    placement.sizes = replace(fit.sizes, shared_cores=placement.sizes.shared_cores)
    placement.cached_rollouts = fit.sizes.cache_bytes // max(rollout_bytes, 1)
    placement.needs = {"trainer": fit.trainer, "inference": fit.inference}
    placement.idle_needs = fit.idle
    placement.free_host_bytes = machine.free_bytes
    placement.nf4 = model.setup.nf4
    placement.shortage = fit.shortage
    return placement


def _gpu_pools(placement: Placement) -> list[MemoryPool]:
    pools = []
    for gpu in dict.fromkeys(placement.inference_gpus + placement.trainer_gpus):  # a shared GPU counts once
        trainer_processes = placement.trainer_gpus.count(gpu)
        inference_processes = placement.inference_gpus.count(gpu)
        pools.append(MemoryPool(f"GPU {gpu.index}", gpu.free_bytes, trainer_processes, inference_processes))
    return pools


def _add_advice(placement: Placement, config: Config, machine: Machine, model: ModelInfo, role: Role) -> None:
    """Adds to a placement that does not fit how many GPUs would do, and whether 4 bits would."""

    def fits(other_config: Config, other_machine: Machine) -> bool:
        best = _best_on_gpus(other_config, other_machine, model, role)
        return best is not None and not best.shortage

    memory = MemoryModel.of(config, model, on_gpu=True, dtype=placement.dtype)
    advice = advise_on_gpus(memory, machine, placement.backend, role, fits)
    details = placement.shortage
    if advice.gpus_needed and len(machine.gpus) > 1:  # with several GPUs too few, what one of them lacks says little
        offload = "" if role == "inference" else ", or set trainer.cpu_offload"
        details = f"Or lower max_seq_len, use a smaller model{offload}."
    placement.gpus_needed = advice.gpus_needed
    placement.shortage = f"{advice.text} {details}"

    if not (model.setup.nf4 or model.quantized_as or why_not_nf4(model, config, model.setup.sees_images)):
        in_4_bits = dataclasses.replace(model, setup=replace(model.setup, nf4=True))
        best = None if config.inference.tensor_parallel else _best_on_gpus(config, machine, in_4_bits, role)
        if best and not best.shortage:
            placement.shortage += ' It does fit with quantization = "nf4", which rounds the base model to 4 bits.'


def _stated_split(config: Config) -> str:
    """Lists the settings with which the user has restricted the split of the GPUs."""
    settings = {
        "trainer.ranks": config.trainer.ranks,
        "trainer.copies": config.trainer.copies if config.trainer.copies > 1 else None,
        "inference.replicas": config.inference.replicas,
        "inference.tensor_parallel": config.inference.tensor_parallel,
    }
    return ", ".join(f"{key} = {value}" for key, value in settings.items() if value)


def _describe_devices(gpus: list[Gpu], threads: int) -> str:
    if not gpus:
        return _counted(threads, "CPU thread")
    indices = ", ".join(str(gpu.index) for gpu in gpus)
    return f"GPU {indices} ({gpus[0].name})"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}s" if count > 1 else f"{count} {noun}"

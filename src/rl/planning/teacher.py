"""Gives a teacher that the run serves its device and its memory. The other services share what is left."""

from dataclasses import replace

from rl.models.model_info import ModelInfo
from rl.models.teacher import TeacherModel
from rl.planning.backend import choose_backend, choose_dtype
from rl.planning.devices import Gpu, Machine
from rl.planning.fit import least_inference_bytes
from rl.planning.memory import GIB, MemoryModel
from rl.planning.placement import Placement, place
from rl.planning.sizing import USABLE_SHARE, size_inference
from rl_core.config import Config, Lora
from rl_core.sizes import Sizes

GPUS_FOR_ONE_OF_ITS_OWN = 3  # with fewer, the teacher shares the first GPU
SHARED_CACHE = 8  # rollouts of max_seq_len, on a device that it shares. Scoring holds a rollout only for one pass


def place_with_teacher(config: Config, machine: Machine, model: ModelInfo, teacher: TeacherModel | None) -> Placement:
    """Returns the placement of a run on one machine, with that of its teacher's server inside."""
    if not teacher:
        return place(config, machine, model)
    gpus = [] if config.device == "cpu" else machine.gpus
    has_own_gpu = len(gpus) >= GPUS_FOR_ONE_OF_ITS_OWN
    of_teacher = _place_teacher(config, machine, teacher, gpus[:1], has_own_gpu)

    taken = of_teacher.inference_bytes
    if has_own_gpu:
        rest = replace(machine, gpus=gpus[1:])
    elif gpus:
        rest = replace(machine, gpus=[replace(gpus[0], free_bytes=max(gpus[0].free_bytes - taken, 0)), *gpus[1:]])
    else:
        rest = replace(machine, free_bytes=max(machine.free_bytes - taken, 0))
    placement = place(config, rest, model)
    placement.teacher = of_teacher

    elsewhere = "Choose a smaller teacher, or serve it elsewhere and name it in [teacher.client]."
    if gpus and taken > gpus[0].free_bytes:
        free = f"GPU {gpus[0].index} has {gpus[0].free_bytes / GIB:.1f} GiB free"
        placement.shortage = f"The teacher needs about {taken / GIB:.1f} GiB on one GPU, but {free}. {elsewhere}"
        placement.gpus_needed = None
    elif placement.shortage:
        share = "one GPU" if has_own_gpu else f"{taken / GIB:.1f} GiB"
        placement.shortage = f"The teacher takes {share}, which the following leaves out. {placement.shortage}"
        placement.gpus_needed = placement.gpus_needed and max(placement.gpus_needed + 1, GPUS_FOR_ONE_OF_ITS_OWN)
    return placement


def _place_teacher(
    config: Config, machine: Machine, teacher: TeacherModel, gpus: list[Gpu], has_own_gpu: bool
) -> Placement:
    settings = config.as_teacher(teacher.name, teacher.max_seq_len, Lora(r=teacher.rank))
    dtype = choose_dtype(settings, gpus, teacher.info.model_type)
    backend = choose_backend(settings, gpus, dtype, teacher.info)
    memory = replace(MemoryModel.of(settings, teacher.info, bool(gpus), dtype), scored_tokens=config.max_seq_len)

    if has_own_gpu:
        available = int(gpus[0].free_bytes * USABLE_SHARE)
    else:
        available = least_inference_bytes(memory, backend, 1) + memory.kv_cache_bytes(SHARED_CACHE * config.max_seq_len)
    sizes = size_inference(memory, backend, Sizes(), available)
    return Placement(
        backend=backend,
        dtype=dtype,
        ranks=0,
        trainer_gpus=[],
        trainer_threads=0,
        inference_device="cuda" if gpus else "cpu",
        inference_gpus=gpus,
        inference_threads=max(1, machine.cores // 2),
        sizes=sizes,
        needs={"inference": memory.inference(backend, sizes)},
    )

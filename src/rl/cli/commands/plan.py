"""`rl plan` shows how a run would use the devices, and whether it fits. It loads no weights."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from rl.cli.config_arguments import ConfigArguments, ConfigCommand
from rl.cli.options import json_option
from rl.config_loading import load_or_refuse
from rl.printing import print_json
from rl_core.config import Config
from rl_core.config.load import apply_env_files
from rl_core.errors import InputError

if TYPE_CHECKING:  # the functions import these late, since the Hub's client must see env_file
    from rl.models.model_info import ModelInfo
    from rl.planning.devices import Gpu, Machine
    from rl.planning.placement import Placement
    from rl.planning.step_time import StepTime

GIB = 2**30
MAX_GPUS = 64
MAX_GPU_GIB = 4096
# With cpu_offload, the host holds a 16-bit base model, or else fp32 weights and gradients, and the optimizer's state.
OFFLOADED_BYTES_WITH_LORA = 2
OFFLOADED_BYTES_IN_FULL_FINETUNE = 8

Plan = dict[str, Any]  # what --json prints


@click.command(cls=ConfigCommand)
@click.option("--gpus", type=int, metavar="N", help="Plan for machines with this many GPUs each.")
@click.option("--gpu-memory", type=float, metavar="GIB", help="The memory of each of those GPUs.")
@json_option
def plan_command(arguments: ConfigArguments, gpus: int | None, gpu_memory: float | None, as_json: bool) -> None:
    """Shows how a run would use the devices, the memory that each service needs, and whether it fits."""
    if not arguments:
        raise InputError("name a config, as in: rl plan @ configs/gsm8k.toml")
    count_is_valid = gpus is None or 0 <= gpus <= MAX_GPUS
    memory_is_valid = gpu_memory is None or 0 < gpu_memory <= MAX_GPU_GIB
    if not (count_is_valid and memory_is_valid):
        raise InputError(
            f"--gpus must be from 0 to {MAX_GPUS}, and --gpu-memory, in GiB, above 0 and up to {MAX_GPU_GIB}."
        )
    config = load_or_refuse(arguments.sources())
    if (gpus or gpu_memory) and config.device == "cpu":
        raise InputError('device = "cpu" would leave those GPUs unused. Add: --device auto')
    apply_env_files(config.env_file)
    plan = _make_plan(config, _machine_to_plan_for(gpus, gpu_memory))
    if as_json:
        print_json(plan)
    else:
        print(_format_plan(plan))


def _machine_to_plan_for(gpu_count: int | None, gpu_gib: float | None) -> "Machine":
    """Returns this machine, with the stated GPUs in place of its own."""
    from rl.planning.devices import Gpu, find_machine

    machine = find_machine()
    if gpu_count is None and gpu_gib is None:
        return machine
    if gpu_count is None:
        gpu_count = max(len(machine.gpus), 1)
    if gpu_count and not (gpu_gib or machine.gpus):
        raise InputError("say how large the GPUs are, in GiB, as in: --gpu-memory 80")
    smallest_here = min((gpu.total_bytes for gpu in machine.gpus), default=0)
    size = int(gpu_gib * GIB) if gpu_gib else smallest_here
    gpus = [Gpu(index, "", f"{size / GIB:.0f} GiB", size, size) for index in range(gpu_count)]
    return replace(machine, gpus=gpus)


def _make_plan(config: Config, machine: "Machine") -> Plan:
    from rl.models.start import describe_start
    from rl.models.teacher import describe_teacher
    from rl.planning.placement import place
    from rl.planning.step_time import estimate
    from rl.planning.teacher import place_with_teacher

    config, model = describe_start(config)
    trainer_machines, inference_machines = config.machines or (1, 1)
    if config.machines:
        training = place(config, machine, model, "trainer")
        serving = training
        devices = _describe_machines(trainer_machines, training)
        if inference_machines:
            serving = place(config, machine, model, "inference")
            devices += "\n" + _describe_machines(inference_machines, serving)
    else:
        training = serving = place_with_teacher(config, machine, model, describe_teacher(config))
        devices = training.describe()

    teacher = serving.teacher
    step = estimate(config, model, training, serving)
    tightest = training if training.shortage else serving
    return {
        "model": {"name": config.model, "parameters": model.parameters, "blocks": model.layers},
        "devices": devices,
        "dtype": training.dtype,
        "trainer": {
            "machines": trainer_machines,
            "ranks": training.ranks,
            "host_bytes": _offloaded_bytes(config, model, training.ranks * trainer_machines) // trainer_machines,
            **_memory_of("trainer", training, training.trainer_gpus),
            "micro_batch_tokens": training.sizes.micro_batch_tokens,
            "recomputed_blocks": training.sizes.recomputed_blocks,
            "shard_base": training.sizes.shard_base,
        },
        "inference": {
            "machines": inference_machines,
            **_memory_of("inference", serving, serving.inference_gpus),
            "requests": serving.sizes.requests,
            "backend": serving.backend,
            "replicas": serving.replicas,
            "tensor_parallel": serving.tensor_parallel,
            "cached_rollouts": serving.cached_rollouts,
        },
        "turns": _turns(training, step) if training.sizes.takes_turns else None,
        "teacher": _memory_of("inference", teacher, teacher.inference_gpus) if teacher else None,
        "estimated_step": asdict(step),
        "fits": not tightest.shortage,
        "shortage": tightest.shortage or None,
        "caution": serving.caution or None,
        "gpus_needed": tightest.gpus_needed,
    }


def _turns(placement: "Placement", step: "StepTime") -> dict[str, Any]:
    return {
        "idle_bytes": placement.idle_needs,
        "host_bytes": placement.host_bytes,
        "handover_seconds": step.handover_seconds,
    }


def _describe_machines(count: int, placement: "Placement") -> str:
    noun = "machine" if count == 1 else "machines"
    return f"{count} {noun} with {placement.describe()}"


def _memory_of(service: str, placement: "Placement", gpus: list["Gpu"]) -> dict[str, Any]:
    parts = placement.needs.get(service, {})
    return {"gpus": [gpu.index for gpu in gpus], "bytes": sum(parts.values()), "parts": parts}


def _offloaded_bytes(config: Config, model: "ModelInfo", ranks: int) -> int:
    """Returns the host memory that cpu_offload takes, on all the trainer's machines together."""
    from rl.planning.tuning import optimizer_bytes

    if not config.trainer.cpu_offload:
        return 0
    if config.lora.enabled:
        return model.parameters * OFFLOADED_BYTES_WITH_LORA * config.trainer.copies
    state = optimizer_bytes(config, model.parameters, ranks, model.embedding_parameters)
    return (model.parameters * OFFLOADED_BYTES_IN_FULL_FINETUNE + state) * config.trainer.copies


def _format_plan(plan: Plan) -> str:
    model = plan["model"]
    lines = [f"{model['name']}: {model['parameters'] / 1e6:,.0f} million parameters", plan["devices"], ""]
    lines += _trainer_lines(plan["trainer"], model["blocks"])
    if plan["inference"]["parts"]:
        lines += _inference_lines(plan["inference"])
    if plan["turns"]:
        lines += _turn_lines(plan["turns"])
    if plan["teacher"]:
        lines.append(f"teacher    {_format_memory(plan['teacher'], 'GiB')}")
    if plan["fits"]:
        lines.append(_step_line(plan["estimated_step"]))
    return "\n".join([*lines, "", _conclusion(plan)])


def _step_line(step: dict[str, Any]) -> str:
    def rounded(seconds: float) -> str:
        return f"{float(f'{seconds:.2g}'):g} s"

    duration = f"roughly {rounded(step['seconds'])}"
    if step["most_seconds"] > step["seconds"]:
        duration += f", or {rounded(step['most_seconds'])} if every group gets extra rollouts"
    return (
        f"a step     {duration}. That is an estimate from the peak rates of "
        f"{step['device']}, for replies of {step['reply_tokens']:,} tokens"
    )


def _trainer_lines(trainer: dict[str, Any], blocks: int) -> list[str]:
    unit = "GiB a rank" if trainer["ranks"] > 1 else "GiB"
    method = (
        f"micro-batches of {trainer['micro_batch_tokens']:,} tokens, "
        f"{trainer['recomputed_blocks']} of {blocks} blocks recomputed"
    )
    if trainer["shard_base"]:
        method += ", the model sharded over the ranks"
    lines = [f"trainer    {_format_memory(trainer, unit)}", f"           {method}"]
    if trainer["host_bytes"]:
        lines.append(f"           and {trainer['host_bytes'] / GIB:.0f} GiB of each machine's own memory")
    return lines


def _inference_lines(inference: dict[str, Any]) -> list[str]:
    unit = "GiB a GPU" if len(inference["gpus"]) > 1 else "GiB"
    return [
        f"inference  {_format_memory(inference, unit)}",
        f"           up to {inference['requests']} requests at once; a replica's KV cache holds "
        f"{inference['cached_rollouts']:,} rollouts of max_seq_len that share nothing",
    ]


def _turn_lines(turns: dict[str, Any]) -> list[str]:
    idle = {service: size / GIB for service, size in turns["idle_bytes"].items()}
    return [
        f"turns      the idle trainer keeps {idle['trainer']:.1f} GiB, and sleeping inference {idle['inference']:.1f}",
        f"           that costs {turns['host_bytes'] / GIB:.0f} GiB of host memory, roughly "
        f"{turns['handover_seconds']:.0f} s a step to move the weights, and all overlap of sampling and training",
    ]


def _format_memory(service: dict[str, Any], unit: str) -> str:
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in service["parts"].items())
    return f"{service['bytes'] / GIB:.1f} {unit}: {parts}"


def _conclusion(plan: Plan) -> str:
    if not plan["fits"]:
        return f"It does not fit. {plan['shortage']}"
    if plan["caution"]:
        return f"It fits, but {plan['caution']}"
    return "It fits."

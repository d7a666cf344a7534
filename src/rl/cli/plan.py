"""`rl plan`: how a run would use the devices, and whether it fits. It loads no weights."""

import argparse
import json
import sys
from dataclasses import asdict, replace
from typing import Any

import msgspec

from rl_core.config import Config
from rl_core.config.load import apply_env_files, load_config
from rl_core.errors import InputError

MAX_GPUS, MAX_GIB = 64, 4096


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl plan",
        usage="rl plan @ FILE [options] [--key value ...]",
        description="Shows how a run would use the devices, the memory each service needs, and whether it fits.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpus", type=int, metavar="N", help="plan for machines with this many GPUs each")
    parser.add_argument("--gpu-memory", type=float, metavar="GIB", help="the memory of each of them")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    return parser


def plan_command(arguments: list[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    if not rest:
        raise InputError("name a config, as in: rl plan @ configs/gsm8k.toml")
    if not (0 <= (options.gpus or 0) <= MAX_GPUS and (options.gpu_memory is None or 0 < options.gpu_memory <= MAX_GIB)):
        raise InputError(f"--gpus must be from 0 to {MAX_GPUS}, and --gpu-memory, in GiB, above 0 and up to {MAX_GIB}.")
    loaded = load_config(rest)
    if loaded.blockers:
        raise InputError("\n".join(loaded.blockers))
    for notice in loaded.notices:
        print(f"warning: {notice}", file=sys.stderr)
    apply_env_files(loaded.config.env_file)
    plan = _plan(loaded.config, options.gpus, options.gpu_memory)
    print(json.dumps(plan, indent=2) if options.json else _text(plan))


def _plan(config: Config, count: int | None, gib: float | None) -> dict[str, Any]:
    from rl.models.model_info import describe_model
    from rl.planning.devices import Gpu, find_machine  # late: the Hub's client must see env_file
    from rl.planning.placement import Placement, place
    from rl.planning.step_time import estimate

    if (count or gib) and config.device == "cpu":
        raise InputError('device = "cpu" would leave those GPUs unused. Add: --device auto')
    machine = find_machine()
    if count is not None or gib:
        count = max(len(machine.gpus), 1) if count is None else count
        if count and not (gib or machine.gpus):
            raise InputError("say how large the GPUs are, in GiB, as in: --gpu-memory 80")
        size = int(gib * 2**30) if gib else min((gpu.total_bytes for gpu in machine.gpus), default=0)
        gpus = [Gpu(index, "", f"{size / 2**30:.0f} GiB", size, size) for index in range(count)]
        machine = replace(machine, gpus=gpus)
    model = describe_model(config.model, config.max_seq_len)
    training = serving = place(config, machine, model, "trainer" if config.machines else "both")
    (trainers, servers), devices = config.machines or (1, 1), training.describe()
    if config.machines:
        serving = place(config, machine, model, "inference") if servers else training
        both = ((trainers, training), (servers, serving))
        devices = "\n".join(f"{n} machine{'s' * (n > 1)} with {each.describe()}" for n, each in both if n)
    short = training if training.shortage else serving

    def service(name: str, placement: Placement, gpus: list[Gpu], *keys: str) -> dict[str, Any]:
        sizes = msgspec.structs.asdict(placement.sizes)
        parts = placement.needs.get(name, {})
        memory = {"gpus": [gpu.index for gpu in gpus], "bytes": sum(parts.values()), "parts": parts}
        return memory | {key: sizes[key] for key in keys}

    trainer = service(
        "trainer", training, training.trainer_gpus, "micro_batch_tokens", "recomputed_blocks", "shard_base"
    )
    inference = service("inference", serving, serving.inference_gpus, "requests")
    inference |= {key: getattr(serving, key) for key in ("backend", "replicas", "tensor_parallel", "cached_rollouts")}
    offloaded = model.parameters * (2 if config.lora.enabled else 16) * config.trainer.copies // trainers
    return {
        "model": {"name": config.model, "parameters": model.parameters, "blocks": model.layers},
        "devices": devices,
        "dtype": training.dtype,
        "trainer": {"machines": trainers, "ranks": training.ranks, "host_bytes": offloaded * config.trainer.cpu_offload}
        | trainer,
        "inference": {"machines": servers} | inference,
        "estimated_step": asdict(estimate(config, model, training, serving)),
        "fits": not short.shortage,
        "shortage": short.shortage or None,
        "caution": serving.caution or None,
        "gpus_needed": short.gpus_needed,
    }


def _text(plan: dict[str, Any]) -> str:
    model, trainer, inference = plan["model"], plan["trainer"], plan["inference"]

    def memory(service: dict[str, Any], each: str) -> str:
        parts = ", ".join(f"{name} {size / 2**30:.1f}" for name, size in service["parts"].items())
        return f"{service['bytes'] / 2**30:.1f} GiB{each}: {parts}"

    lines = [
        f"{model['name']}: {model['parameters'] / 1e6:,.0f} million parameters",
        plan["devices"],
        "",
        f"trainer    {memory(trainer, ' a rank' * (trainer['ranks'] > 1))}",
        f"           micro-batches of {trainer['micro_batch_tokens']:,} tokens, {trainer['recomputed_blocks']} of "
        f"{model['blocks']} blocks recomputed" + ", the model sharded over the ranks" * trainer["shard_base"],
    ]
    if trainer["host_bytes"]:
        lines.append(f"           and {trainer['host_bytes'] / 2**30:.0f} GiB of each machine's own memory")
    if inference["parts"]:
        lines.append(f"inference  {memory(inference, ' a GPU' * (len(inference['gpus']) > 1))}")
        lines.append(
            f"           up to {inference['requests']} requests at once; a replica's KV cache holds "
            f"{inference['cached_rollouts']:,} rollouts of max_seq_len that share nothing"
        )
    if plan["fits"]:
        step = plan["estimated_step"]
        seconds = float(f"{step['seconds']:.2g}")
        lines.append(
            f"a step     roughly {seconds:g} s. That is an estimate from the peak rates of "
            f"{step['device']}, for replies of {step['reply_tokens']:,} tokens"
        )
    fits = f"It fits, but {plan['caution']}" if plan["caution"] else "It fits."
    return "\n".join([*lines, "", fits if plan["fits"] else f"It does not fit. {plan['shortage']}"])

"""vLLM's CUDA wheel judges the commands that a run would start it with, up to where it would load the weights."""

import os
import tempfile
from importlib.metadata import version
from unittest.mock import patch

from packaging.version import Version

from rl.services.commands import replica_names, services
from rl.services.fallback import fallbacks
from rl_core.launch import Launch
from support.rehearsal import plan, run_cases


def rehearse(arguments, gpus, gib, capability=89, fault=()):
    """`fault` replaces the first of its two words in the command by the second."""
    config, model, placement = plan(arguments, gpus, gib, "inference", capability)
    machine = {"FAKE_GPUS": str(gpus), "FAKE_GIB": str(gib), "FAKE_CAPABILITY": str(capability)}
    with tempfile.TemporaryDirectory() as folder:
        servers = {name: f"{folder}/{name}" for name in replica_names(placement.replicas)}
        launch = Launch(
            folder, config.model, folder, servers, "cuda", "cuda", placement.dtype, placement.sizes, model.setup
        )
        usual = services(config, launch, placement, model)["inference"]
        found = []
        for service in [usual, *(each.service for each in fallbacks(config, launch, placement, model)[:-1])]:
            words = [fault[1] if fault and word == fault[0] else word for word in service.command]
            variables = {name: value for name, value in service.variables.items() if name.startswith("VLLM_")}
            with patch.dict(os.environ, machine | variables):
                found.append(judge(words[words.index("-m") + 2 :]))
    return found[0] | {"fallback": found[1] if found[1:] else None, "planned_cache": placement.sizes.cache_bytes}


def judge(words):
    from vllm import envs
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    except ImportError:  # in older versions
        from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args

    assert current_platform.is_cuda()
    current_platform.get_device_capability.cache_clear()
    if Version(version("vllm")) < Version("0.29"):  # it would only warn that it does not know this one
        del os.environ["VLLM_WSL2_ENABLE_PIN_MEMORY"]
    envs.validate_environ(hard_fail=True)
    options = make_arg_parser(FlexibleArgumentParser(allow_abbrev=False)).parse_args(words)
    validate_parsed_serve_args(options)
    with patch.object(type(current_platform), "device_count", lambda *_: int(os.environ["FAKE_GPUS"])):
        config = AsyncEngineArgs.from_cli_args(options).create_engine_config()
    return {
        "dtype": str(config.model_config.dtype),
        "head_dtype": str(config.model_config.head_dtype),
        "eager": config.model_config.enforce_eager,
        "cache": config.cache_config.kv_cache_memory_bytes,
        "requests": config.scheduler_config.max_num_seqs,
        "lora_slots": config.lora_config and config.lora_config.max_loras,
        "sleeps": config.model_config.enable_sleep_mode,
        "quantization": config.model_config.quantization,
        "processor": getattr(config.model_config.multimodal_config, "mm_processor_kwargs", None),
        "attention": config.attention_config.backend and config.attention_config.backend.name,
    }


if __name__ == "__main__":
    os.environ["FAKE_GPUS"] = "1"
    run_cases(rehearse)

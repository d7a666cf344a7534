"""Tests the CUDA path offline, with random weights: parity, learning, speed and memory. Prints a table."""

import argparse
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers

from rl_checks import parity, runs
from rl_checks.bench import Bench, Result
from rl_checks.speed import AIMS, Speeds
from rl_torch.precision import fast_cpu_products
from trainer import distributed

VERDICTS = {True: "ok", False: "FAILED", None: ""}


def checks(bench: Bench) -> Iterator[tuple[str, Callable[[], Result]]]:
    """The whole runs come first, while this process holds none of the GPU's memory."""
    backends = ("embedded", "vllm") if bench.on_gpu else ("embedded",)
    for backend in backends:
        mismatch = partial(runs.mismatch, bench, backend)
        all_weights = partial(mismatch, lora={"enabled": False}, learning_rate=1e-4)
        offloaded = partial(all_weights, trainer={"cpu_offload": True})
        yield f"run on {backend}: mismatch_kl", mismatch
        yield f"run on {backend}, all weights: mismatch_kl", all_weights
        yield f"run on {backend}, all weights, offloaded: mismatch_kl", offloaded
        yield f"run on {backend}, {bench.dtype_name}, staleness 2: learning", partial(runs.learns, bench, backend)
    yield f"run on {backends[-1]}, at the sizes of gsm8k.toml", partial(runs.gsm8k_sized, bench, backends[-1])

    for kind in ("llama", "qwen2", "qwen3", "qwen3.5", "olmo3"):
        for dtype in dict.fromkeys(["float32", bench.dtype_name, "float16"]):
            yield f"gradient error, {kind}, {dtype}", partial(parity.gradient_error, bench, kind, getattr(torch, dtype))
        yield f"embedded engine's logprob error, {kind}, float32", partial(parity.engine_error, bench, kind)
    if bench.on_gpu:
        yield "host synchronisation in a pass", partial(parity.never_waits, bench)

    speeds = Speeds(bench)
    for name in AIMS:
        yield f"speed of training {name}, 16,384-token sequences", partial(speeds.long_sequences, name)
        yield f"speed of training {name}, the same in plain PEFT", partial(speeds.long_sequences_in_peft, name)
    yield "speed of training Qwen3-4B, groups of 8, 2,000 + 250 tokens", partial(speeds.groups, "Qwen3-4B")
    yield "speed of sampling Qwen3-0.6B, 128 rollouts", partial(speeds.sampling, "Qwen3-0.6B", plain=False)
    yield "speed of sampling Qwen3-0.6B, the same in plain PEFT", partial(speeds.sampling, "Qwen3-0.6B", plain=True)


def attempt(name: str, check: Callable[[], Result], tracebacks: list[str]) -> Result:
    try:
        return check()
    except ModuleNotFoundError as error:
        return Result(f"skipped: {error.name} is not installed", None)
    except torch.OutOfMemoryError:
        # The speed checks are sized for an H100, so a smaller GPU is not at fault.
        return Result("out of memory", None if name.startswith("speed") else False)
    except Exception as error:
        tracebacks.append(f"\n{name}:\n\n```\n{traceback.format_exc()}```")
        return Result(type(error).__name__, False)
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the checks without a GPU, on small sizes")
    parser.add_argument("only", nargs="?", default="", help="run the checks whose names contain this")
    options = parser.parse_args()
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as in a run
    if not (options.cpu or torch.cuda.is_available()):
        parser.error("torch sees no GPU. To try the checks without one, add --cpu.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench("cpu" if options.cpu else "cuda", scratch)
        if not (chosen := [(name, check) for name, check in checks(bench) if options.only in name]):
            parser.error(f'no check has "{options.only}" in its name. Try: run, gradient or speed.')
        distributed.join(bench.device, f"{scratch}/ranks")
        where = torch.cuda.get_device_name() if bench.on_gpu else "the CPU, with tiny models and short sequences"
        print(f"torch {torch.__version__} on {where}\n\n| Check | Result | |\n|---|---|---|", flush=True)
        results, tracebacks = [], list[str]()
        with fast_cpu_products(bench.device, bench.dtype):
            for name, check in chosen:
                results.append(result := attempt(name, check, tracebacks))
                print(f"| {name} | {result.text} | {VERDICTS[result.passed]} |", flush=True)
        print(*tracebacks, sep="\n")
        torch.distributed.destroy_process_group()
    sys.exit(any(result.passed is False for result in results))


if __name__ == "__main__":
    main()

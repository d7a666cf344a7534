"""Tests the CUDA path offline, with random weights: parity, learning, speed and memory. Prints a table."""

import argparse
import gc
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import transformers

from rl_checks import parity, runs, speed
from rl_checks.testbed import CheckResult, Testbed
from rl_torch.precision import fast_cpu_products
from trainer import distributed

VERDICTS = {True: "ok", False: "FAILED", None: ""}


class Check(NamedTuple):
    name: str
    run: Callable[[], CheckResult]
    sized_for_h100: bool = False  # if so, a smaller GPU that runs out of memory is not at fault


def all_checks(testbed: Testbed) -> Iterator[Check]:
    """Yields the checks in order. The runs come first, while this process holds none of the GPU's memory."""
    yield from _run_checks(testbed)
    yield from _parity_checks(testbed)
    yield from _speed_checks(testbed)


def _run_checks(testbed: Testbed) -> Iterator[Check]:
    backends = ["embedded", "vllm"] if testbed.on_gpu else ["embedded"]
    for backend in backends:
        with_lora = partial(runs.mismatch, testbed, backend)
        full_finetune = partial(with_lora, lora={"enabled": False}, learning_rate=1e-4)
        offloaded = partial(full_finetune, trainer={"cpu_offload": True})
        by_turns = partial(with_lora, inference={"backend": backend, "take_turns": True})
        learns = partial(runs.learns, testbed, backend)
        yield Check(f"run on {backend}: mismatch_kl", with_lora)
        yield Check(f"run on {backend}, all weights: mismatch_kl", full_finetune)
        yield Check(f"run on {backend}, all weights, offloaded: mismatch_kl", offloaded)
        yield Check(f"run on {backend}, taking turns: mismatch_kl", by_turns)
        yield Check(f"run on {backend}, in 4 bits: mismatch_kl", partial(with_lora, quantization="nf4"))
        yield Check(f"run on {backend}, {testbed.dtype_name}, staleness 2: learning", learns)
    fastest = backends[-1]
    yield Check(f"run on {fastest}, at the sizes of gsm8k.toml", partial(runs.gsm8k_sized, testbed, fastest))


def _parity_checks(testbed: Testbed) -> Iterator[Check]:
    dtypes = ["float32", "bfloat16", "float16"] if testbed.has_bf16 else ["float32", "float16"]
    for kind in ("llama", "qwen2", "qwen3", "qwen3.5", "olmo3"):
        for dtype in dtypes:
            gradient_error = partial(parity.gradient_error, testbed, kind, getattr(torch, dtype))
            yield Check(f"gradient error, {kind}, {dtype}", gradient_error)
        yield Check(f"embedded engine's logprob error, {kind}, float32", partial(parity.engine_error, testbed, kind))
    if testbed.on_gpu:
        yield Check("host synchronisation in a pass", partial(parity.never_waits_for_gpu, testbed))


def _speed_checks(testbed: Testbed) -> Iterator[Check]:
    def check(subject: str, measure: Callable[[Testbed, str], CheckResult], model: str) -> Check:
        return Check(f"speed of {subject}", partial(measure, testbed, model), sized_for_h100=True)

    for model in speed.AIMS:
        yield check(f"training {model}, 16,384-token sequences", speed.long_sequences, model)
        yield check(f"training {model}, the same in plain PEFT", speed.long_sequences_in_peft, model)
    yield check("training Qwen3-4B, groups of 8, 2,000 + 250 tokens", speed.shared_prompts, "Qwen3-4B")
    yield check("sampling Qwen3-0.6B, 128 rollouts", speed.sampling, "Qwen3-0.6B")
    yield check("sampling Qwen3-0.6B, the same in plain PEFT", speed.sampling_in_peft, "Qwen3-0.6B")


def run_check(check: Check, tracebacks: list[str]) -> CheckResult:
    """Runs a check, and then frees the GPU for the next. If it raises, its traceback is added to the list."""
    try:
        return check.run()
    except ModuleNotFoundError as error:
        return CheckResult(f"skipped: {error.name} is not installed", passed=None)
    except torch.OutOfMemoryError:
        return CheckResult("out of memory", passed=None if check.sized_for_h100 else False)
    except Exception as error:
        tracebacks.append(f"\n{check.name}:\n\n```\n{traceback.format_exc()}```")
        return CheckResult(type(error).__name__, passed=False)
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


def print_table(testbed: Testbed, checks: list[Check]) -> bool:
    """Runs the checks, and prints a row of Markdown as each ends. Tells whether none of them failed."""
    device = torch.cuda.get_device_name() if testbed.on_gpu else "the CPU, with tiny models and short sequences"
    print(f"torch {torch.__version__} on {device}\n\n| Check | Result | |\n|---|---|---|", flush=True)
    none_failed = True
    tracebacks: list[str] = []
    with fast_cpu_products(testbed.device, testbed.dtype):
        for check in checks:
            result = run_check(check, tracebacks)
            print(f"| {check.name} | {result.text} | {VERDICTS[result.passed]} |", flush=True)
            if result.passed is False:
                none_failed = False
    print(*tracebacks, sep="\n")
    return none_failed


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
        testbed = Testbed("cpu" if options.cpu else "cuda", scratch)
        checks = [check for check in all_checks(testbed) if options.only in check.name]
        if not checks:
            parser.error(f'no check has "{options.only}" in its name. Try: run, gradient or speed.')
        distributed.join(testbed.device, f"{scratch}/ranks")
        none_failed = print_table(testbed, checks)
        torch.distributed.destroy_process_group()
    sys.exit(0 if none_failed else 1)


if __name__ == "__main__":
    main()

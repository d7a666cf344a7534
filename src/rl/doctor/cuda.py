"""Checks that the installed torch can use the GPUs, and that Triton can build its kernels. It imports neither."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from rl.doctor.findings import Finding
from rl.planning.devices import Gpu

# The keys are the major version of CUDA that torch was built for.
OLDEST_DRIVER = {12: 525, 13: 580}
OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
PRINT_INCLUDE_FOLDER = "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'))"
CUDA_12_SET = "Or use the versions for CUDA 12: uv sync --upgrade-package vllm==0.19.1."
ON_THE_CPU = "To train on the CPU, add: --device cpu"


def torch_cuda_version() -> str | None:
    """Returns the version of CUDA that torch was built for, such as "13.0", or None for a build without CUDA."""
    spec = find_spec("torch")
    assert spec and spec.origin
    version_file = Path(spec.origin).with_name("version.py")
    return runpy.run_path(str(version_file))["cuda"]


def check_driver(gpus: list[Gpu]) -> Finding:
    cuda = torch_cuda_version()
    if not cuda:
        return Finding("driver", "error", "the installed torch has no CUDA.", f"Install a CUDA build. {ON_THE_CPU}")
    major = _major_version(cuda)
    driver = gpus[0].driver
    oldest = OLDEST_DRIVER.get(major, 0)
    if _major_version(driver) < oldest and _library_cuda_version() < major:
        older = f"{CUDA_12_SET} " if major > 12 and _major_version(driver) >= OLDEST_DRIVER[12] else ""
        return Finding(
            "driver",
            "error",
            f"the NVIDIA driver is {driver}, but the installed torch is built for CUDA {cuda}, which needs {oldest}.",
            f"Update the driver, or on a data-centre GPU install NVIDIA's cuda-compat-{major}-0 and put it on "
            f"LD_LIBRARY_PATH. {older}{ON_THE_CPU}",
        )
    for gpu in gpus:
        if gpu.capability < OLDEST_CAPABILITY.get(major, (0, 0)):
            text = f"GPU {gpu.index} ({gpu.name}) is too old for CUDA {cuda}, for which the installed torch is built."
            return Finding("driver", "error", text, f"Choose a T4 or newer with CUDA_VISIBLE_DEVICES. {ON_THE_CPU}")
    return Finding("driver", "ok", f"the NVIDIA driver {driver} runs torch's CUDA {cuda}.")


def _major_version(version: str) -> int:
    major, _, _ = version.partition(".")
    return int(major)


def _library_cuda_version() -> int:
    """Returns libcuda's major version of CUDA. NVIDIA's compatibility package makes it newer than the driver's."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value // 1000


def check_compiler(python: str | None, for_vllm: bool) -> Finding:
    """Checks that Triton can compile the small Python extension of its kernels, under `python` or this interpreter.

    vLLM needs that, and the trainer is faster with it.
    """

    def failure(problem: str, cure: str, details: str = "") -> Finding:
        if not for_vllm:
            return Finding("compiler", "warning", f"{problem} Training is slower without it.{details}", cure)
        cure += " Or do without vLLM, more slowly: --inference.backend embedded"
        return Finding("compiler", "error", f"{problem} vLLM cannot run on a GPU without it.{details}", cure)

    stated = os.environ.get("CC")
    if stated:
        compiler = shutil.which(stated)
        if not compiler:
            return failure(f'CC = "{stated}" is no C compiler.', "Correct or unset CC.")
    else:
        compiler = shutil.which("gcc") or shutil.which("clang")
        if not compiler:
            return failure("there is no C compiler.", "Install one, as with: apt-get install build-essential.")

    include = _include_folder(python)
    if not Path(include, "Python.h").exists():
        cure = "Install it, as with: apt-get install python3-dev. A Python from `uv python install` has it."
        return failure(f"there is no Python.h in {include}.", cure)

    command = [compiler, "-fsyntax-only", "-I", include, "-x", "c", "-"]
    compiled = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, timeout=60)
    if compiled.returncode:
        cure = "Try: apt-get install build-essential python3-dev."
        return failure(f"{compiler} cannot compile Python.h.", cure, details=f"\n{compiled.stderr.strip()[-500:]}\n")
    return Finding("compiler", "ok", f"{compiler} compiles Python.h.")


def _include_folder(python: str | None) -> str:
    interpreter = shutil.which(python or "") or sys.executable
    command = [interpreter, "-P", "-c", PRINT_INCLUDE_FOLDER]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()

"""Checks that the installed torch can use the GPUs, and that Triton can build its kernels. It imports neither."""

import ctypes
import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from rl.doctor.findings import Finding
from rl.planning.devices import Gpu

# By the major version of CUDA that torch was built for.
OLDEST_DRIVER = {12: 525, 13: 580}
OLDEST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
PRINT_INCLUDE = "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'))"
ON_THE_CPU = "To train on the CPU, add: --device cpu"


def torch_cuda_version() -> str | None:
    """Such as "13.0", or None for a build without CUDA."""
    spec = find_spec("torch")
    assert spec and spec.origin
    return runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]


def check_driver(gpus: list[Gpu]) -> Finding:
    if not (cuda := torch_cuda_version()):
        return Finding("driver", "error", "the installed torch has no CUDA.", f"Install a CUDA build. {ON_THE_CPU}")
    major, driver = int(cuda.split(".")[0]), gpus[0].driver
    oldest = OLDEST_DRIVER.get(major, 0)
    if int(driver.split(".")[0]) < oldest and _library_cuda_version() < major:
        return Finding(
            "driver",
            "error",
            f"the NVIDIA driver is {driver}, but the installed torch is built for CUDA {cuda}, which needs {oldest}.",
            f"Update the driver, or on a data-centre GPU install NVIDIA's cuda-compat-{major}-0 and put it on "
            f"LD_LIBRARY_PATH. {ON_THE_CPU}",
        )
    for gpu in gpus:
        if gpu.capability < OLDEST_CAPABILITY.get(major, (0, 0)):
            text = f"GPU {gpu.index} ({gpu.name}) is too old for CUDA {cuda}, for which the installed torch is built."
            return Finding("driver", "error", text, f"Choose a T4 or newer with CUDA_VISIBLE_DEVICES. {ON_THE_CPU}")
    return Finding("driver", "ok", f"the NVIDIA driver {driver} runs torch's CUDA {cuda}.")


def _library_cuda_version() -> int:
    """The major version that libcuda offers. With NVIDIA's compatibility package, it is newer than the driver's."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value // 1000


def check_compiler(python: str | None, for_vllm: bool) -> Finding:
    """Triton compiles a small Python extension for its kernels. vLLM needs that, and the trainer is faster with it."""
    level: Literal["error", "warning"] = "error" if for_vllm else "warning"
    effect = "vLLM cannot run on a GPU without it." if for_vllm else "Training is slower without it."
    otherwise = " Or do without vLLM, more slowly: --inference.backend embedded" if for_vllm else ""
    named = os.environ.get("CC")
    compiler = shutil.which(named) if named else shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        text = f'CC = "{named}" is no C compiler.' if named else "there is no C compiler."
        cure = "Correct or unset CC." if named else "Install one, as with: apt-get install build-essential."
        return Finding("compiler", level, f"{text} {effect}", cure + otherwise)

    asked = [shutil.which(python or "") or sys.executable, "-P", "-c", PRINT_INCLUDE]
    include = subprocess.run(asked, capture_output=True, text=True, timeout=60).stdout.strip()
    if not Path(include, "Python.h").exists():
        cure = "Install it, as with: apt-get install python3-dev. A Python from `uv python install` has it."
        return Finding("compiler", level, f"there is no Python.h in {include}. {effect}", cure + otherwise)
    trial = [compiler, "-fsyntax-only", "-I", include, "-x", "c", "-"]
    done = subprocess.run(trial, input="#include <Python.h>\n", capture_output=True, text=True, timeout=60)
    if done.returncode:
        text = f"{compiler} cannot compile Python.h. {effect}\n{done.stderr.strip()[-500:]}\n"
        return Finding("compiler", level, text, "Try: apt-get install build-essential python3-dev." + otherwise)
    return Finding("compiler", "ok", f"{compiler} compiles Python.h.")
